//! Killing publishers and readers at random moments, while versions change.
//!
//! Every word of a version is its number.

use std::os::unix::process::ExitStatusExt;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use gpu_core::{Device, ErrorKind, Result};
use gpu_shm::published::{Publisher, Reader, TensorSet};
use test_kit::peer::{Peer, role, unique};
use test_kit::support::MIB;
use test_kit::{TestResult, sim, tests};

use crate::published::{draft_of, next, value_of};

tests! {
    [] => [on_the_host],
    [Driver, WholeGpu, NoSanitizer] => [on_a_device],
}

/// How long the driver may take to free a dead process's memory.
const CLEAN_UP: Duration = Duration::from_secs(5);

/// A process's reader, and the version that it holds.
struct Holder {
    name: String,
    reader: Reader,
    set: TensorSet,
}

impl Holder {
    fn attach(name: &str) -> Result<Self> {
        let mut reader = Reader::connect(name)?;
        Ok(Self { name: name.into(), set: next(&mut reader)?, reader })
    }

    /// Moves to a newer version, or says that there is no publisher.
    fn advance(&mut self) -> bool {
        let newer = next(&mut self.reader);
        assert_eq!(value_of(&self.set), self.set.version());
        match newer {
            Ok(set) => {
                assert!(set.version() > self.set.version() && value_of(&set) == set.version());
                self.set = set;
                true
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
                false
            }
        }
    }

    fn take_over(&self) -> Result<Publisher> {
        loop {
            match Publisher::bind(&self.name) {
                // The last publisher's readers hear of its end just before the name is free.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => std::thread::yield_now(),
                bound => return bound.and_then(|mut it| it.republish(&self.set).map(|()| it)),
            }
        }
    }

    fn publish_next(&mut self, publisher: &mut Publisher) -> Result<()> {
        publisher.publish(draft_of(self.set.device(), self.set.version() + 1)?)?;
        assert!(self.advance());
        Ok(())
    }
}

/// It reads until the publisher is gone, and then publishes until it is killed.
fn run_victim(name: &str) -> TestResult {
    let mut holder = Holder::attach(name)?;
    println!("attached");
    while holder.advance() {}
    let mut publisher = holder.take_over()?;
    loop {
        holder.publish_next(&mut publisher)?;
    }
}

/// Kills `peer` up to 5 ms after the sender is used or dropped.
fn kill_later(mut peer: Peer, seed: u64, first: fn(&mut Peer)) -> (Sender<()>, JoinHandle<()>) {
    let (start, started) = channel();
    let killer = std::thread::spawn(move || {
        first(&mut peer);
        let _ = started.recv();
        std::thread::sleep(Duration::from_micros(fastrand::Rng::with_seed(seed).u64(..5000)));
        peer.0.kill().unwrap();
        assert_eq!(peer.0.wait().unwrap().signal(), Some(libc::SIGKILL), "it failed by itself");
    });
    (start, killer)
}

fn await_attached(peer: &mut Peer) {
    assert_eq!(peer.line().unwrap(), "attached\n");
}

fn kill_repeatedly(device: Option<Device>, kills: u64) -> TestResult {
    let name = unique(kills);
    let mut publisher = Publisher::bind(&name)?;
    publisher.publish(draft_of(device, 1)?)?;
    let mut holder = Holder::attach(&name)?;
    for round in 0..kills {
        // Some die while they attach, or take over.
        let (mut peer, is_early) = (Peer::again(&name)?, round % 10 >= 8);
        if round.is_multiple_of(2) {
            let (_, killer) =
                kill_later(peer, round, if is_early { |_| () } else { await_attached });
            while !killer.is_finished() {
                holder.publish_next(&mut publisher)?;
            }
            killer.join().unwrap();
            continue;
        }
        await_attached(&mut peer);
        drop(publisher);
        let (start, killer) = kill_later(peer, round, |_| ());
        for _ in 0..10_000_000 {
            if holder.advance() || is_early {
                let _ = start.send(());
            }
            if killer.is_finished() {
                break;
            }
            std::thread::yield_now();
        }
        assert!(killer.is_finished(), "the victim never took over");
        killer.join().unwrap();
        assert!(!holder.advance());
        publisher = holder.take_over()?;
        assert_eq!(value_of(&next(&mut Reader::connect(&name)?)?), holder.set.version());
    }
    Ok(())
}

/// The descriptors and the shared mappings of this process.
fn held() -> (usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    (std::fs::read_dir("/proc/self/fd").unwrap().count(), maps.matches("memfd:").count())
}

fn leaves_nothing(device: Option<Device>, kills: u64) -> TestResult {
    if let Some(name) = role() {
        return run_victim(&name);
    }
    // The driver keeps some things from their first use on.
    kill_repeatedly(device, 2)?;
    let free = || device.map_or(0, |it| it.memory_info().unwrap().free);
    let (held_before, free_before) = (held(), free());
    kill_repeatedly(device, kills)?;
    assert_eq!(held(), held_before, "descriptors and mappings, after and before");
    // The driver may still be cleaning up after the last victim.
    let (noise, start) = (if sim::is_loaded() { 0 } else { 16 * MIB }, Instant::now());
    while free() + noise < free_before {
        assert!(start.elapsed() < CLEAN_UP, "{} bytes are free, and {free_before} were", free());
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(Publisher::bind(&unique(kills)).map(drop)?)
}

fn on_the_host() -> TestResult {
    leaves_nothing(None, 200)
}

fn on_a_device() -> TestResult {
    // On a GPU each victim has to make a context first.
    leaves_nothing(Some(Device::new(0)?), if sim::is_loaded() { 200 } else { 20 })
}
