//! What `config.json` says.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

/// The sizes of a GPT-2.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Config {
    #[serde(rename = "n_layer")]
    pub(crate) layers: usize,
    #[serde(rename = "n_head")]
    pub(crate) heads: usize,
    #[serde(rename = "n_embd")]
    pub(crate) width: usize,
    #[serde(rename = "n_positions")]
    pub(crate) positions: usize,
    #[serde(rename = "vocab_size")]
    pub(crate) vocabulary: usize,
    #[serde(rename = "layer_norm_epsilon")]
    pub(crate) epsilon: f32,
    n_inner: Option<usize>,
}

impl Config {
    /// Reads the text of `config.json`, and refuses a model that the kernels would get wrong.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let json: Value = serde_json::from_slice(text)?;
        for (key, supported) in [
            ("model_type", json!("gpt2")),
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ] {
            if let Some(value) = json.get(key).filter(|value| **value != supported) {
                bail!("{key} is {value}, and only {supported} is supported");
            }
        }
        let config = Self::deserialize(json)?;
        let Self { layers, heads, width, positions, vocabulary, .. } = config;
        // A block keeps a score for each position in shared memory, and has a thread for each
        // element of a head. The other limits keep every size within an `int`.
        for (key, size, limit) in [
            ("n_layer", layers, 1024),
            ("n_head", heads, 1024),
            ("n_embd", width, heads.min(32) * 1024),
            ("n_inner", config.inner_width(), 1 << 17),
            ("n_positions", positions, 8192),
            ("vocab_size", vocabulary, 1 << 24),
        ] {
            ensure!((1..=limit).contains(&size), "{key} is {size}, and not from 1 to {limit}");
        }
        ensure!(width.is_multiple_of(heads), "{heads} heads do not divide a width of {width}");
        Ok(config)
    }

    /// Fails unless the model can follow `prompt` with `count` tokens.
    pub fn check_prompt(&self, prompt: &[u32], count: usize) -> Result<()> {
        let Self { positions, vocabulary, .. } = *self;
        ensure!(!prompt.is_empty(), "the prompt is empty");
        // The last token is never fed back, so it takes no position.
        ensure!(
            prompt.len().saturating_add(count.saturating_sub(1)) <= positions,
            "a prompt of {} tokens and {count} more do not fit the model's {positions} positions",
            prompt.len()
        );
        match prompt.iter().find(|token| **token as usize >= vocabulary) {
            Some(token) => bail!("token {token} is not in the vocabulary of {vocabulary}"),
            None => Ok(()),
        }
    }

    /// The name and shape of each tensor that the model uses.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        let (width, inner) = (self.width, self.inner_width());
        let mut tensors = vec![
            ("wte.weight".to_owned(), vec![self.vocabulary, width]),
            ("wpe.weight".to_owned(), vec![self.positions, width]),
        ];
        let mut add_with_bias = |name: &str, shape: &[usize]| {
            tensors.push((format!("{name}.weight"), shape.to_vec()));
            tensors.push((format!("{name}.bias"), vec![shape[shape.len() - 1]]));
        };
        for layer in 0..self.layers {
            add_with_bias(&format!("h.{layer}.ln_1"), &[width]);
            add_with_bias(&format!("h.{layer}.attn.c_attn"), &[width, 3 * width]);
            add_with_bias(&format!("h.{layer}.attn.c_proj"), &[width, width]);
            add_with_bias(&format!("h.{layer}.ln_2"), &[width]);
            add_with_bias(&format!("h.{layer}.mlp.c_fc"), &[width, inner]);
            add_with_bias(&format!("h.{layer}.mlp.c_proj"), &[inner, width]);
        }
        add_with_bias("ln_f", &[width]);
        tensors
    }

    pub(crate) fn inner_width(&self) -> usize {
        self.n_inner.unwrap_or(self.width.saturating_mul(4))
    }

    /// How many floats the keys and values of that many tokens take.
    pub(crate) fn cache_len(&self, tokens: usize) -> usize {
        tokens * self.layers * 2 * self.width
    }
}
