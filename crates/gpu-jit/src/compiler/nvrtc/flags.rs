//! nvcc's flags under NVRTC, which refuses all that it does not know.

/// Flags that we drop: they concern host code or nvcc itself, or ask for what NVRTC always does
/// here.
const IGNORED: &str = "default-device device-as-default-execution-space expt-relaxed-constexpr \
    extended-lambda expt-extended-lambda g debug pg profile m64 no-exceptions noeh no-compress \
    allow-unsupported-compiler Wno-deprecated-gpu-targets Wdefault-stream-launch use-local-env \
    forward-unknown-to-host-compiler forward-unknown-to-host-linker forward-unknown-opts \
    objdir-as-tempdir objtemp jobserver lcudadevrt";
/// Flags that we drop together with their value.
const IGNORED_WITH_VALUE: &str = "O optimize t threads m machine cudart compress-mode Xfatbin Xlinker \
    linker-options Xarchive archive-options static-global-template-stub \
    device-entity-has-hidden-visibility";
/// NVRTC wants their value after `=`, and nvcc also takes it as the next word.
const WITH_VALUE: &str = "rdc relocatable-device-code maxrregcount ftz prec-div prec-sqrt fmad dopt \
    Ofc Ofast-compile split-compile diag-suppress diag-error diag-warn jtd jump-table-density \
    opt-info optimization-info brief-diagnostics brief-diag frandom-seed default-stream \
    Werror ftemplate-backtrace-limit ftemplate-depth";
/// Warnings that concern host code, for `-Werror`.
const IGNORED_WARNINGS: [&str; 3] =
    ["cross-execution-space-call", "default-stream-launch", "ext-lambda-captures-this"];
/// The numbers of the warnings about deprecated declarations.
const DEPRECATED: &str = "1215,1444";
/// Starts of the host compiler's flags that do not reach device code. `-D` and `-funsigned-char` do.
const IGNORED_FOR_HOST: &str = "-O -g -W -w -fPIC -fpic -fPIE -fpie -fvisibility -pthread -fopenmp \
    -march -mtune -fno-strict-aliasing -fno-omit-frame-pointer -ffunction-sections -fdata-sections \
    -fdiagnostics -fexceptions -pipe";

/// Turns nvcc's flags into NVRTC's. A flag that would change the code and has no equivalent is
/// passed on, so that NVRTC refuses it.
pub(super) fn translate(flags: &[String]) -> Vec<String> {
    let (mut translated, mut flags) = (Vec::new(), flags.iter());
    while let Some(flag) = flags.next() {
        let (head, attached) =
            flag.split_once('=').map_or((&**flag, None), |it| (it.0, Some(it.1)));
        let name = if flag.starts_with('-') { head.trim_start_matches('-') } else { "" };
        let is_in = |list: &str| list.split_whitespace().any(|it| it == name);
        let takes_value = is_in(IGNORED_WITH_VALUE) || is_in(WITH_VALUE);
        let value =
            attached.or_else(|| takes_value.then(|| flags.next()).flatten().map(|it| &**it));
        let is_level = |it: &str| it.bytes().all(|byte| byte.is_ascii_digit());
        match (name, value) {
            _ if is_in(IGNORED) || is_in(IGNORED_WITH_VALUE) || flag.starts_with("-L") => {}
            _ if name.strip_prefix(['O', 't']).is_some_and(is_level) => {}
            ("Xcompiler" | "compiler-options", Some(value)) if value.split(',').all(is_ignored) => {
            }
            ("default-stream", Some("legacy" | "null")) => {}
            ("default-stream", Some("per-thread")) => {
                translated.push("-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1".into());
            }
            ("Wno-deprecated-declarations", None) => {
                translated.push(format!("--diag-suppress={DEPRECATED}"));
            }
            ("res-usage" | "resource-usage", None) => translated.push("-Xptxas=-v".into()),
            ("Werror", Some(kinds)) => translated.extend(kinds.split(',').flat_map(as_errors)),
            ("ftemplate-backtrace-limit", Some(limit)) => {
                translated.push(format!("-Xcudafe=--context_limit={limit}"));
            }
            ("ftemplate-depth", Some(limit)) => {
                translated.push(format!("-Xcudafe=--pending_instantiations={limit}"));
            }
            ("Xptxas" | "ptxas-options" | "Xcudafe", Some(list)) => {
                translated.extend(words(list).iter().map(|word| format!("{head}={word}")));
            }
            (_, Some(value)) => translated.push(format!("{head}={value}")),
            (_, None) => translated.push(flag.clone()),
        }
    }
    translated
}

fn as_errors(kind: &str) -> Vec<String> {
    match kind {
        "all-warnings" => {
            vec!["-Xcudafe=--promote_warnings".into(), "-Xptxas=--warning-as-error".into()]
        }
        "deprecated-declarations" => vec![format!("--diag-error={DEPRECATED}")],
        _ if IGNORED_WARNINGS.contains(&kind) => Vec::new(),
        _ => vec![format!("-Werror={kind}")],
    }
}

/// NVRTC hands a tool each value as one word. The commas of `--option=1,2` stay in it.
fn words(list: &str) -> Vec<String> {
    let mut words = Vec::<String>::new();
    for piece in list.split(',') {
        match words.last_mut().filter(|last| last.contains('=') && !piece.starts_with('-')) {
            Some(last) => *last += &format!(",{piece}"),
            None => words.push(piece.into()),
        }
    }
    words
}

fn is_ignored(host_flag: &str) -> bool {
    host_flag != "-Wp" && IGNORED_FOR_HOST.split_whitespace().any(|it| host_flag.starts_with(it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_changes_nothing_is_dropped() {
        for (given, expected) in [
            ("-O3 -O 2 --threads 4 -t0 -w --expt-relaxed-constexpr -Xcompiler=-fPIC,-Wall", "-w"),
            ("--maxrregcount 32 -rdc true -Ofc=max -G", "--maxrregcount=32 -rdc=true -Ofc=max -G"),
            ("-Xcompiler=-O2,-DA -Xcompiler=-Wp,-w", "-Xcompiler=-O2,-DA -Xcompiler=-Wp,-w"),
            ("--default-stream per-thread", "-DCUDA_API_PER_THREAD_DEFAULT_STREAM=1"),
            ("-Xptxas=-v,-maxrregcount,32", "-Xptxas=-v -Xptxas=-maxrregcount -Xptxas=32"),
            ("-Xcudafe=--a=1,2,--b", "-Xcudafe=--a=1,2 -Xcudafe=--b"),
            ("-Werror default-stream-launch,reorder", "-Werror=reorder"),
        ] {
            let given = Vec::from_iter(given.split(' ').map(String::from));
            assert_eq!(translate(&given).join(" "), expected);
        }
    }
}
