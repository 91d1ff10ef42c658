//! A compiler's log, cut into its messages.

use std::collections::HashMap;

/// What follows the place in a message of NVIDIA's front end, and of GCC or Clang.
const SEVERITIES: [&str; 6] =
    ["): error", "): warning", "): catastrophic error", ": error:", ": warning:", ": fatal error:"];

pub(crate) struct Diagnostic<'a> {
    /// With the lines that lead to it, quote the source, and explain it.
    pub text: &'a str,
    /// The line that has its place and its message, if it is about a place in the source.
    pub headline: Option<&'a str>,
}

/// Splits a log into its messages. Their texts, joined, are the whole log.
pub(crate) fn diagnostics(log: &str) -> Vec<Diagnostic<'_>> {
    let (mut all, mut start, mut end) = (Vec::<Diagnostic<'_>>::new(), 0, 0);
    let mut is_led_in = false;
    for line in log.split_inclusive('\n') {
        let continues = line.starts_with(char::is_whitespace)
            || line.starts_with("Note #")
            || line.contains(": note");
        if all.is_empty() || !continues && !is_led_in {
            all.push(Diagnostic { text: "", headline: None });
            start = end;
        }
        end += line.len();
        let Some(last) = all.last_mut() else { continue };
        last.text = &log[start..end];
        if !continues {
            is_led_in = line.starts_with("In file included from");
            last.headline = message(line).map(|_| line.trim_end());
        }
    }
    all
}

/// The line without its place.
fn message(line: &str) -> Option<&str> {
    SEVERITIES.iter().filter_map(|it| line.find(it)).min().map(|at| &line[at..])
}

/// The log with each message for its first few places only.
pub(super) fn abridged(log: &str) -> String {
    const SHOWN: usize = 3;
    let (mut text, mut counts, mut left_out) = (String::new(), HashMap::new(), 0);
    for diagnostic in diagnostics(log) {
        let count = diagnostic.headline.and_then(message).map(|it| counts.entry(it).or_insert(0));
        match count {
            Some(&mut SHOWN) => left_out += 1,
            count => {
                count.into_iter().for_each(|it| *it += 1);
                text += diagnostic.text;
            }
        }
    }
    match left_out {
        0 => text,
        _ => format!("{}\n(and the same messages for {left_out} more places)", text.trim_end()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_with_their_messages() {
        let expected = [
            (
                "a.h(1): error: one\n  int a;\n\nb.h(2): note #1-D: see\n  int b;\n\n",
                Some("a.h(1): error: one"),
            ),
            (
                "In file included from b.h:1,\n     from k.cu:1:\na.h:1:2: warning: two\n  1 | x\n",
                Some("a.h:1:2: warning: two"),
            ),
            ("ptxas info    : Used 8 registers\n", None),
            ("1 error detected", None),
        ];
        let log = String::from_iter(expected.map(|it| it.0));
        assert_eq!(
            Vec::from_iter(diagnostics(&log).iter().map(|it| (it.text, it.headline))),
            expected
        );
    }
}
