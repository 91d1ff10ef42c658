//! Lists of operations that are compiled into one module.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use gpu_core::{Result, fail};

use crate::digest::Digest;
use crate::program::Program;
use crate::unit::{Unit, clean};

const MAX_OPERATIONS: usize = 10_000;

/// One member of a [`Batch`]: a kernel's source and includes, and optionally host code that
/// prepares its parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Operation {
    name: String,
    includes: Vec<String>,
    common_source: Vec<u8>,
    source: Vec<u8>,
    host_source: Option<Vec<u8>>,
}

impl Operation {
    /// An operation with this device source. `name` is a C identifier, with which the names of
    /// its [host functions](crate::HostHelper) start.
    pub fn new(name: impl Into<String>, source: impl AsRef<[u8]>) -> Self {
        Self {
            name: name.into(),
            includes: Vec::new(),
            common_source: Vec::new(),
            source: source.as_ref().into(),
            host_source: None,
        }
    }

    /// Includes a header, such as `cutlass/cutlass.h`, in the device and the host source.
    pub fn include(mut self, header: impl Into<String>) -> Self {
        self.includes.push(header.into());
        self
    }

    /// Sets source that goes before both the device and the host source, such as the types they
    /// share.
    pub fn common_source(self, source: impl AsRef<[u8]>) -> Self {
        Self { common_source: source.as_ref().into(), ..self }
    }

    /// Sets C++ source that nvcc builds into a shared library: see
    /// [`HostHelper`](crate::HostHelper).
    pub fn host_source(self, source: impl AsRef<[u8]>) -> Self {
        Self { host_source: Some(source.as_ref().into()), ..self }
    }

    fn check(&self) -> Result<()> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let name = &self.name;
        if !name.chars().all(is_word) || !name.starts_with(|c: char| !c.is_ascii_digit()) {
            fail!(InvalidInput, "an operation's name is a C identifier, and {name:?} is not");
        }
        match self.includes.iter().find(|it| it.is_empty() || it.contains(['"', '\n', '\r'])) {
            Some(header) => {
                fail!(InvalidInput, "{name} includes {header:?}, which is no header's name")
            }
            None => Ok(()),
        }
    }
}

/// A list of operations to compile into one module, so that the headers they share are parsed once.
///
/// ```
/// use gpu_jit::{Batch, Operation, Program};
///
/// # if gpu_jit::Toolkit::find().is_err() { return Ok(()) }
/// # let cache = gpu_jit::Cache::builder().memory_only(true).open()?;
/// let fill = |name: &str, ty: &str| {
///     Operation::new(name, format!("extern \"C\" __global__ void {name}({ty}* x) {{ *x = 1; }}"))
/// };
/// let batch = Batch::new(Program::default()).independent(true).operation(fill("ints", "int"));
/// cache.compile_batch(&batch, "sm_80".parse()?)?;
///
/// // In an independent batch, only the new operation is compiled.
/// let batch = batch.operation(fill("floats", "float"));
/// let artifacts = cache.compile_batch(&batch, "sm_80".parse()?)?;
/// assert!(artifacts[0].is_hit() && !artifacts[1].is_hit());
/// # Ok::<(), gpu_jit::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Batch {
    pub(crate) base: Program,
    pub(crate) operations: Vec<Operation>,
    pub(crate) is_independent: bool,
}

impl Batch {
    /// An empty batch with the options and headers of `base`, whose source and host source go
    /// before the operations' includes. If `base` is a file, its folder is the first include folder.
    pub fn new(base: Program) -> Self {
        Self { base, ..Self::default() }
    }

    /// Adds an operation. If the same one is added twice, it is compiled once.
    pub fn operation(mut self, operation: Operation) -> Self {
        self.operations.push(operation);
        self
    }

    /// Sets whether each operation is cached by itself. By default the batch is cached as a whole.
    ///
    /// With `true`, you promise that no operation's macros or includes change another's code. Then
    /// only the missing operations are compiled, and each is found again in any independent batch.
    pub fn independent(self, independent: bool) -> Self {
        Self { is_independent: independent, ..self }
    }

    /// The operations without repeats, and for each operation of the batch its index among those.
    pub(crate) fn distinct(&self) -> Result<(Vec<&Operation>, Vec<usize>)> {
        if self.operations.len() > MAX_OPERATIONS {
            fail!(InvalidInput, "a batch has at most {MAX_OPERATIONS} operations");
        }
        let (mut distinct, mut places, mut by_name) = (Vec::new(), Vec::new(), HashMap::new());
        for operation in &self.operations {
            operation.check()?;
            let place = *by_name.entry(&operation.name).or_insert_with(|| {
                distinct.push(operation);
                distinct.len() - 1
            });
            if distinct[place] != operation {
                fail!(InvalidInput, "two different operations are named {}", operation.name);
            }
            places.push(place);
        }
        Ok((distinct, places))
    }

    /// The text of one module that holds `operations`.
    pub(crate) fn join(&self, base: &Unit, operations: &[&Operation]) -> Result<Unit> {
        let render = |start: &[u8], part: fn(&Operation) -> Option<&[u8]>| {
            let (mut text, mut seen) = ([start, b"\n"].concat(), HashSet::new());
            let present = || operations.iter().filter(|it| part(it).is_some());
            for header in present().flat_map(|it| &it.includes).filter(|it| seen.insert(*it)) {
                text.extend(format!("#include \"{header}\"\n").bytes());
            }
            for operation in present() {
                for piece in [&operation.common_source, part(operation).unwrap_or_default()] {
                    text.extend(clean(&operation.name, piece)?);
                    text.push(b'\n');
                }
            }
            clean("the batch", &text)
        };
        let has_host =
            base.host_source.is_some() || operations.iter().any(|it| it.host_source.is_some());
        let base_host = base.host_source.as_deref().unwrap_or_default();
        Ok(Unit {
            name: match (&self.base.name, operations) {
                (_, [only]) if self.is_independent => only.name.clone(),
                (None, [only]) => only.name.clone(),
                (name, _) => name.clone().unwrap_or_else(|| "batch.cu".into()),
            },
            source: render(&base.source, |it| Some(&it.source))?,
            host_source: has_host
                .then(|| render(base_host, |it| it.host_source.as_deref()))
                .transpose()?,
            file: None,
            is_independent: self.is_independent,
        })
    }

    /// The base program and its text. If it is a file, the text is an `#include` of that file, so
    /// that it finds the headers beside it and its folder may move.
    pub(crate) fn base(&self) -> Result<(Cow<'_, Program>, Unit)> {
        let (mut program, mut base) = (Cow::Borrowed(&self.base), Unit::of(&self.base)?);
        if let Some((folder, name)) = base.file.take() {
            if name.contains('"') {
                fail!(InvalidInput, "a batch cannot include {name}: its name has a quote");
            }
            // The digest puts the file's contents in the key, since `bundles_only` checks no
            // header.
            base.source =
                format!("#include \"{name}\" // {}", Digest::of(&base.source)).into_bytes();
            program.to_mut().include_dirs.insert(0, folder.into());
        }
        Ok((program, base))
    }
}

impl Extend<Operation> for Batch {
    fn extend<T: IntoIterator<Item = Operation>>(&mut self, operations: T) {
        self.operations.extend(operations);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn includes_appear_once_and_the_host_gets_only_its_own() {
        let first = Operation::new("a", "A").include("x.h").include("y.h").common_source("T");
        let second = Operation::new("b", "B").include("y.h").include("z.h").host_source("H");
        let batch = Batch::default();
        let unit = batch.join(&batch.base().unwrap().1, &[&first, &second]).unwrap();
        let words = |text: &[u8]| {
            String::from_utf8_lossy(text)
                .replace("#include", "")
                .split_whitespace()
                .collect::<String>()
        };
        assert_eq!(words(&unit.source), r#""x.h""y.h""z.h"TAB"#);
        assert_eq!(words(&unit.host_source.unwrap()), r#""y.h""z.h"H"#);
    }
}
