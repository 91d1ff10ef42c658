//! Sorting compiler flags into those that name files, which the cache must follow, and the rest.

use std::path::{Path, PathBuf};

use gpu_core::{Result, fail};

use super::named::{is_binary, is_source};
use crate::environment::absolute;

const OURS: &str = "gpu-jit chooses the architecture and the output; see Program::output";
const UNSEEN: &str = "the cache could not tell when what it reads has changed";

/// The flags that we refuse, by name without leading dashes, and the reason.
const REFUSED: &[(&str, &str)] = &[
    (
        "arch gpu-architecture code gpu-code gencode generate-code o output-file odir output-directory",
        OURS,
    ),
    (
        "c compile dc device-c dw device-w cubin ptx fatbin cuda E preprocess lib link dlink run x",
        OURS,
    ),
    (
        "dlto dlink-time-opt lto optix-ir dryrun keep keep-dir save-temps time fdevice-time-trace",
        OURS,
    ),
    ("M MM MD MMD MF MT MP generate-dependencies generate-dependencies-with-compile", OURS),
    (
        "generate-nonsystem-dependencies generate-nonsystem-dependencies-with-compile dependency-output",
        OURS,
    ),
    ("no-source-include noprof dont-use-profile target-dir target-directory", UNSEEN),
    ("pch create-pch use-pch pch-dir optf options-file ldir libdevice-directory", UNSEEN),
];

/// Flags whose value goes to another tool.
const FORWARDING: &str = "Xcompiler compiler-options Xptxas ptxas-options Xlinker linker-options \
    Xcudafe Xcicc Xnvlink nvlink-options Xfatbin";

/// The prefixes of forwarded flags that make such a tool read more files.
const FORWARDED_READS: &str = "@ -I -isystem -iquote -idirafter -include -imacros -iprefix -iwithprefix \
    -isysroot --sysroot --include --preinclude -nostdinc -B -L -l -T -specs --specs -fplugin \
    -fprofile-use -fauto-profile -fuse-ld -stdlib -optf --options-file --pch --use_pch -M";

#[derive(Clone, Debug, Default)]
pub(crate) struct Flags {
    pub folders: Vec<PathBuf>,
    pub system_folders: Vec<PathBuf>,
    /// `-DNAME=value` and `-UNAME`, in order.
    pub macros: Vec<String>,
    pub pre_includes: Vec<String>,
    pub host_compiler: Option<PathBuf>,
    /// The archives, objects and source files among the rest.
    pub inputs: Vec<String>,
    pub rest: Vec<String>,
}

impl Flags {
    pub fn parse<'a>(flags: impl IntoIterator<Item = &'a String>) -> Result<Self> {
        let (mut parsed, mut flags) = (Self::default(), flags.into_iter());
        while let Some(flag) = flags.next() {
            if flag.contains(['\0', '\n', '\r']) {
                fail!(InvalidInput, "the flag {flag:?} is not one line of text");
            }
            parsed.add(flag.trim(), &mut flags)?;
        }
        Ok(parsed)
    }

    fn add(&mut self, flag: &str, following: &mut dyn Iterator<Item = &String>) -> Result<()> {
        let (name, attached) = split(flag);
        let mut value = || match attached.or_else(|| following.next().map(String::as_str)) {
            Some(value) if !value.is_empty() && !value.contains(['\0', '\n', '\r']) => {
                Ok(value.to_owned())
            }
            _ => fail!(InvalidInput, "the flag {flag} needs a value, on one line"),
        };
        let is_in = |list: &str| list.split_whitespace().any(|it| it == name);
        match name {
            _ if flag.is_empty() => {}
            _ if flag.starts_with('@') => {
                fail!(InvalidInput, "the flag {flag} is refused: {UNSEEN}")
            }
            "" if is_binary(flag) || is_source(flag) => {
                self.inputs.push(absolute(Path::new(flag))?);
                self.rest.extend(self.inputs.last().cloned());
            }
            "I" | "include-path" => self.folders.push(value()?.into()),
            "isystem" | "system-include" => self.system_folders.push(value()?.into()),
            "D" | "define-macro" => self.macros.push(checked_macro("-D", &value()?)?),
            "U" | "undefine-macro" => self.macros.push(checked_macro("-U", &value()?)?),
            "include" | "pre-include" => self.pre_includes.push(value()?),
            "ccbin" | "compiler-bindir" => self.host_compiler = Some(value()?.into()),
            "L" | "library-path" => {
                self.rest.push(format!("-L{}", absolute(Path::new(&value()?))?))
            }
            // The runtime is always linked, and the driver found when the library is loaded.
            "l" | "library" => self.rest.extend(
                Some(value()?)
                    .filter(|it| it != "cuda" && it != "cudart")
                    .map(|it| format!("-l{it}")),
            ),
            "std" => self.rest.push(format!("-std={}", value()?)),
            _ if is_in(FORWARDING) => {
                let value = value()?;
                check_forwarded(&value, flag)?;
                let dashes = if name.starts_with('X') { "-" } else { "--" };
                self.rest.push(format!(
                    "{dashes}{name}={}",
                    value.split_whitespace().collect::<Vec<_>>().join(",")
                ));
            }
            _ => match (
                REFUSED.iter().find(|(names, _)| is_in(names)),
                flag.split_once(char::is_whitespace),
            ) {
                (Some((_, reason)), _) => {
                    fail!(InvalidInput, "the flag {flag} is refused: {reason}")
                }
                (None, Some((first, others))) => {
                    self.add(first, &mut std::iter::empty())?;
                    self.add(others.trim(), following)?;
                }
                (None, None) => self.rest.push(flag.into()),
            },
        }
        Ok(())
    }

    /// Adds flags that come after these.
    pub fn append(&mut self, later: &Self) {
        self.folders.extend_from_slice(&later.folders);
        self.system_folders.extend_from_slice(&later.system_folders);
        self.macros.extend_from_slice(&later.macros);
        self.pre_includes.extend_from_slice(&later.pre_includes);
        self.host_compiler = later.host_compiler.clone().or(self.host_compiler.take());
        self.inputs.extend_from_slice(&later.inputs);
        self.rest.extend_from_slice(&later.rest);
    }

    pub fn standard(&self) -> Option<&String> {
        self.rest.iter().rfind(|flag| flag.starts_with("-std="))
    }

    /// Whether the last `-rdc` is true.
    pub fn is_relocatable(&self) -> bool {
        let value = |(at, flag): (usize, &String)| match split(flag) {
            ("rdc" | "relocatable-device-code", attached) => {
                Some(attached.or(self.rest.get(at + 1).map(String::as_str)) == Some("true"))
            }
            _ => None,
        };
        self.rest.iter().enumerate().rev().find_map(value).unwrap_or(false)
    }

    pub fn pre_include_lines(&self) -> String {
        self.pre_includes.iter().map(|name| format!("#include \"{name}\"\n")).collect()
    }

    /// The macros as directives.
    pub fn macro_lines(&self) -> String {
        let line = |flag: &String| match flag.split_at(2) {
            ("-U", name) => format!("#undef {name}\n"),
            (_, definition) => {
                let (head, body) = definition.split_once('=').unwrap_or((definition, "1"));
                let name = head.split('(').next().unwrap_or(head);
                format!("#undef {name}\n#define {head} {body}\n")
            }
        };
        self.macros.iter().map(line).collect()
    }

    /// All flags as text for the key, apart from the include folders, which may move.
    pub fn describe(&self) -> String {
        let pre_includes = self.pre_includes.iter().map(|name| format!("-include={name}"));
        let all: Vec<_> =
            self.macros.iter().chain(&self.rest).cloned().chain(pre_includes).collect();
        serde_json::Value::from(all).to_string()
    }
}

/// Refuses what would make another tool read files that the cache does not know of.
pub(super) fn check_forwarded(value: &str, given_in: &str) -> Result<()> {
    let reads = |piece: &&str| {
        (FORWARDED_READS.split_whitespace().any(|start| piece.starts_with(start))
            || is_binary(piece))
            && *piece != "-lineinfo"
            && !piece.starts_with("-Bsym")
    };
    match value.split([',', ' ']).find(reads) {
        Some(piece) => fail!(
            InvalidInput,
            "{piece} in {given_in} is refused: {UNSEEN}; give it as a flag of its own"
        ),
        None => Ok(()),
    }
}

/// A flag's name without dashes, and a value that is attached to it.
fn split(flag: &str) -> (&str, Option<&str>) {
    let Some(bare) = flag.strip_prefix('-') else { return ("", None) };
    let is_library = bare.starts_with('l')
        && !["lineinfo", "lib", "link", "lto"].contains(&bare.split(' ').next().unwrap_or(bare))
        && !bare.starts_with("ldir");
    if bare.starts_with(['I', 'D', 'U', 'L']) || is_library {
        let value = bare[1..].strip_prefix('=').unwrap_or(&bare[1..]).trim_start();
        return (&bare[..1], Some(value).filter(|value| !value.is_empty()));
    }
    let bare = bare.strip_prefix('-').unwrap_or(bare);
    bare.split_once(['=', ' '])
        .map_or((bare, None), |(name, value)| (name, Some(value.trim_start())))
}

fn checked_macro(flag: &str, definition: &str) -> Result<String> {
    let name = definition.split(['=', '(']).next().unwrap_or_default();
    let is_identifier = name.chars().all(|c| c.is_alphanumeric() || c == '_')
        && name.starts_with(|c: char| !c.is_ascii_digit());
    if !is_identifier || definition.ends_with('\\') {
        fail!(InvalidInput, "{flag}{definition} is not a macro's name, or its name and value");
    }
    Ok(format!("{flag}{definition}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(flags: &[&str]) -> Result<Flags> {
        Flags::parse(&flags.iter().map(|it| it.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn every_spelling_of_a_folder_is_seen() {
        for flags in [
            &["-Ia b"][..],
            &["-I", "a b"],
            &["-I a b"],
            &["-I=a b"],
            &["--include-path=a b"],
            &["-w -Ia b"],
            &["-lineinfo -Ia b"],
        ] {
            assert_eq!(parse(flags).unwrap().folders, [Path::new("a b")], "{flags:?}");
        }
    }

    #[test]
    fn values_stay_with_their_flags() {
        let flags = parse(&[
            "-Xptxas -v",
            "-Xcompiler",
            "-O2 -w",
            "--std c++20",
            "-lineinfo",
            "-lcuda",
            "-D",
            "A=1, 2",
        ])
        .unwrap();
        assert_eq!(flags.rest, ["-Xptxas=-v", "-Xcompiler=-O2,-w", "-std=c++20", "-lineinfo"]);
        assert_eq!(flags.macro_lines(), "#undef A\n#define A 1, 2\n");
    }

    #[test]
    fn what_the_cache_cannot_follow_is_refused() {
        for flag in [
            "-pch",
            "--use-pch=x",
            "@file",
            "-optf x",
            "-Xcompiler=-O2,-Ix",
            "-Xlinker=--whole-archive,/libg.a",
            "-arch=sm_80",
            "-w -o x",
            "-D1",
            "-I",
            "-Da\nb",
        ] {
            assert!(parse(&[flag]).is_err(), "{flag}");
        }
    }
}
