//! Writing RMM's allocation log.

use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use gpu_core::internal::support::{lock, report};
use gpu_core::{Error, Result, Stream};

use crate::rmm_log::{Action, HEADER};
use crate::{Allocation, Resource};

/// An adaptor that logs each allocation and free in RMM's CSV format.
///
/// [`rmm_log::read`](crate::rmm_log::read) reads such a log. Times are UTC. Lines are buffered
/// until [`flush`](Self::flush), or until the adaptor and its allocations are all dropped. A write
/// error never fails an allocation: `flush` reports it.
///
/// ```
/// use gpu_mem::resource::Logging;
/// use gpu_mem::rmm_log::{self, Action};
/// use gpu_mem::{Pool, Resource};
///
/// # let Ok(device) = gpu_mem::gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("allocations.csv");
/// let logged = Logging::create(Pool::new(&device)?, &path)?;
/// drop(logged.allocate(512, &stream)?);
/// logged.flush()?;
///
/// let records = rmm_log::read(std::fs::File::open(&path)?)?;
/// let events: Vec<_> = records.iter().map(|record| (record.action, record.size)).collect();
/// assert_eq!(events, [(Action::Allocate, 512), (Action::Free, 512)]);
/// # Ok::<(), gpu_mem::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "logging_resource_adaptor")]
pub struct Logging<R> {
    upstream: R,
    sink: Arc<Mutex<Sink>>,
}

struct Sink {
    out: BufWriter<Box<dyn Write + Send>>,
    /// After the first failure nothing more is written, so that the log has no hole.
    failure: Option<io::Error>,
}

impl<R: Resource> Logging<R> {
    /// Wraps `upstream`, and logs to the file at `path`, replacing what that held.
    ///
    /// # Errors
    /// The file system's, if the file cannot be made.
    pub fn create(upstream: R, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let file = File::create(path)
            .map_err(|error| Error::from(error).context(format!("creating {}", path.display())))?;
        Ok(Self::new(upstream, file))
    }

    /// Wraps `upstream`, and logs to any writer.
    pub fn new(upstream: R, out: impl Write + Send + 'static) -> Self {
        let mut sink = Sink { out: BufWriter::new(Box::new(out)), failure: None };
        sink.attempt(|out| writeln!(out, "{HEADER}"));
        Self { upstream, sink: Arc::new(Mutex::new(sink)) }
    }

    /// Writes out the buffered lines, or reports why some could not be.
    pub fn flush(&self) -> Result<()> {
        lock(&self.sink).flush()
    }

    #[track_caller]
    fn wrap_allocate(&self, bytes: usize, stream: &Stream) -> Result<Allocation> {
        let handle = stream.as_raw() as usize;
        let allocation = self.upstream.allocate(bytes, stream).inspect_err(|_| {
            lock(&self.sink).write(Action::AllocateFailure, 0, bytes, handle);
        })?;
        let (address, sink) = (allocation.ptr().address(), self.sink.clone());
        lock(&sink).write(Action::Allocate, address, bytes, handle);
        Ok(allocation.on_free(move || lock(&sink).write(Action::Free, address, bytes, handle)))
    }
}

impl Sink {
    fn write(&mut self, action: Action, address: u64, bytes: usize, stream: usize) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let thread = rustix::thread::gettid().as_raw_nonzero();
        self.attempt(|out| {
            write!(
                out,
                "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},{},",
                action.name()
            )?;
            match address {
                0 => writeln!(out, "(nil),{bytes},{stream:#x}"),
                _ => writeln!(out, "{address:#x},{bytes},{stream:#x}"),
            }
        });
    }

    fn attempt(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) {
        if self.failure.is_none() {
            self.failure = write(&mut self.out).err();
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.attempt(|out| out.flush());
        match &self.failure {
            Some(error) => gpu_core::fail!(Io, "the allocation log is incomplete: {error}"),
            None => Ok(()),
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        report("closing an allocation log", self.flush());
    }
}

impl<R: fmt::Debug> fmt::Debug for Logging<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Logging").field("upstream", &self.upstream).finish_non_exhaustive()
    }
}

super::adaptor!(Logging);
