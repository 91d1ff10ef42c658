//! Folders, published sets and prompts, good and bad. No kernel runs.

use gpt2::{Config, Weights};
use gpu_core::{DType, Device};
use gpu_shm::published::{Draft, Publisher};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use test_kit::peer::unique;
use test_kit::{TestResult, tests};

tests! {
    [] => [a_bad_prompt_is_refused, a_model_of_another_kind_is_refused],
    [Driver] => [
        both_namings_load_and_are_published,
        a_missing_or_unfit_tensor_is_named,
        a_published_set_is_checked_too,
    ],
}

fn config_json() -> Value {
    json!({
        "n_layer": 2, "n_head": 2, "n_embd": 8, "n_positions": 16, "vocab_size": 11,
        "layer_norm_epsilon": 1e-5,
    })
}

fn config() -> Config {
    Config::parse(config_json().to_string().as_bytes()).unwrap()
}

/// A folder in which each tensor is filled with its own number.
fn save(tensors: &[(String, Vec<usize>)], dtype: &str) -> std::io::Result<TempDir> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    for (number, (name, shape)) in tensors.iter().enumerate() {
        let start = data.len();
        data.extend((number as f32).to_le_bytes().repeat(shape.iter().product()));
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(name.clone(), entry);
    }
    let (header, folder) = (Value::from(header).to_string(), tempfile::tempdir()?);
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    std::fs::write(folder.path().join("model.safetensors"), file)?;
    std::fs::write(folder.path().join("config.json"), config_json().to_string())?;
    Ok(folder)
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: anyhow::Result<T>, cause: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(cause), "{message}");
}

fn a_bad_prompt_is_refused() -> TestResult {
    config().check_prompt(&[10; 16], 1)?;
    config().check_prompt(&[0], 16)?;
    assert_says(config().check_prompt(&[], 1), "the prompt is empty");
    assert_says(config().check_prompt(&[3, 11], 1), "token 11 is not in the vocabulary");
    for (len, count) in [(17, 0), (17, 1), (16, 2), (2, usize::MAX)] {
        assert_says(config().check_prompt(&vec![0; len], count), "16 positions");
    }
    Ok(())
}

fn a_model_of_another_kind_is_refused() -> TestResult {
    for (key, value, cause) in [
        ("model_type", json!("llama"), "model_type is \"llama\""),
        ("activation_function", json!("relu"), "only \"gelu_new\""),
        ("tie_word_embeddings", json!(false), "tie_word_embeddings is false"),
        ("n_head", json!(0), "n_head is 0"),
        ("n_head", json!(3), "3 heads do not divide"),
        ("n_embd", json!(u64::MAX), "n_embd is"),
        ("n_positions", json!(1 << 20), "n_positions is"),
    ] {
        let mut json = config_json();
        json[key] = value;
        assert_says(Config::parse(json.to_string().as_bytes()), cause);
    }
    Ok(())
}

fn both_namings_load_and_are_published() -> TestResult {
    let (stream, tensors) = (Device::new(0)?.new_stream()?, config().tensors());
    for prefix in ["", "transformer."] {
        let stored = tensors.iter().map(|(name, shape)| (format!("{prefix}{name}"), shape.clone()));
        let unused = (format!("{prefix}h.0.attn.bias"), vec![1, 1, 16, 16]);
        let (folder, name) =
            (save(&Vec::from_iter(stored.chain([unused])), "F32")?, unique(prefix));
        let publisher = Weights::publish(folder.path(), &name, &stream)?;
        let both = [Weights::load(folder.path(), &stream)?, Weights::attach(&name)?];
        drop((publisher, folder));
        for weights in both {
            for (number, (name, shape)) in tensors.iter().enumerate() {
                let values = weights[name].to_host_array::<f32>()?;
                assert_eq!(values.shape(), shape);
                assert!(values.iter().all(|value| *value == number as f32), "{name}");
            }
        }
    }
    Ok(())
}

fn a_missing_or_unfit_tensor_is_named() -> TestResult {
    let (stream, tensors) = (Device::new(0)?.new_stream()?, config().tensors());
    let mut transposed = tensors.clone();
    transposed[0].1.reverse();
    for (folder, cause) in [
        (tempfile::tempdir()?, "config.json"),
        (save(&tensors[..tensors.len() - 1], "F32")?, "has no tensor \"ln_f.bias\""),
        (save(&transposed, "F32")?, "wte.weight has the shape [8, 11]"),
        (save(&tensors, "I32")?, &format!("wte.weight is {}", DType::I32)),
    ] {
        assert_says(Weights::load(folder.path(), &stream), cause);
        assert_says(Weights::publish(folder.path(), &unique("unfit"), &stream), cause);
    }
    Ok(())
}

fn a_published_set_is_checked_too() -> TestResult {
    let (name, text) = (unique("foreign"), config_json().to_string().into_bytes());
    let table = [("config.json", DType::U8, [text.len()]), ("wte.weight", DType::F32, [3])];
    let (mut publisher, draft) =
        (Publisher::bind(&name)?, Draft::on_device(&Device::new(0)?, table)?);
    draft.tensor("config.json")?.write(0, &[&text])?;
    publisher.publish(draft)?;
    assert_says(Weights::attach(&name), "wte.weight has the shape [3]");
    Ok(())
}
