//! The forward pass, and decoding with it.

use anyhow::ensure;
use gpu_core::{DevicePtr, Graph, Grid, Result, Stream};
use gpu_mem::{Buffer, GrowableBuffer, Slice, UninitBuffer, default_pool, to_device};

use crate::blas::Blas;
use crate::kernels::{Kernels, THREADS};
use crate::{Config, Weights};

/// A model, and the one sequence that it is decoding.
#[derive(Debug)]
pub struct Gpt2 {
    /// One token's pass. It is dropped before `blas`.
    decode: Option<Graph>,
    blas: Blas,
    kernels: Kernels,
    config: Config,
    weights: Weights,
    /// It has memory only for the longest sequence so far, and never moves, so the graph stays valid.
    cache: GrowableBuffer<f32>,
    /// How many tokens the cache has, here and on the device.
    len: usize,
    position: Buffer<u32>,
    /// What one pass chooses, and the next one takes.
    token: Buffer<u32>,
    logits: Buffer<f32>,
    stream: Stream,
}

impl Gpt2 {
    /// Compiles the kernels for these weights, or finds them in the cache. `stream` is from
    /// [`Device::new_stream`](gpu_core::Device::new_stream), since it will be captured.
    pub fn new(weights: Weights, stream: &Stream) -> Result<Self> {
        let (config, device) = (weights.config(), stream.device());
        let capacity = config.cache_len(config.positions);
        Ok(Self {
            decode: None,
            kernels: Kernels::load(&config, &device)?,
            blas: Blas::new(stream)?,
            config,
            weights,
            cache: GrowableBuffer::with_capacity_in(capacity, default_pool(&device)?, stream)?,
            len: 0,
            position: Buffer::zeroed(1, stream)?,
            token: Buffer::zeroed(1, stream)?,
            logits: Buffer::zeroed(config.vocabulary, stream)?,
            stream: stream.clone(),
        })
    }

    /// Starts a new sequence with the whole prompt in one pass, and gives the token after it.
    pub fn start(&mut self, prompt: &[u32]) -> anyhow::Result<u32> {
        self.config.check_prompt(prompt, 1)?;
        self.len = 0;
        self.position.fill(0, &self.stream)?;
        self.make_room(prompt.len())?;
        self.forward(self.embed(&to_device(prompt, &self.stream)?)?)?;
        self.len = prompt.len();
        Ok(self.token.to_host(&self.stream)?[0])
    }

    /// Gives the next token, by one launch of a graph. The first call captures that.
    pub fn step(&mut self) -> anyhow::Result<u32> {
        ensure!(self.len > 0, "no prompt has been given");
        ensure!(self.len < self.config.positions, "all {} positions are in use", self.len);
        self.make_room(self.len + 1)?;
        let stream = self.stream.clone();
        let decode = match self.decode.take() {
            Some(decode) => decode,
            // One token's temporaries are too small to be worth reusing through a `GraphMemory`.
            None => stream.capture(|| self.forward(self.embed(&self.token)?))?.0,
        };
        self.decode.insert(decode).launch(&stream)?;
        self.len += 1;
        Ok(self.token.to_host(&stream)?[0])
    }

    /// The logits from which the last token was chosen.
    pub fn logits(&self) -> Result<Vec<f32>> {
        self.logits.to_host(&self.stream)
    }

    /// A step's graph and the address of its token, for the benchmark's raw driver calls.
    pub fn raw_step(&self) -> Option<(&Graph, DevicePtr)> {
        self.decode.as_ref().map(|graph| (graph, self.token.ptr()))
    }

    fn make_room(&mut self, tokens: usize) -> Result<()> {
        let len = self.config.cache_len(tokens);
        if len > self.cache.len() { self.cache.resize(len, 0.0, &self.stream) } else { Ok(()) }
    }

    /// A row for each token. They are in the vocabulary, and have positions left.
    fn embed(&self, tokens: &Buffer<u32>) -> Result<Buffer<f32>> {
        let mut x = UninitBuffer::new(tokens.len() * self.config.width, &self.stream)?;
        let tables = (&self.weights["wte.weight"], &self.weights["wpe.weight"]);
        let grid = Grid::new(tokens.len() as u32, THREADS);
        // SAFETY: both tables have those rows, and the kernel writes all of `x`.
        unsafe {
            let arguments = (&mut x, tokens, &self.position, tables);
            self.kernels.embed.launch(&self.stream, grid, arguments)?;
            Ok(x.assume_init())
        }
    }

    fn normalize(&self, x: Slice<'_, f32>, name: &str) -> Result<Buffer<f32>> {
        let mut out = UninitBuffer::new(x.len(), &self.stream)?;
        let [weight, bias] = ["weight", "bias"].map(|it| &self.weights[&format!("{name}.{it}")]);
        let grid = Grid::new((x.len() / self.config.width) as u32, THREADS);
        // SAFETY: there is a block for each row, and the kernel writes all of `out`.
        unsafe {
            let arguments = (&mut out, &x, weight, bias);
            self.kernels.layer_norm.launch(&self.stream, grid, arguments)?;
            Ok(out.assume_init())
        }
    }

    /// Takes embedded rows through the layers, adds them to the cache, and chooses the next token.
    /// The cache has room for the rows.
    fn forward(&mut self, mut x: Buffer<f32>) -> Result<()> {
        let Config { layers, heads, width, .. } = self.config;
        let Kernels { remember, attend, gelu, add, choose, .. } = &self.kernels;
        let (stream, rows) = (&self.stream, (x.len() / width) as u32);
        let (by_row, by_head) =
            (Grid::new(rows, THREADS), Grid::new((rows, heads as u32), THREADS));

        for layer in 0..layers {
            let weight = |name| &self.weights[&format!("h.{layer}.{name}.weight")];
            let bias = |name| &self.weights[&format!("h.{layer}.{name}.bias")];
            // SAFETY: the weights have the shapes that the kernels were compiled for, each buffer
            // has `rows` rows, and `attend` writes all of `mixed`. `blas` outlives the graph.
            unsafe {
                let normal = self.normalize(x.as_slice(), &format!("h.{layer}.ln_1"))?;
                let qkv = self.blas.multiply(&normal, weight("attn.c_attn"), false)?;
                let inputs = (&qkv, bias("attn.c_attn"), &self.position, layer);
                remember.launch(stream, by_row, (&mut self.cache, inputs))?;
                let mut mixed = UninitBuffer::new(x.len(), stream)?;
                attend.launch(stream, by_head, (&mut mixed, &self.cache, inputs))?;
                let update =
                    self.blas.multiply(&mixed.assume_init(), weight("attn.c_proj"), false)?;
                add.launch(stream, by_row, (&mut x, &update, bias("attn.c_proj")))?;

                let normal = self.normalize(x.as_slice(), &format!("h.{layer}.ln_2"))?;
                let mut hidden = self.blas.multiply(&normal, weight("mlp.c_fc"), false)?;
                gelu.launch(stream, by_row, (&mut hidden, bias("mlp.c_fc")))?;
                let update = self.blas.multiply(&hidden, weight("mlp.c_proj"), false)?;
                add.launch(stream, by_row, (&mut x, &update, bias("mlp.c_proj")))?;
            }
        }

        let last = self.normalize(x.slice(x.len() - width..)?, "ln_f")?;
        // SAFETY: there is a logit for each token of the vocabulary. `blas` outlives the graph.
        unsafe {
            let logits = self.blas.multiply(&last, &self.weights["wte.weight"], true)?;
            let arguments = (&mut self.token, &mut self.position, &logits, rows);
            choose.launch(stream, Grid::new(1, THREADS), arguments)?;
            self.logits.copy_from(&logits, stream)
        }
    }
}
