//! The `gpu-jit` command.

mod arguments;

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use gpu_core::{ErrorKind, Result, fail};

use crate::environment::about;
use crate::{Bundle, Cache, EntryInfo, Imported};
use arguments::{Arguments, Choice, Command, CompileArguments};

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    let warnings = tracing_subscriber::fmt().with_ansi(false).with_max_level(tracing::Level::WARN);
    warnings.without_time().with_target(false).with_writer(io::stderr).init();
    match run(Arguments::parse(), &mut io::stdout().lock()) {
        Ok(code) => code,
        // Whoever read the output, such as `head`, has had enough.
        Err(error) if error.kind() == ErrorKind::Disconnected => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(
    Arguments { cache_dir, trust_shared, command }: Arguments,
    out: &mut dyn Write,
) -> Result<ExitCode> {
    let open = |bundles_only: bool| {
        let builder = cache_dir.iter().fold(Cache::builder(), |builder, it| builder.folder(it));
        let builder = if trust_shared { builder.trust_shared(true) } else { builder };
        if bundles_only { builder.bundles_only(true).open() } else { builder.open() }
    };
    match command {
        Command::Worker { release } => crate::compiler::worker::serve(&release)?,
        Command::Compile(arguments) => compile(&open(arguments.bundles_only)?, &arguments, out)?,
        Command::Explain(arguments) => {
            let (cache, arch) = (open(arguments.bundles_only)?, arguments.arch()?);
            let reasons = match arguments.linked()? {
                Some(programs) => cache.explain_link(&programs, arch)?,
                None => cache.explain(&arguments.program()?, arch)?,
            };
            reasons.iter().try_for_each(|reason| writeln!(out, "miss: {reason}"))?;
            if reasons.is_empty() {
                writeln!(out, "hit: nothing has changed")?;
            }
        }
        Command::Stats => {
            let cache = open(false)?;
            let stats = cache.stats()?;
            writeln!(out, "folder   {}", cache.folder().unwrap_or(Path::new("")).display())?;
            writeln!(out, "entries  {}\nmodules  {}", stats.entries, stats.modules)?;
            writeln!(out, "bytes    {}\ncap      {}", stats.size, stats.max_size)?;
        }
        Command::List(choice) => list(&choose(open(false)?.entries()?, &choice)?, out)?,
        Command::Verify => {
            let found = open(false)?.verify()?;
            let reset =
                if found.was_reset { "; the database was damaged, and is now empty" } else { "" };
            writeln!(out, "{} sound, {} damaged and removed{reset}", found.sound, found.damaged)?;
            return Ok(ExitCode::from(u8::from(found.damaged > 0 || found.was_reset)));
        }
        Command::Prune { max_size } => {
            let cache = open(false)?;
            let removed = cache.prune(max_size.unwrap_or(cache.stats()?.max_size))?;
            let stats = cache.stats()?;
            writeln!(out, "removed {removed}; {} left, in {} bytes", stats.entries, stats.size)?;
        }
        Command::Export { file, choice, all } => {
            let cache = open(false)?;
            let mut entries = choose(cache.entries()?, &choice)?;
            let chosen = entries.len();
            entries.retain(|entry| {
                all || !entry.is_superseded || choice.names.iter().any(|it| has_id(entry, it))
            });
            if entries.is_empty() {
                fail!(NotFound, "the cache has no such entry to export");
            }
            writeln!(out, "exported {} to {}", cache.export(&file, &entries)?, file.display())?;
            if let left_out @ 1.. = chosen - entries.len() {
                writeln!(
                    out,
                    "left out {left_out} that later builds have superseded; --all adds them"
                )?;
            }
        }
        Command::Import { file } => {
            let bundle = Bundle::open(file)?;
            let Imported { new, skipped } = open(false)?.import(&bundle)?;
            writeln!(out, "imported {new} new of {}", bundle.len())?;
            if skipped > 0 {
                writeln!(out, "left out {skipped} whose headers cannot be checked")?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn compile(cache: &Cache, arguments: &CompileArguments, out: &mut dyn Write) -> Result<()> {
    let Some(output) = &arguments.output else { fail!(InvalidInput, "name the output with -o") };
    let identity =
        |path: &Path| path.metadata().ok().filter(|it| it.is_file()).map(|it| (it.dev(), it.ino()));
    let mut inputs =
        arguments.host.iter().chain([&arguments.file]).chain(arguments.link.iter().flatten());
    if identity(output).is_some() && inputs.any(|input| identity(input) == identity(output)) {
        fail!(InvalidInput, "{} is the source; name another output", output.display());
    }
    let extension = output.extension().and_then(|it| it.to_str()).unwrap_or_default();
    if identity(output).is_some() && ["h", "hpp", "cuh", "cu", "inl"].contains(&extension) {
        fail!(InvalidInput, "{} looks like source; name another output", output.display());
    }
    let (start, arch) = (Instant::now(), arguments.arch()?);
    let artifact = match arguments.linked()? {
        Some(programs) => cache.link(&programs, arch)?,
        None => cache.compile(&arguments.program()?, arch)?,
    };
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    write!(io::stderr(), "{}", artifact.log())?;
    std::fs::write(output, artifact.image()).map_err(about("writing", output))?;
    for expression in &arguments.kernel {
        writeln!(out, "{expression} = {}", artifact.symbol(expression).unwrap_or_default())?;
    }
    let (verdict, bytes) = (if artifact.is_hit() { "hit" } else { "miss" }, artifact.image().len());
    Ok(writeln!(
        out,
        "{verdict} ({}): {bytes} bytes for {arch} in {milliseconds:.1} ms",
        artifact.origin()
    )?)
}

fn has_id(entry: &EntryInfo, start: &str) -> bool {
    const SHORTEST: usize = 6;
    start.len() >= SHORTEST && entry.id.starts_with(start)
}

fn choose(mut entries: Vec<EntryInfo>, choice: &Choice) -> Result<Vec<EntryInfo>> {
    let is_called = |entry: &EntryInfo, name: &String| entry.name == *name || has_id(entry, name);
    entries.retain(|entry| choice.arch.is_empty() || choice.arch.contains(&entry.arch));
    if let Some(name) =
        choice.names.iter().find(|name| !entries.iter().any(|it| is_called(it, name)))
    {
        fail!(NotFound, "no such entry has the name or id {name:?}; see `gpu-jit list`");
    }
    entries.retain(|entry| {
        choice.names.is_empty() || choice.names.iter().any(|it| is_called(entry, it))
    });
    Ok(entries)
}

fn list(entries: &[EntryInfo], out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "{:12}  {:7}  {:7}  {:>9}  {:>7}  {:>6}  name",
        "id", "arch", "backend", "bytes", "headers", "idle"
    )?;
    for entry in entries {
        let seconds = entry.last_used.elapsed().map_or(0, |time| time.as_secs());
        let units = [(86_400, "d"), (3600, "h"), (60, "min")];
        let (length, unit) =
            units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "s"));
        let (idle, arch) = (format!("{}{unit}", seconds / length), entry.arch.to_string());
        let EntryInfo { id, backend, code_bytes, header_count, name, .. } = entry;
        let note = if entry.is_superseded { " (superseded)" } else { "" };
        writeln!(
            out,
            "{id:.12}  {arch:7}  {backend:7}  {code_bytes:9}  {header_count:7}  {idle:>6}  {name}{note}"
        )?;
    }
    Ok(())
}
