//! One machine compiles a key while the others wait.
//!
//! The holder keeps renewing its lease, so the lease expires soon after the holder dies. When it
//! finishes it sets a `done` key, which tells the waiters not to take the lease in turn.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::{Access, Server, Visit, name};
use crate::digest::Digest;
use crate::store::locks::LONGEST_WAIT;

const POLL: Duration = Duration::from_millis(50);
const DONE_MILLISECONDS: u64 = 60_000;

const RENEW: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end";
const RELEASE: &str =
    "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

/// The right to compile, until it is dropped.
pub(crate) struct Lease {
    server: Arc<Server>,
    name: String,
    token: String,
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

fn done_key(token: &str) -> String {
    name("done", token)
}

impl Server {
    /// Blocks until it is this machine's turn to compile `keys`, or another has finished with
    /// them. Either way the caller looks again, and then compiles what is still missing.
    pub(crate) fn take_turn(self: &Arc<Self>, keys: &[Digest]) -> Option<Lease> {
        let sorted = BTreeSet::from_iter(keys.iter().map(|key| key.0));
        let (lease, start) = (name("lease", Digest::of_parts(sorted)), Instant::now());
        let (token, mut holder) = (new_token(), String::new());
        while start.elapsed() < LONGEST_WAIT {
            let mut visit = Visit::new(self);
            let mut look = redis::pipe();
            look.cmd("GETRANGE")
                .arg(&lease)
                .arg(0)
                .arg(63)
                .cmd("PTTL")
                .arg(&lease)
                .exists(done_key(&holder));
            let (now, milliseconds_left, has_finished): (Vec<u8>, i64, bool) =
                visit.call(Access::Read, &look)?;
            if has_finished {
                return None;
            }
            if milliseconds_left == -1 || milliseconds_left > LONGEST_WAIT.as_millis() as i64 {
                self.complain("it holds a lease that would never expire");
                return visit.call::<()>(Access::Write, redis::pipe().del(&lease)).and(None);
            }
            if !now.is_empty() {
                holder = String::from_utf8_lossy(&now).into_owned();
                std::thread::sleep(POLL.max(start.elapsed() / 100));
                continue;
            }
            let mut take = redis::pipe();
            take.cmd("SET")
                .arg(&lease)
                .arg(&token)
                .arg("NX")
                .arg("PX")
                .arg(self.lease_milliseconds());
            if let (Some::<String>(_),) = visit.call(Access::Write, &take)? {
                return Some(Lease::renewed(self.clone(), lease, token));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.complain("another machine has held a lease for too long");
        None
    }

    fn lease_milliseconds(&self) -> u64 {
        self.settings.lease_time().min(LONGEST_WAIT).as_millis().max(1) as u64
    }
}

/// A random token that no other process on any machine has.
fn new_token() -> String {
    use std::hash::BuildHasher;
    let random = || std::hash::RandomState::new().hash_one(std::time::SystemTime::now());
    format!("{:016x}{:016x}", random(), random())
}

impl Lease {
    fn renewed(server: Arc<Server>, name: String, token: String) -> Self {
        let (mut renew, milliseconds) = (redis::pipe(), server.lease_milliseconds());
        renew.cmd("EVAL").arg(RENEW).arg(1).arg(&name).arg(&token).arg(milliseconds);
        let ((stop, stopped), renewing) = (mpsc::channel(), server.clone());
        let thread = std::thread::Builder::new().name("gpu-jit-lease".into()).spawn(move || {
            let period = Duration::from_millis(milliseconds.div_ceil(5));
            while stopped.recv_timeout(period) == Err(mpsc::RecvTimeoutError::Timeout) {
                Visit::new(&renewing).call::<()>(Access::Lease, &renew);
            }
        });
        Self { server, name, token, renewer: thread.ok().map(|thread| (stop, thread)) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            let _ = thread.join();
        }
        let mut release = redis::pipe();
        release.cmd("SET").arg(done_key(&self.token)).arg("").arg("PX").arg(DONE_MILLISECONDS);
        release.cmd("EVAL").arg(RELEASE).arg(1).arg(&self.name).arg(&self.token);
        Visit::new(&self.server).call::<()>(Access::Lease, &release);
    }
}
