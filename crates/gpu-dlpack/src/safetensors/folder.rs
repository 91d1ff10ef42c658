//! Finding the checkpoint in a folder.
#![forbid(unsafe_code)]

use std::path::{Path, PathBuf};

use gpu_core::{Result, fail};

const SINGLE: &str = ".safetensors";
const INDEX: &str = ".safetensors.index.json";

/// The file or the index to open.
pub(super) fn choose(folder: &Path) -> Result<PathBuf> {
    // The names that transformers looks for, in its order. A broken link counts, to be reported.
    let usual = [SINGLE, INDEX].map(|ending| folder.join(format!("model{ending}")));
    if let Some(path) = usual.into_iter().find(|path| path.symlink_metadata().is_ok()) {
        return Ok(path);
    }
    let names = folder.read_dir()?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    // macOS copies `._NAME` along with each file.
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    names.sort();
    for ending in [INDEX, SINGLE] {
        let found = names.iter().filter(|name| name.to_string_lossy().ends_with(ending));
        let found = Vec::from_iter(found);
        if let Some(shard) = found.iter().find(|name| is_one_of_several(&name.to_string_lossy())) {
            fail!(NotFound, "it has the shard {shard:?}, but no *{INDEX}");
        }
        match found[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
            [first, second, ..] => fail!(
                InvalidInput,
                "it has several checkpoints, such as {first:?} and {second:?}; name one"
            ),
        }
    }
    let is_hub_cache = names.iter().any(|name| name == "snapshots");
    let hint = if is_hub_cache { "; name one of the folders in its `snapshots`" } else { "" };
    fail!(NotFound, "it has no *{SINGLE} and no *{INDEX}{hint}")
}

/// Whether a name is like `model-00001-of-00002.safetensors`. Alone, that is half a download.
fn is_one_of_several(name: &str) -> bool {
    let count = name.strip_suffix(SINGLE).and_then(|stem| stem.rsplit_once("-of-"));
    // A variant such as `.fp16` may follow the count.
    let count = count.and_then(|(_, rest)| rest.split(|it: char| !it.is_ascii_digit()).next());
    count.is_some_and(|count| count.parse::<u64>().is_ok_and(|count| count > 1))
}
