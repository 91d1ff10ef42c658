//! The C and C++ standard headers that device code uses, for NVRTC, which has none.
//!
//! They are searched last, and only by a compile that would fail for lack of one: a new header would
//! otherwise change the answer to a `__has_include` in a program that compiles without them.

mod names;

use std::sync::LazyLock;

use crate::digest::Digest;
pub(crate) use names::declaring;

macro_rules! headers {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("include/", $name)))),*] };
}

/// Each header's name and text.
const HEADERS: &[(&str, &str)] = headers![
    "assert.h",
    "stdbool.h",
    "stddef.h",
    "sys/types.h",
    "limits.h",
    "float.h",
    "stdint.h",
    "inttypes.h",
    "stdio.h",
    "stdlib.h",
    "string.h",
    "limits",
    "math.h",
    "algorithm",
    "initializer_list",
    "new",
    "type_traits",
    "utility",
    "array",
    "functional",
    "tuple",
];

/// These are searched before the toolkit's, and each includes the header of its own name.
pub(crate) const WRAPPERS: &[(&str, &str)] = headers!["cuda/std/cmath"];

/// Each header's name and text, with `cmath` beside `math.h` and so on.
pub(crate) fn headers() -> impl Iterator<Item = (String, String)> {
    HEADERS.iter().flat_map(|(name, text)| {
        let stem = name.strip_suffix(".h").filter(|stem| !stem.contains('/'));
        let alias = stem.map(|stem| (format!("c{stem}"), format!("#include \"{name}\"\n")));
        [(name.to_string(), text.to_string())].into_iter().chain(alias)
    })
}

pub(crate) fn has(name: &str) -> bool {
    let c_name = name.strip_prefix('c').filter(|it| !it.contains('/'));
    HEADERS.iter().any(|(it, _)| *it == name || c_name.is_some() && it.strip_suffix(".h") == c_name)
}

/// Whether a `__has_include` of this name could find one of ours.
pub(crate) fn could_answer(name: &str) -> bool {
    let steps = Vec::from_iter(name.split('/').filter(|it| !matches!(*it, "" | ".")));
    let name = steps.join("/");
    steps.contains(&"..") || has(&name) || WRAPPERS.iter().any(|(it, _)| *it == name)
}

/// What an entry records if it was compiled with these headers.
pub(crate) fn digest() -> &'static str {
    static DIGEST: LazyLock<String> = LazyLock::new(|| {
        let wrappers = WRAPPERS.iter().map(|(name, text)| (name.to_string(), text.to_string()));
        Digest::of_parts(headers().chain(wrappers).flat_map(|(name, text)| [name, text]))
            .to_string()
    });
    &DIGEST
}
