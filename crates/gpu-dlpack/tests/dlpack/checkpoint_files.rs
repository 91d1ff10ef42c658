//! Finding a checkpoint's files, and refusing bad ones.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use gpu_dlpack::safetensors::Checkpoint;
use serde_json::{Value, json};
use test_kit::support::streams;
use test_kit::{TestResult, assert_fails, tests};

use crate::checkpoints::{bytes_of, file_of, file_with};

tests! {
    [Driver] => [shards_load_from_a_cache_of_links],
    [] => [
        a_folder_gives_its_one_checkpoint,
        a_file_that_is_cut_anywhere_is_refused,
        a_bad_file_is_named_with_its_cause,
        a_bad_index_is_named_with_its_cause,
        a_shards_name_cannot_leave_the_folder,
        the_index_decides_between_shards,
    ],
}

const INDEX: &str = "model.safetensors.index.json";

/// A file whose tensors each hold `value`.
fn shard(names: &[&str], value: u8) -> Vec<u8> {
    let value = [value];
    file_of(&Vec::from_iter(names.iter().map(|name| (*name, "U8", &[1][..], &value[..]))))
}

fn index(weight_map: Value) -> Vec<u8> {
    json!({"metadata": {"total_size": 3}, "weight_map": weight_map}).to_string().into()
}

fn names(path: &Path) -> gpu_core::Result<String> {
    Ok(Checkpoint::open(path)?.entries().iter().map(|entry| entry.name()).collect())
}

#[track_caller]
fn assert_names(message: &str, file: &Path, cause: &str) {
    let place = format!("{}: ", file.display());
    assert!(message.contains(&place) && message.contains(cause), "{message:?} lacks {cause:?}");
}

fn shards_load_from_a_cache_of_links() -> TestResult {
    let (_, [stream]) = streams()?;
    let cache = tempfile::tempdir()?;
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/main"));
    [&blobs, &snapshot].into_iter().try_for_each(fs::create_dir_all)?;
    let (one, two) = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors");
    let files = [
        (INDEX, index(json!({"a": two, "b": one, "c": two}))),
        (one, shard(&["b"], 1)),
        (two, shard(&["c", "a"], 2)),
    ];
    for (number, (name, bytes)) in files.iter().enumerate() {
        fs::write(blobs.join(number.to_string()), bytes)?;
        symlink(format!("../../blobs/{number}"), snapshot.join(name))?;
    }
    std::env::set_current_dir(&snapshot)?;
    for path in [&snapshot, &snapshot.join(INDEX), Path::new(INDEX)] {
        assert_eq!(names(path)?, "bca");
        let checkpoint = Checkpoint::open(path)?;
        assert_eq!(json!(checkpoint.metadata()), json!({"format": "pt", "total_size": "3"}));
        let tensors = checkpoint.load_all(&stream)?;
        assert_eq!(tensors.values().map(bytes_of).collect::<Result<Vec<_>, _>>()?, [[2], [1], [2]]);
    }
    fs::remove_file(blobs.join("2"))?;
    assert_names(&assert_fails!(names(&snapshot), NotFound), &snapshot.join(two), "No such file");
    Ok(())
}

fn a_folder_gives_its_one_checkpoint() -> TestResult {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let add = |name: &str, bytes: Vec<u8>| fs::write(folder.join(name), bytes);
    assert_names(&assert_fails!(names(folder), NotFound), folder, "no *.safetensors");
    add("unet-00001-of-00002.fp16.safetensors", shard(&["s"], 0))?;
    assert_names(&assert_fails!(names(folder), NotFound), folder, "no *.safetensors.index.json");
    fs::remove_file(folder.join("unet-00001-of-00002.fp16.safetensors"))?;
    fs::create_dir(folder.join("snapshots"))?;
    assert_names(&assert_fails!(names(folder), NotFound), folder, "`snapshots`");
    add("unet.safetensors", shard(&["u"], 0))?;
    add("._unet.safetensors", vec![0, 5, 22, 7])?;
    assert_eq!(names(folder)?, "u");
    add("unet.fp16.safetensors", shard(&["h"], 0))?;
    assert_names(&assert_fails!(names(folder), InvalidInput), folder, "\"unet.fp16.safetensors\"");
    add("unet-00001-of-00002.safetensors", shard(&["s"], 0))?;
    assert_names(&assert_fails!(names(folder), NotFound), folder, "no *.safetensors.index.json");
    add("unet.safetensors.index.json", index(json!({"s": "unet-00001-of-00002.safetensors"})))?;
    assert_eq!(names(folder)?, "s");
    add(INDEX, index(json!({"h": "unet.fp16.safetensors"})))?;
    assert_eq!(names(folder)?, "h");
    add("model.safetensors", shard(&["m"], 0))?;
    assert_eq!(names(folder)?, "m");
    Ok(())
}

fn a_file_that_is_cut_anywhere_is_refused() -> TestResult {
    let (file, bytes) = (tempfile::NamedTempFile::new()?, shard(&["a", "b"], 0));
    for len in 0..bytes.len() {
        fs::write(&file, &bytes[..len])?;
        assert_names(&assert_fails!(names(file.path()), InvalidData), file.path(), "cut short");
    }
    Ok(())
}

fn a_bad_file_is_named_with_its_cause() -> TestResult {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let tensor = |dtype: &str, shape: Value, offsets: Value| json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
    let bytes = |start: u64, end: u64| tensor("U8", json!([end - start]), json!([start, end]));
    let alone = |tensor: Value, len: usize| file_with(json!({"w": tensor}), &vec![0; len]);
    let cases = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n".into(), "Git LFS"),
        (b"PK\x03\x04\0\0\x08\x08\0\0".into(), "torch.save"),
        (b"GGUF\x03\0\0\0\0\0".into(), "GGUF"),
        (b"<!DOCTYPE html>".into(), "a web page"),
        (b"Entry not found".into(), "not in the safetensors format"),
        (vec![0; 100], "header is invalid"),
        (file_with(json!([]), &[]), "header is invalid"),
        (file_with(json!({"a": bytes(0, 4), "b": bytes(2, 6)}), &[0; 6]), "offset for tensor `b`"),
        (file_with(json!({"a": bytes(0, 4), "b": bytes(5, 6)}), &[0; 6]), "offset for tensor `b`"),
        (alone(tensor("U8", json!([4]), json!([4, 0])), 4), "offset for tensor `w`"),
        (alone(tensor("U8", json!([4]), json!([-4, 0])), 4), "-4"),
        (alone(tensor("F32", json!([2]), json!([0, 4])), 4), "shape"),
        (alone(tensor("F4", json!([3]), json!([0, 2])), 2), "byte boundary"),
        (alone(tensor("F128", json!([]), json!([0, 16])), 16), "F128"),
        (alone(tensor("U8", json!([1u64 << 32, 1u64 << 32]), json!([0, 0])), 0), "overflow"),
        (alone(tensor("U8", json!([0, u64::MAX]), json!([0, 0])), 0), "overflow"),
        (alone(tensor("U8", json!(vec![1; 65]), json!([0, 1])), 1), "65 axes"),
        (alone(bytes(0, 1 << 60), 4), "cut short"),
        (alone(bytes(0, 4), 5), "but its tensors end at"),
        (file_with(format!(r#"{{"w":{},"w":{}}}"#, bytes(0, 1), bytes(1, 2)), &[0; 2]), "twice"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes)?;
        assert_names(&assert_fails!(names(folder.path()), InvalidData), &path, cause);
    }
    fs::remove_file(&path)?;
    assert_names(&assert_fails!(names(&path), NotFound), &path, "No such file");
    rustix::fs::mkfifoat(rustix::fs::CWD, &path, rustix::fs::Mode::RWXU)?;
    assert_names(&assert_fails!(names(&path), InvalidInput), &path, "not a regular file");
    Ok(())
}

fn a_bad_index_is_named_with_its_cause() -> TestResult {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join(INDEX);
    fs::write(folder.path().join("one"), shard(&["a"], 0))?;
    fs::write(folder.path().join("cut"), &shard(&["a"], 0)[..20])?;
    let cases = [
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS"),
        (b"{\"weight_map\": {".into(), "cut short"),
        (b"weights".into(), "not JSON"),
        (b"[]".into(), "no `weight_map`"),
        (index(json!({"a": 1})), "the shard of \"a\" is 1"),
        (index(json!({"a": "one", "b": "one"})), "puts \"b\" in one, which lacks it"),
        (index(json!({"a": "cut"})), "/cut: it is cut short"),
    ];
    for (bytes, cause) in cases {
        fs::write(&path, bytes)?;
        assert_names(&assert_fails!(names(&path), InvalidData), &path, cause);
    }
    File::create(&path)?.set_len(100_000_001)?;
    assert_names(&assert_fails!(names(&path), InvalidData), &path, "limit is 100000000");
    Ok(())
}

fn a_shards_name_cannot_leave_the_folder() -> TestResult {
    let outer = tempfile::tempdir()?;
    let (folder, outside) = (outer.path().join("model"), outer.path().join("outside"));
    fs::create_dir_all(folder.join("below"))?;
    fs::write(&outside, shard(&["a"], 0))?;
    fs::write(folder.join("below/inside"), shard(&["a"], 0))?;
    let open_with = |name: &str| {
        fs::write(folder.join(INDEX), index(json!({"a": name})))?;
        names(&folder)
    };
    for name in ["../outside", "below/../../outside", outside.to_str().unwrap(), "", "."] {
        let message = assert_fails!(open_with(name), InvalidData);
        assert_names(&message, &folder.join(INDEX), "no file in its folder");
    }
    assert_eq!(open_with("./below/inside")?, "a");
    Ok(())
}

fn the_index_decides_between_shards() -> TestResult {
    let folder = tempfile::tempdir()?;
    let add = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes);
    add("one", shard(&["t", "a", "u"], 1))?;
    add("two", shard(&["b", "t"], 2))?;
    add(INDEX, index(json!({"a": "one", "b": "two", "t": "./two"})))?;
    assert_eq!(names(folder.path())?, "aubt");
    add(INDEX, index(json!({"a": "one", "b": "two"})))?;
    let message = assert_fails!(names(folder.path()), InvalidData);
    assert_names(&message, &folder.path().join(INDEX), "two shards' \"t\"");
    Ok(())
}
