//! The memory tier.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use gpu_core::internal::support::lock;
use gpu_core::{Device, Module, Result};

use super::{Code, Entry, MAX_VARIANTS};
use crate::digest::Digest;
use crate::fork::{Inherit, Section};
use crate::headers::Stamps;

/// What an entry takes besides its code, and what each of its headers adds, roughly.
const ENTRY_BYTES: u64 = 2048;
const HEADER_BYTES: u64 = 160;

/// Code, and the modules that it has been loaded as.
pub(crate) struct Resident {
    pub code: Code,
    modules: Mutex<Vec<Module>>,
}

impl Resident {
    /// Its module on `device`, which is loaded once.
    pub fn load(&self, device: &Device) -> Result<Module> {
        static LOADER: Section = Section::new("the loading of a module");
        let _inside = LOADER.enter()?;
        let mut modules = lock(&self.modules);
        if let Some(module) = modules.iter().find(|module| module.device() == *device) {
            return Ok(module.clone());
        }
        Module::load(device, &self.code.image).inspect(|module| modules.push(module.clone()))
    }
}

pub(crate) struct Held {
    pub entry: Arc<Entry>,
    pub resident: Arc<Resident>,
    /// Its id, if it is on disk too.
    pub on_disk: Option<Digest>,
    pub stamps: Mutex<Stamps>,
    used: AtomicU64,
}

pub(crate) struct Memory {
    max_size: u64,
    clock: AtomicU64,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    by_key: HashMap<Digest, Vec<Arc<Held>>>,
    /// So that the entries of a batch share their code, and load it once.
    code: HashMap<Digest, Weak<Resident>>,
    /// How many entries share each piece of code, which counts once in `bytes`.
    sharers: HashMap<Digest, usize>,
    bytes: u64,
}

impl Held {
    /// Roughly how much memory the entry takes, without its code.
    fn bytes(&self) -> u64 {
        let headers = self.entry.manifest.as_ref().map_or(0, |it| it.header_count() as u64);
        ENTRY_BYTES + headers * HEADER_BYTES
    }

    fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }
}

impl Memory {
    pub fn new(max_size: u64) -> Self {
        Self { max_size, clock: AtomicU64::new(0), tables: Mutex::default() }
    }

    /// The entries for a key, the most recently used first.
    pub fn variants(&self, key: Digest) -> Vec<Arc<Held>> {
        let mut variants = lock(&self.tables).by_key.get(&key).cloned().unwrap_or_default();
        variants.sort_by_cached_key(|held| std::cmp::Reverse(held.used()));
        variants
    }

    pub fn touch(&self, held: &Held) {
        held.used.store(self.clock.fetch_add(1, Ordering::Relaxed), Ordering::Relaxed);
    }

    /// The code `id` if it is in memory, else what `fetch` gives.
    pub fn share(&self, id: Digest, fetch: impl FnOnce() -> Result<Code>) -> Result<Arc<Resident>> {
        let known = |tables: &Tables| tables.code.get(&id).and_then(Weak::upgrade);
        if let Some(resident) = known(&lock(&self.tables)) {
            return Ok(resident);
        }
        let fetched = Arc::new(Resident { code: fetch()?, modules: Mutex::default() });
        let mut tables = lock(&self.tables);
        if tables.code.len() == tables.code.capacity() {
            tables.code.retain(|_, code| code.strong_count() > 0);
        }
        let resident = known(&tables).unwrap_or(fetched);
        tables.code.insert(id, Arc::downgrade(&resident));
        Ok(resident)
    }

    pub fn insert(
        &self,
        key: Digest,
        entry: &Arc<Entry>,
        resident: &Arc<Resident>,
        on_disk: Option<Digest>,
        stamps: Stamps,
    ) {
        let held = Held {
            entry: entry.clone(),
            resident: resident.clone(),
            on_disk,
            stamps: Mutex::new(stamps),
            used: AtomicU64::new(0),
        };
        if held.bytes() + entry.code_size > self.max_size {
            return;
        }
        self.touch(&held);
        // Dropped after the lock is released, since unloading a module blocks.
        let mut evicted = Vec::new();
        let mut tables = lock(&self.tables);
        tables.add_size(&held);
        let variants = tables.by_key.entry(key).or_default();
        variants.push(Arc::new(held));
        if variants.len() > MAX_VARIANTS {
            evicted.push(variants.remove(0));
            tables.subtract_size(&evicted[0]);
        }
        if tables.bytes > self.max_size {
            tables.shrink_to(self.max_size / 4 * 3, &mut evicted);
        }
    }
}

impl Inherit for Memory {
    fn for_child(&self) -> Self {
        let own = Self::new(self.max_size);
        if let Ok(tables) = self.tables.try_lock() {
            lock(&own.tables).code.clone_from(&tables.code);
            for (key, variants) in &tables.by_key {
                for held in variants {
                    let stamps = held.stamps.try_lock().map(|it| it.clone()).unwrap_or_default();
                    own.insert(*key, &held.entry, &held.resident, held.on_disk, stamps);
                }
            }
        }
        own
    }
}

impl Tables {
    fn add_size(&mut self, held: &Held) {
        let sharers = self.sharers.entry(held.entry.code).or_default();
        self.bytes += held.bytes() + if *sharers == 0 { held.entry.code_size } else { 0 };
        *sharers += 1;
    }

    fn subtract_size(&mut self, held: &Held) {
        self.bytes -= held.bytes();
        match self.sharers.remove(&held.entry.code) {
            Some(sharers @ 2..) => drop(self.sharers.insert(held.entry.code, sharers - 1)),
            _ => self.bytes -= held.entry.code_size,
        }
    }

    fn shrink_to(&mut self, bytes: u64, evicted: &mut Vec<Arc<Held>>) {
        let all = self
            .by_key
            .drain()
            .flat_map(|(key, variants)| variants.into_iter().map(move |it| (key, it)));
        let mut all: Vec<_> = all.collect();
        all.sort_by_cached_key(|(_, held)| held.used());
        for (key, held) in all {
            if self.bytes > bytes {
                self.subtract_size(&held);
                evicted.push(held);
            } else {
                self.by_key.entry(key).or_default().push(held);
            }
        }
    }
}
