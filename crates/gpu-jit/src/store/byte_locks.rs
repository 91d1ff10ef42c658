//! Locks on a file's bytes that belong to its open file description.
//!
//! They exclude other descriptions in this process too, last until this one is closed, and conflict
//! with other processes' POSIX locks.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    Free = libc::F_UNLCK as isize,
    Shared = libc::F_RDLCK as isize,
    Exclusive = libc::F_WRLCK as isize,
}

/// A start and a length. A length of 0 runs to the end of all possible bytes.
pub(super) type Bytes = (i64, i64);

/// Takes or releases a lock without waiting, and returns whether that succeeded.
pub(super) fn try_set(file: &File, hold: Hold, bytes: Bytes) -> io::Result<bool> {
    match control(file, libc::F_OFD_SETLK, hold, bytes) {
        Err(it) if matches!(it.raw_os_error(), Some(libc::EAGAIN | libc::EACCES | libc::EINTR)) => {
            Ok(false)
        }
        result => result.map(|_| true),
    }
}

/// The lock that another file description has on these bytes.
pub(super) fn held(file: &File, bytes: Bytes) -> io::Result<Hold> {
    Ok(match control(file, libc::F_OFD_GETLK, Hold::Exclusive, bytes)? {
        libc::F_UNLCK => Hold::Free,
        libc::F_RDLCK => Hold::Shared,
        _ => Hold::Exclusive,
    })
}

fn control(file: &File, command: libc::c_int, hold: Hold, bytes: Bytes) -> io::Result<libc::c_int> {
    let mut range = libc::flock {
        l_type: hold as _,
        l_whence: libc::SEEK_SET as _,
        l_start: bytes.0,
        l_len: bytes.1,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both commands take a pointer to a `flock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) } {
        0 => Ok(range.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
