//! Saying why a program misses.

use gpu_core::{Arch, Result};

use super::Cache;
use super::link_key::{self, Rule};
use super::serve::{Scope, Wanted};
use crate::artifact::Artifact;
use crate::compiler::{Linker, Options, Plan};
use crate::program::Program;
use crate::store::Entry;
use crate::unit::Unit;

impl Cache {
    /// Says why [`compile`](Self::compile) would miss on this machine, or returns nothing for a
    /// hit.
    ///
    /// There is a sentence for each difference from the most similar entry. It compiles nothing,
    /// and does not ask the shared server.
    ///
    /// ```
    /// # use gpu_jit::Program;
    /// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
    /// # let folder = tempfile::tempdir()?;
    /// # let cache = gpu_jit::Cache::builder().folder(folder.path()).open()?;
    /// let (program, arch) = (Program::new("__global__ void nothing() {}"), "sm_80".parse()?);
    /// cache.compile(&program, arch)?;
    /// assert!(cache.explain(&program, arch)?.is_empty());
    /// assert_eq!(
    ///     cache.explain(&program, "sm_86".parse()?)?,
    ///     ["the architecture changed from sm_80 to sm_86"]
    /// );
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`compile`](Self::compile) except `Compile`, and any failure to read the disk tier.
    pub fn explain(&self, program: &Program, arch: Arch) -> Result<Vec<String>> {
        let (cache, options, unit) = (&self.0, Options::new(program, arch)?, Unit::of(program)?);
        if cache.is_bundles_only {
            let miss = cache.precompiled(&options, &unit).err();
            return Ok(miss.iter().map(ToString::to_string).collect());
        }
        Ok(match self.look_for(&options, &unit)? {
            Ok(part) if Linker::is_relocatable(part.image()) && cache.machine.linker().is_ok() => {
                self.explain_linking(&[part], arch, Rule::IfPossible)?
            }
            found => found.err().unwrap_or_default(),
        })
    }

    /// As [`explain`](Self::explain), for [`link`](Self::link).
    #[cfg(feature = "cli")]
    pub(crate) fn explain_link(&self, programs: &[Program], arch: Arch) -> Result<Vec<String>> {
        if self.0.is_bundles_only {
            return Ok(self.link(programs, arch).err().iter().map(ToString::to_string).collect());
        }
        let (mut parts, mut reasons) = (Vec::new(), Vec::new());
        for program in super::link::relocatable(programs, arch)? {
            let unit = Unit::of(&program)?;
            match self.look_for(&Options::new(&program, arch)?, &unit)? {
                Ok(part) => parts.push(part),
                Err(its) => reasons.extend(its.iter().map(|it| format!("{}: {it}", unit.name))),
            }
        }
        if reasons.is_empty() {
            self.explain_linking(&parts, arch, Rule::Always)
        } else {
            Ok(reasons)
        }
    }

    fn explain_linking(&self, parts: &[Artifact], arch: Arch, rule: Rule) -> Result<Vec<String>> {
        let wanted = link_key::wanted(&self.0.machine.linker()?, parts, arch, rule);
        let is_hit = self.0.find_locally(link_key::scope(parts), &mut [wanted]);
        Ok(Vec::from_iter(
            (!is_hit).then(|| "this code has not been linked with this linker".into()),
        ))
    }

    /// The compiler's code if this machine has it, or else the reasons why not.
    fn look_for(
        &self,
        options: &Options<'_>,
        unit: &Unit,
    ) -> Result<Result<Artifact, Vec<String>>> {
        if options.program.bypasses_cache {
            return Ok(Err(vec!["the program bypasses the cache".into()]));
        }
        let cache = &self.0;
        let plan = Plan::new(&cache.machine, options, unit)?;
        if let Some(reason) = &plan.untracked {
            return Ok(Err(vec![reason.to_string()]));
        }
        let mut wanted = [Wanted::of_unit(&plan, unit)];
        cache.find_locally(Scope::of(&plan), &mut wanted);
        if let Some(found) = wanted[0].found.take() {
            return Ok(Ok(found));
        }
        let ([Wanted { key, facets, .. }], request) = (wanted, options.facets(unit).digest());
        let rows =
            cache.disk.as_ref().map(|disk| disk.relatives(request, &unit.name)).transpose()?;
        let mut relatives: Vec<_> =
            cache.memory.variants(key).iter().map(|it| Entry::clone(&it.entry)).collect();
        relatives.extend(
            rows.iter().flatten().filter_map(|row| Some(Entry::unseal(&row.sealed).ok()?.0)),
        );
        for bundle in &cache.bundles {
            relatives.extend(bundle.find(request).iter().filter_map(|at| bundle.entry(*at).ok()));
        }
        let distance = |entry: &Entry| facets.changes_since(&entry.facets).len();
        let least = relatives.iter().map(distance).min();
        let reasons =
            relatives.iter().filter(|entry| Some(distance(entry)) == least).map(|entry| {
                let mut reasons = facets.changes_since(&entry.facets);
                // With other folders or another compiler, the entry's headers are in other places.
                let is_comparable = !reasons.iter().any(|it| {
                    ["include folders", "back end", "source file"]
                        .iter()
                        .any(|word| it.contains(word))
                });
                match &entry.manifest {
                    Some(manifest) if is_comparable => {
                        let new = plan.named.iter().filter(|it| !manifest.covers(it));
                        reasons
                            .extend(manifest.changes(&plan.roots).iter().map(ToString::to_string));
                        reasons.extend(new.map(|it| format!("{it} is new, and a flag names it")));
                    }
                    Some(_) => {}
                    None => reasons.push("its headers could not be tracked".into()),
                }
                reasons
            });
        let nearest = reasons.filter(|it| !it.is_empty()).min_by_key(Vec::len);
        Ok(Err(nearest.unwrap_or_else(|| {
            vec![format!("no entry has the source or the name of {}", unit.name)]
        })))
    }
}
