//! Which test binaries a command is about. The options mean what they mean to `cargo test`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Package;
use test_runner::Suite;
use xshell::Cmd;

use crate::cargo::{self, Builder, Cargo};
use crate::{bundle, workspace};

#[derive(clap::Args)]
#[command(next_help_heading = "What to build")]
pub struct Selection {
    /// Only this package's tests, its unit tests too
    #[arg(long, short, value_name = "NAME")]
    package: Vec<String>,
    /// The tests of another crate or workspace
    #[arg(long, value_name = "Cargo.toml")]
    manifest_path: Option<PathBuf>,
    /// Only this test binary; ours are base, mem, shm, dlpack, jit, gpt2, whole and commands
    #[arg(long, value_name = "NAME")]
    test: Vec<String>,
    /// Turn these features on
    #[arg(long, short = 'F')]
    features: Vec<String>,
    /// Turn all features on
    #[arg(long)]
    all_features: bool,
    /// Turn the default features off
    #[arg(long)]
    no_default_features: bool,
    /// Cargo's profile [default: dev for test, release for gpu-test]
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

impl Selection {
    /// Whether it leaves nothing of this project out.
    pub fn is_everything(&self) -> bool {
        self.is_our_workspace() && self.test.is_empty()
    }

    pub fn is_outside(&self) -> bool {
        self.manifest_path.is_some()
    }

    fn is_our_workspace(&self) -> bool {
        !self.is_outside() && self.package.is_empty()
    }

    pub fn or_profile(mut self, profile: &str) -> Self {
        self.profile.get_or_insert(profile.into());
        self
    }

    fn profile(&self) -> &str {
        self.profile.as_deref().unwrap_or("dev")
    }

    /// What builds the programs around these tests.
    pub fn builder(&self) -> Builder {
        if self.is_outside() { Builder::quick() } else { Builder::workspace(self.profile()) }
    }

    pub fn cargo(&self) -> Result<Cargo> {
        let Some(path) = &self.manifest_path else { return Cargo::in_checkout() };
        ensure!(
            path.is_file() && path.ends_with("Cargo.toml"),
            "{} is not the path of a Cargo.toml",
            path.display()
        );
        Cargo::in_folder(&std::path::absolute(path)?.with_file_name(""))
    }

    /// `cargo test` for the chosen packages, features and profile.
    pub fn cargo_test<'a>(&self, cargo: &'a Cargo) -> Cmd<'a> {
        let switches = [
            ("--workspace", self.is_our_workspace()),
            ("--all-features", self.all_features),
            ("--no-default-features", self.no_default_features),
        ];
        (cargo.command("test").args(["--profile", self.profile()]))
            .args(switches.iter().filter(|(_, is_on)| *is_on).map(|(switch, _)| switch))
            .args(self.package.iter().map(|name| format!("--package={name}")))
            .args(self.features.iter().map(|names| format!("--features={names}")))
    }

    /// Whether `cargo test` with these options would run doctests.
    pub fn has_doctests(&self, cargo: &Cargo) -> Result<bool> {
        let metadata = cargo.metadata()?;
        let is_chosen = |package: &&Package| match self.package.is_empty() {
            true => metadata.workspace_default_members.contains(&package.id),
            false => self.package.iter().any(|name| *name == *package.name),
        };
        let mut targets = metadata.packages.iter().filter(is_chosen).flat_map(|it| &it.targets);
        Ok(self.test.is_empty() && targets.any(|target| target.doctest))
    }

    /// Builds the test binaries, or finds them in the bundle. Our unit tests need no driver, so
    /// they are left out unless their package is named.
    pub fn suites(&self) -> Result<Vec<Suite>> {
        match workspace::bundle() {
            Some(bundle) if !self.is_outside() => self.choose(bundle::suites(&bundle)?),
            _ => self.build(!self.is_our_workspace()),
        }
    }

    /// Builds the test binaries, those of unit tests too.
    pub fn all_binaries(&self) -> Result<Vec<Suite>> {
        self.build(true)
    }

    fn choose(&self, mut suites: Vec<Suite>) -> Result<Vec<Suite>> {
        ensure!(
            self.features.is_empty() && !self.all_features && !self.no_default_features,
            "a bundle has the features that it was built with"
        );
        for name in &self.package {
            ensure!(suites.iter().any(|it| it.package == *name), "this bundle lacks {name}");
        }
        for name in &self.test {
            ensure!(suites.iter().any(|it| it.target == *name), "this bundle lacks {name}");
        }
        let allows = |names: &[String], name| names.is_empty() || names.contains(&name);
        suites.retain(|it| {
            allows(&self.package, it.package.clone()) && allows(&self.test, it.target.clone())
        });
        Ok(suites)
    }

    fn build(&self, with_unit_tests: bool) -> Result<Vec<Suite>> {
        let cargo = self.cargo()?;
        let targets = match &self.test[..] {
            [] if with_unit_tests => vec!["--tests".into()],
            [] => vec!["--test=*".into()],
            names => names.iter().map(|name| format!("--test={name}")).collect(),
        };
        let built = cargo::artifacts(self.cargo_test(&cargo).arg("--no-run").args(targets))?;
        let packages = cargo.metadata()?.packages;
        let mut suites = Vec::new();
        for artifact in built.into_iter().filter(|artifact| artifact.profile.test) {
            let Some(binary) = artifact.executable else { continue };
            let package = packages.iter().find(|package| package.id == artifact.package_id);
            let package = package.with_context(|| format!("{binary} is not of this workspace"))?;
            suites.push(Suite {
                binary: binary.into(),
                package: package.name.to_string(),
                target: artifact.target.name,
                folder: package.manifest_path.with_file_name("").components().collect(),
            });
        }
        suites.sort_by(|a, b| a.binary.cmp(&b.binary));
        Ok(suites)
    }
}
