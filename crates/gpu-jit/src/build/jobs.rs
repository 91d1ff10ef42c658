//! Running jobs side by side, within those that cargo allows all its processes together.

use std::sync::{LazyLock, mpsc};

use gpu_core::{Error, Result};
use jobserver::{Acquired, Client};

use crate::parallel::{cores, join};

static CARGOS: LazyLock<Option<Client>> = LazyLock::new(|| {
    // The client would also take make's variables, which can outlive their descriptors.
    std::env::var_os("CARGO_MAKEFLAGS")?;
    // SAFETY: cargo sets that variable only along with open descriptors, and this takes them once,
    // if they are still pipes.
    unsafe { Client::from_env_ext(true) }.client.ok()
});

/// The results in the order of `jobs`.
pub(super) fn run<J: Sync, R: Send>(jobs: &[J], work: impl Fn(&J) -> R + Sync) -> Result<Vec<R>> {
    let client = CARGOS.clone().map_or_else(|| Client::new(cores() - 1), Ok)?;
    // `None` is the token that the script itself runs on. It is passed between our jobs, and is
    // never returned to cargo.
    let (give, tokens) = mpsc::channel::<Option<Acquired>>();
    let _ = give.send(None);
    let from_cargo = give.clone();
    let helper = client.into_helper_thread(move |token| {
        token.into_iter().for_each(|token| drop(from_cargo.send(Some(token))));
    })?;
    std::thread::scope(|scope| {
        let (mut threads, mut is_asking) = (Vec::new(), false);
        for job in jobs {
            if !std::mem::replace(&mut is_asking, true) {
                helper.request_token();
            }
            let token = Token(tokens.recv().map_err(Error::other)?, give.clone());
            is_asking &= token.0.is_none();
            let work = &work;
            threads.push(std::thread::Builder::new().spawn_scoped(scope, move || {
                let _token = token;
                work(job)
            })?);
        }
        drop((helper, tokens));
        Ok(threads.into_iter().map(join).collect())
    })
}

/// The right to run one job, which goes back also if the job panics.
struct Token(Option<Acquired>, mpsc::Sender<Option<Acquired>>);

impl Drop for Token {
    fn drop(&mut self) {
        if self.0.is_none() {
            let _ = self.1.send(None);
        }
    }
}
