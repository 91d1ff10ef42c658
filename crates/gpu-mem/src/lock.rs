//! The lock of the hot paths.

use std::time::Duration;

use spin::mutex::SpinMutex;
pub(crate) use spin::mutex::SpinMutexGuard as Guard;

/// A thread that holds the lock and is running releases it well within this many spins.
const SPINS: usize = 200;
const NAP: Duration = Duration::from_micros(20);

/// A spin lock for short sections that make no driver call.
///
/// Locking and unlocking cost one atomic operation, whereas a mutex pays a second to wake its
/// waiters. So waiters here wake by themselves. They must sleep and not just yield: a real-time
/// thread never yields to an ordinary holder on its core.
#[derive(Default)]
pub(crate) struct ShortLock<T>(SpinMutex<T>);

impl<T> ShortLock<T> {
    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> Guard<'_, T> {
        loop {
            for _ in 0..SPINS {
                if !self.0.is_locked()
                    && let Some(guard) = self.0.try_lock()
                {
                    return guard;
                }
                std::hint::spin_loop();
            }
            std::thread::sleep(NAP);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_waiter_sleeps() {
        let (lock, (sender, receiver)) = (ShortLock::<u32>::default(), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            let held = lock.lock();
            scope.spawn(|| {
                sender.send(rustix::thread::gettid().as_raw_nonzero()).unwrap();
                *lock.lock() += 1;
            });
            // A thread that spins or yields is always shown as running.
            let path = format!("/proc/self/task/{}/status", receiver.recv().unwrap());
            let is_asleep = || std::fs::read_to_string(&path).unwrap().contains("(sleeping)");
            let (start, mut naps) = (Instant::now(), 0);
            while naps < 20 && start.elapsed() < Duration::from_secs(60) {
                naps += usize::from(is_asleep());
            }
            drop(held);
            assert_eq!(naps, 20);
        });
        assert_eq!(*lock.lock(), 1);
    }
}
