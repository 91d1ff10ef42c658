//! The connection to the server, on a thread of its own, so that no wait outlasts its deadline:
//! a socket's timeouts bound neither a name lookup nor an answer that trickles in.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use gpu_core::internal::support::lock;
use gpu_core::{Error, ErrorKind, Result, fail};
use redis::{
    Client, Connection, ConnectionAddr, FromRedisValue, IntoConnectionInfo, Pipeline, RedisError,
    Value,
};

struct Call {
    commands: Pipeline,
    timeout: Duration,
    reply: mpsc::Sender<Result<Value>>,
}

pub(super) struct Transport {
    client: Client,
    /// Its host and port, and nothing secret.
    pub address: String,
    calls: Mutex<Option<mpsc::Sender<Call>>>,
}

impl Transport {
    /// It connects on first use.
    pub fn new(url: &str) -> Result<Self> {
        // The parser's own message could quote the password.
        let Ok(client) = url.trim().into_connection_info().and_then(Client::open) else {
            fail!(
                InvalidInput,
                "the remote's URL is not like redis://[user:password@]host[:port][/db] or rediss://…; percent-encode the password"
            );
        };
        let address = client.get_connection_info().addr();
        if matches!(address, ConnectionAddr::TcpTls { .. }) {
            // With no default, rustls panics in a program that links two providers. It is an
            // error only if the program has chosen one, and then that one is used.
            #[allow(
                deprecated,
                reason = "the other provider needs more than a C compiler to build"
            )]
            let _ = rustls::crypto::ring::default_provider().install_default();
        }
        // A password with a bare `/`, `?` or `#` in it is taken for part of the address.
        let is_misread = url.rsplit_once('@').is_some_and(|(start, _)| {
            start.split_once("://").is_some_and(|it| it.1.contains(['/', '?', '#']))
        });
        if is_misread && !matches!(address, ConnectionAddr::Unix(_)) {
            fail!(
                InvalidInput,
                "the remote's URL has a `/`, `?` or `#` in its password; percent-encode it"
            );
        }
        Ok(Self { address: address.to_string(), client, calls: Mutex::default() })
    }

    /// The answers to `commands`. Kinds: `Disconnected` if the server cannot be reached in time,
    /// `InvalidData` if a value is not what it should be, and `PermissionDenied` if it refuses.
    pub fn call<T: FromRedisValue>(&self, commands: &Pipeline, timeout: Duration) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        let sender = {
            let mut calls = lock(&self.calls);
            let sender = calls.take().map_or_else(|| self.spawn(), Ok)?;
            calls.insert(sender).clone()
        };
        let _ = sender.send(Call { commands: commands.clone(), timeout, reply });
        match answer.recv_timeout(timeout) {
            Ok(value) => T::from_redis_value(value?)
                .map_err(|_| Error::new(ErrorKind::InvalidData, "a value has the wrong type")),
            Err(_) => {
                // That thread may be stuck. It ends when it finds its queue closed.
                *lock(&self.calls) = None;
                fail!(Disconnected, "it did not answer in time");
            }
        }
    }

    fn spawn(&self) -> Result<mpsc::Sender<Call>> {
        let ((sender, calls), client) = (mpsc::channel::<Call>(), self.client.clone());
        std::thread::Builder::new().name("gpu-jit-remote".into()).spawn(move || {
            let mut connection = None;
            for call in calls {
                // A server closes idle connections, so a used one gets a second try.
                let may_retry = connection.is_some();
                let answer = match ask(&client, &mut connection, &call) {
                    Err(error) if may_retry && error.is_connection_dropped() => {
                        ask(&client, &mut connection, &call)
                    }
                    answer => answer,
                };
                if call.reply.send(answer.map_err(|it| without_secrets(&it))).is_err() {
                    break;
                }
            }
        })?;
        Ok(sender)
    }
}

fn ask(client: &Client, kept: &mut Option<Connection>, call: &Call) -> redis::RedisResult<Value> {
    let timeout = call.timeout.max(Duration::from_millis(1));
    let mut connection =
        kept.take().map_or_else(|| client.get_connection_with_timeout(timeout), Ok)?;
    connection.set_read_timeout(Some(timeout))?;
    connection.set_write_timeout(Some(timeout))?;
    let answer = call.commands.query(&mut connection)?;
    *kept = Some(connection);
    Ok(answer)
}

/// A server's messages can quote the command, which may be `AUTH`, so only their codes are kept.
fn without_secrets(error: &RedisError) -> Error {
    let refusals = error.clone().into_server_errors();
    let code = refusals.as_ref().and_then(|all| Some(all.first()?.1.code())).or(error.code());
    match code.filter(|code| code.len() < 16 && code.bytes().all(|it| it.is_ascii_uppercase())) {
        Some("WRONGTYPE") => Error::new(ErrorKind::InvalidData, "a value has the wrong type"),
        Some("OOM") => Error::new(ErrorKind::PermissionDenied, "it is full"),
        Some(code) => Error::new(ErrorKind::PermissionDenied, format!("it refused with {code}")),
        None if error.is_timeout() => {
            Error::new(ErrorKind::Disconnected, "it did not answer in time")
        }
        None if error.is_io_error() => Error::new(ErrorKind::Disconnected, error.to_string()),
        None => Error::new(ErrorKind::Disconnected, error.category()),
    }
}
