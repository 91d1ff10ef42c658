//! Linking relocatable cubins into one that can be loaded.

mod api;
mod remedy;
mod symbols;

use std::collections::HashMap;
use std::sync::Arc;

use gpu_core::{Arch, Error, Result, fail};

use super::demangle::demangled;
use super::identity::Identity;
use super::product::refusal;
use crate::digest::Digest;
use crate::store::Code;

/// nvJitLink, and the device runtime if the toolkit has one.
pub(crate) struct Linker(pub(super) Arc<Identity>);

/// A program's name, and its relocatable code.
type Part<'a> = (&'a str, &'a Code);

impl Linker {
    pub fn digest(&self) -> Digest {
        self.0.digest
    }

    #[cfg(feature = "build")]
    pub fn files(&self) -> Vec<String> {
        self.0.tools.clone()
    }

    /// Whether it is a cubin that has yet to be linked.
    pub fn is_relocatable(image: &[u8]) -> bool {
        let file = elf::ElfBytes::<elf::endian::LittleEndian>::minimal_parse(image);
        file.is_ok_and(|it| it.ehdr.e_type == elf::abi::ET_REL)
    }

    /// Whether it has a kernel. Linking code with none would leave nothing of it.
    pub fn has_kernel(code: &Code) -> bool {
        symbols::of(&code.image).is_ok_and(|all| all.iter().any(|it| it.is_kernel))
    }

    /// The code, and whether it is from the linker that the key names.
    pub fn link(&self, parts: &[Part<'_>], arch: Arch) -> Result<(Code, bool)> {
        let mut libraries = parts.iter().filter_map(|(_, code)| code.host_library.as_ref());
        let host_library = libraries.next().cloned();
        if libraries.next().is_some() {
            fail!(InvalidInput, "only one of the programs that are linked may have host source");
        }
        check_definitions(parts)?;
        let images = Vec::from_iter(parts.iter().map(|(name, code)| (*name, &code.image[..])));
        let link = |runtime| api::link(&self.0, arch, &images, runtime);
        // The device runtime adds 200 KB and kernels of its own, whether it is called or not.
        let outcome = match (link(None)?, self.0.tools.get(1)) {
            (refused, Some(runtime)) if refused.image.is_none() => link(Some(runtime))?,
            (outcome, _) => outcome,
        };
        let Some(image) = outcome.image else {
            let remedy = remedy::for_log(&outcome.log, parts, self.0.tools.len() > 1);
            return Err(refusal(outcome.log, remedy));
        };
        let symbols = parts.iter().flat_map(|(_, code)| code.symbols.iter().cloned()).collect();
        let log = parts.iter().map(|(_, code)| &*code.log).chain([&*outcome.log]).collect();
        Ok((
            Code { image, host_library, symbols, log },
            outcome.is_current && self.0.is_unchanged(),
        ))
    }
}

/// nvJitLink prints a second definition to standard error, and reports success.
fn check_definitions(parts: &[Part<'_>]) -> Result<()> {
    let mut definers = HashMap::new();
    for (name, code) in parts {
        let symbols = symbols::of(&code.image).map_err(|it| Error::other(it).context(name))?;
        for symbol in symbols.iter().filter(|it| it.is_sole_definition) {
            if let Some(first) = definers.insert(symbol.name, name) {
                let symbol = demangled(symbol.name);
                let log = format!("error: '{symbol}' is defined in both {first} and {name}");
                return Err(refusal(log, None));
            }
        }
    }
    Ok(())
}
