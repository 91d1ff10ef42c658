//! Pinned Python wheels, fetched once into the user's cache folder.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::Run;
use crate::workspace;

/// The folder `name` of the cache, which `fill` fills the first time. It appears whole or not at all.
pub fn once(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = workspace::cache()?;
    let folder = cache.join(name);
    if !folder.exists() {
        fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
        let lock = File::create(cache.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !folder.exists() {
            let partial = cache.join(format!("{name}.partial"));
            let _ = fs::remove_dir_all(&partial);
            fs::create_dir(&partial)?;
            fill(&partial).with_context(|| format!("installing {name}"))?;
            fs::rename(&partial, &folder)?;
        }
    }
    Ok(folder)
}

/// `python3 -m pip`, from a virtual environment if Python has no pip of its own.
fn pip(action: &str) -> Result<Command> {
    let has_pip = Command::new("python3").args(["-m", "pip", "--version"]).output();
    let python = match has_pip.context("cannot run python3")?.status.success() {
        true => "python3".into(),
        false => {
            once("pip", |folder| Command::new("python3").args(["-m", "venv"]).arg(folder).run())
                .context("Python has neither pip nor venv; install python3-pip")?
                .join("bin/python3")
        }
    };
    let mut pip = Command::new(python);
    pip.args(["-m", "pip", action, "--only-binary=:all:", "--disable-pip-version-check"]);
    // Progress goes with the errors, so that standard output holds only results.
    pip.env("PIP_ROOT_USER_ACTION", "ignore").stdout(std::io::stderr());
    Ok(pip)
}

/// Unpacks exactly these wheels, and none of their dependencies.
pub fn install(name: &str, requirements: &[&str]) -> Result<PathBuf> {
    once(name, |folder| {
        eprintln!("Installing {} (once)", requirements.join(", "));
        pip("install")?
            .args(["--no-deps", "--no-compile", "--target"])
            .arg(folder)
            .args(requirements)
            .run()
    })
}

/// The wheel files themselves, which a bundle carries under `wheels/name`.
pub fn download(name: &str, requirements: &[&str]) -> Result<PathBuf> {
    match workspace::bundle() {
        Some(bundle) => Ok(bundle.join("wheels").join(name)),
        None => once(name, |folder| {
            pip("download")?.args(["--no-deps", "--dest"]).arg(folder).args(requirements).run()
        }),
    }
}

/// Unpacks each wheel in `wheels` into `to`.
pub fn unpack(wheels: &Path, to: &Path) -> Result<()> {
    for wheel in wheels.read_dir().with_context(|| format!("reading {}", wheels.display()))? {
        Command::new("python3")
            .args(["-m", "zipfile", "--extract"])
            .arg(wheel?.path())
            .arg(to)
            .run()?;
    }
    Ok(())
}
