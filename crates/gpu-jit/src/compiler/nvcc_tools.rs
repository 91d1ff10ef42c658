//! The tools that nvcc runs, and the environment that they run in.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpu_core::{Result, fail};

use super::flags::check_forwarded;
use super::identity::Identity;
use super::scratch::Scratch;
use crate::Toolkit;
use crate::environment::{self, about, absolute, find_program};

/// These change the output of nvcc or of GCC, so they are passed on and are in the key. Those that
/// hold flags or include folders are turned into arguments instead.
pub(crate) const KEYED: &str = "CUDAFE_FLAGS NVVM_FLAGS OCG_FLAGS PTXAS_FLAGS NVLINK_FLAGS LIBRARY_PATH \
    COMPILER_PATH GCC_EXEC_PREFIX LD_RUN_PATH SOURCE_DATE_EPOCH";
/// Nix's compiler wrappers take their settings from these.
const KEYED_PREFIXES: [&str; 4] = ["NIX_CFLAGS", "NIX_LDFLAGS", "NIX_CC_WRAPPER", "NIX_HARDENING"];
/// These only find tools. Every other variable is withheld, and so cannot change the output.
const PASSED: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "HOME"];

/// Whether a shell would leave it as it is, apart from these further characters.
pub(super) fn is_plain(text: &str, also: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-+=:@%".contains(c) || also.contains(c))
}

pub(super) fn variables() -> Result<Vec<(String, String)>> {
    let is_keyed = |name: &str| {
        KEYED.split_whitespace().any(|it| it == name)
            || KEYED_PREFIXES.iter().any(|it| name.starts_with(it))
    };
    let all = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.into_string().ok().filter(|it| is_keyed(it))?, value))
    });
    let mut variables: Vec<_> =
        all.map(|(name, value)| (name, value.to_string_lossy().into_owned())).collect();
    variables.sort();
    for (name, value) in variables.iter().filter(|(name, _)| name.ends_with("_FLAGS")) {
        check_forwarded(value, name)?;
        if !is_plain(value, " ,") {
            fail!(InvalidInput, "{name} is refused: nvcc would let a shell interpret it");
        }
    }
    Ok(variables)
}

/// `chosen`, which like `-ccbin` may be a name, a path or a folder; else `g++` on `PATH`.
pub(super) fn find_host_compiler(chosen: Option<&Path>) -> Result<PathBuf> {
    let chosen = chosen.unwrap_or(Path::new("g++"));
    let found = match chosen.to_str() {
        Some(name) if !name.contains('/') => find_program(name, &environment::paths("PATH")),
        _ if chosen.is_dir() => find_program("g++", &[chosen.into()]),
        _ => Some(chosen.into()).filter(|_| chosen.is_file()),
    };
    match found {
        Some(path) => Ok(path),
        None => fail!(
            NotFound,
            "nvcc needs a host compiler, and found no {}; install it or set NVCC_CCBIN",
            chosen.display()
        ),
    }
}

fn command(program: &str, variables: &[(String, String)], scratch: &Scratch) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .envs(PASSED.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.envs(variables.iter().cloned()).env("TMPDIR", ".").env("LC_ALL", "C");
    command.current_dir(&scratch.path).stdin(Stdio::null());
    command
}

/// nvcc with its host compiler, which are the first two of `tools`.
pub(super) fn nvcc(
    tools: &[String],
    variables: &[(String, String)],
    scratch: &Scratch,
) -> Result<Command> {
    let [nvcc, host_compiler, ..] = tools else { fail!(InvalidData, "nvcc has no host compiler") };
    if nvcc.contains(['$', '`', '"', '\\'])
        || !is_plain(&host_compiler.replace(|c: char| !c.is_ascii(), ""), " ")
    {
        fail!(InvalidInput, "nvcc would let a shell interpret the path {nvcc} or {host_compiler}");
    }
    let mut command = command(nvcc, variables, scratch);
    command.args(["-ccbin", host_compiler]);
    Ok(command)
}

/// All that a command prints.
fn answer(command: &mut Command) -> Result<String> {
    let program = PathBuf::from(command.get_program());
    let output = command.output().map_err(about("running", &program))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if !output.status.success() {
        fail!(Io, "{} ended with {}: {}", program.display(), output.status, text.trim());
    }
    Ok(text)
}

/// Asks nvcc and the host compiler, which are `tools`, what they run and where they search.
pub(super) fn identify(
    toolkit: &Toolkit,
    mut tools: Vec<String>,
    variables: &[(String, String)],
) -> Result<Identity> {
    let scratch = Scratch::new()?;
    let steps = answer(nvcc(&tools, variables, &scratch)?.args(["-dryrun", "-cubin", "empty.cu"]))?;
    let setting = |name: &str| {
        steps
            .lines()
            .rev()
            .find_map(|it| it.strip_prefix(&format!("#$ {name}=")))
            .unwrap_or_default()
            .trim()
    };
    let path: Vec<_> = [setting("_HERE_"), setting("CICC_PATH")]
        .into_iter()
        .chain(setting("PATH").split(':'))
        .filter(|it| it.starts_with('/'))
        .map(PathBuf::from)
        .collect();
    let mut files: Vec<_> = ["nvcc", "cicc", "ptxas", "cudafe++", "fatbinary"]
        .iter()
        .filter_map(|it| find_program(it, &path))
        .collect();
    files.push(Path::new(setting("_HERE_")).join("nvcc.profile"));
    files.push(Path::new(setting("NVVMIR_LIBRARY_DIR")).join("libdevice.10.bc"));
    files.extend(toolkit.static_runtime());

    let host = |arguments: &[&str]| answer(command(&tools[1], variables, &scratch).args(arguments));
    for tool in ["cc1plus", "as", "ld"] {
        files.extend(find_program(host(&[&format!("-print-prog-name={tool}")])?.trim(), &path));
    }
    let search = host(&["-E", "-v", "-x", "c++", "/dev/null"])?;
    let listed = search.lines().skip_while(|it| !it.starts_with("#include <...>")).skip(1);
    let missing = search
        .lines()
        .filter_map(|it| it.strip_prefix("ignoring nonexistent directory \"")?.strip_suffix('"'));
    let mut folders: Vec<_> = listed
        .map_while(|it| it.strip_prefix(' '))
        .chain(missing)
        .map(|it| absolute(Path::new(it)))
        .collect::<Result<_>>()?;
    // All of them are always watched, so their order does not matter, and must not depend on which exist.
    folders.sort();
    folders.dedup();
    for file in files.iter().filter(|it| it.is_absolute() && it.is_file()) {
        tools.extend(Some(absolute(file)?).filter(|it| {
            Path::new(it).canonicalize().ok() != Path::new(&tools[0]).canonicalize().ok()
        }));
    }
    Identity::new(tools, folders, search.contains("clang version"))
}
