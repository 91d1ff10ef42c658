//! The model's tensors, from files or from another process.

use std::collections::HashMap;
use std::ops::Index;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use gpu_core::{DType, Stream};
use gpu_dlpack::Tensor;
use gpu_dlpack::safetensors::{Checkpoint, Entry, Loader};
use gpu_shm::published::{Draft, Publisher, Reader};

use crate::Config;

/// A file of the folder, and a tensor of bytes in a published set.
const CONFIG: &str = "config.json";

/// A GPT-2's tensors on a device. Each has the type and shape that the kernels count on.
#[derive(Debug)]
pub struct Weights {
    config: Config,
    tensors: HashMap<String, Tensor>,
}

impl Weights {
    /// Loads a Hugging Face folder into this process's own memory.
    pub fn load(folder: &Path, stream: &Stream) -> Result<Self> {
        let Files { config, names, entries, .. } = Files::open(folder)?;
        let tensors = Loader::new(stream).load(&entries)?;
        Ok(Self { config, tensors: names.into_iter().zip(tensors).collect() })
    }

    /// Loads a folder straight into shared memory, and offers that under `name` while the result lives.
    pub fn publish(folder: &Path, name: &str, stream: &Stream) -> Result<Publisher> {
        let Files { config_text, names, entries, .. } = Files::open(folder)?;
        let mut publisher = Publisher::bind(name)?;
        let config_shape = [config_text.len()];
        let table = names.iter().zip(&entries).map(|(name, it)| (&**name, it.dtype(), it.shape()));
        let table = table.chain([(CONFIG, DType::U8, &config_shape[..])]);
        let draft = Draft::on_device(&stream.device(), table)?;

        let targets = draft.tensors().iter().map(|it| it.slice_mut(0, it.size_in_bytes()));
        let targets = targets.collect::<Result<Vec<_>, _>>()?;
        Loader::new(stream).load_into(entries.iter().zip(targets))?;
        draft.tensor(CONFIG)?.write(0, &[&config_text])?;
        publisher.publish(draft)?;
        Ok(publisher)
    }

    /// Maps what another process has published, read-only and with no copy.
    pub fn attach(name: &str) -> Result<Self> {
        let set = Reader::connect(name)?.receive()?;
        let text = set.tensor(CONFIG)?;
        let config = Config::parse(&text.read::<u8, _>(0, text.size_in_bytes())?.to_vec())?;
        let mut tensors = HashMap::new();
        for (name, shape) in config.tensors() {
            let shared = set.tensor(&name)?;
            check(&name, shared.dtype(), shared.shape(), &shape)?;
            tensors.insert(name, Tensor::from_region(shared, 0, DType::F32, &shape)?);
        }
        Ok(Self { config, tensors })
    }

    /// The model's sizes.
    pub fn config(&self) -> Config {
        self.config
    }
}

impl Index<&str> for Weights {
    type Output = Tensor;

    /// Panics unless `name` is among [`Config::tensors`].
    fn index(&self, name: &str) -> &Tensor {
        &self.tensors[name]
    }
}

/// A folder whose headers have been checked, and none of whose tensors has been read.
struct Files {
    config_text: Vec<u8>,
    config: Config,
    names: Vec<String>,
    entries: Vec<Entry>,
}

impl Files {
    fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        let config_text = std::fs::read(&path).with_context(|| path.display().to_string())?;
        let config = Config::parse(&config_text).with_context(|| path.display().to_string())?;
        let checkpoint = Checkpoint::open(folder)?;
        let (mut names, mut entries) = (Vec::new(), Vec::new());
        for (name, shape) in config.tensors() {
            // transformers saves names with this prefix, and OpenAI's checkpoints have none.
            let prefixed = checkpoint.entry(&format!("transformer.{name}"));
            let entry = prefixed.or_else(|_| checkpoint.entry(&name))?;
            check(&name, entry.dtype(), entry.shape(), &shape)?;
            names.push(name);
            entries.push(entry.clone());
        }
        Ok(Self { config_text, config, names, entries })
    }
}

fn check(name: &str, dtype: DType, shape: &[usize], wanted: &[usize]) -> Result<()> {
    ensure!(dtype == DType::F32, "{name} is {dtype}, and only {} is supported", DType::F32);
    ensure!(shape == wanted, "{name} has the shape {shape:?}, and {CONFIG} implies {wanted:?}");
    Ok(())
}
