//! The command line.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, Parser};
use gpt2::{Gpt2, Weights};
use gpu_core::{Device, Stream};

/// Run GPT-2 on token ids
#[derive(Parser)]
enum Command {
    /// Load a Hugging Face folder, and continue a prompt
    Run {
        folder: PathBuf,
        #[command(flatten)]
        request: Request,
    },
    /// Load a folder for other processes, and offer it under a name until interrupted
    Publish { folder: PathBuf, name: String },
    /// Continue a prompt with the weights that are published under a name
    Attach {
        name: String,
        #[command(flatten)]
        request: Request,
    },
}

#[derive(Args)]
struct Request {
    /// The ids of the prompt's tokens
    prompt: Vec<u32>,
    /// How many tokens to add
    #[arg(long, default_value_t = 32)]
    count: usize,
}

fn main() -> Result<()> {
    let command = Command::parse();
    let stream = Device::new(0)?.new_stream()?;
    match command {
        Command::Run { folder, request } => {
            generate(Weights::load(&folder, &stream)?, request, &stream)
        }
        Command::Attach { name, request } => generate(Weights::attach(&name)?, request, &stream),
        Command::Publish { folder, name } => {
            let _publisher = Weights::publish(&folder, &name, &stream)?;
            println!("published as {name}");
            loop {
                std::thread::park();
            }
        }
    }
}

fn generate(weights: Weights, Request { prompt, count }: Request, stream: &Stream) -> Result<()> {
    weights.config().check_prompt(&prompt, count)?;
    let (mut model, mut out) = (Gpt2::new(weights, stream)?, std::io::stdout());
    for index in 0..count {
        write!(out, "{} ", if index == 0 { model.start(&prompt)? } else { model.step()? })?;
        out.flush()?;
    }
    Ok(writeln!(out)?)
}
