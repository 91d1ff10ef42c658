//! Copying host bytes that the processor will not read again soon.

use super::memmove::copy_shared;

pub(super) const LINE: usize = 64;

/// Copies past the cache where the processor can. That saves reading the target first, and
/// saves the bus from fetching it out of a core's cache.
///
/// # Safety
/// As for [`copy_shared`], and the ranges are apart.
pub(super) unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    let head = to.align_offset(LINE).min(len);
    let tail = head + (len - head) / LINE * LINE;
    // SAFETY: the three parts tile both ranges, and the middle one is whole aligned lines.
    unsafe {
        copy_shared(to, from, head);
        copy_lines(to.add(head), from.add(head), tail - head);
        copy_shared(to.add(tail), from.add(tail), len - tail);
    }
}

/// # Safety
/// As for `copy`; `to` and `len` are multiples of `LINE`.
#[cfg(target_arch = "x86_64")]
unsafe fn copy_lines(to: *mut u8, from: *const u8, len: usize) {
    /// The processor's own prefetching stops at the end of each page.
    const AHEAD: usize = 2048;
    if len == 0 {
        return;
    }
    // SAFETY: both ranges are mapped. Every x86-64 has SSE2, a prefetch cannot fault, and the fence
    // orders the stores before we return. Unlike intrinsics, assembly may race with a writer.
    unsafe {
        std::arch::asm!(
            "2:",
            "prefetcht0 [{from} + {ahead}]",
            "movdqu {a}, [{from}]",
            "movdqu {b}, [{from} + 16]",
            "movdqu {c}, [{from} + 32]",
            "movdqu {d}, [{from} + 48]",
            "movntdq [{to}], {a}",
            "movntdq [{to} + 16], {b}",
            "movntdq [{to} + 32], {c}",
            "movntdq [{to} + 48], {d}",
            "add {from}, {line}",
            "add {to}, {line}",
            "sub {len}, {line}",
            "jnz 2b",
            "sfence",
            to = inout(reg) to => _,
            from = inout(reg) from => _,
            len = inout(reg) len => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            ahead = const AHEAD,
            line = const LINE,
            options(nostack),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
use copy_shared as copy_lines;

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_copies_only_its_range() {
        let source: Vec<u8> = (1..=255).collect();
        for (offset, len) in (0..64).flat_map(|offset| (0..=200).map(move |len| (offset, len))) {
            let (mut target, mut expected) = ([0; 300], [0; 300]);
            expected[offset..][..len].copy_from_slice(&source[3..][..len]);
            // SAFETY: both have that many bytes.
            unsafe { super::copy(target[offset..].as_mut_ptr(), source[3..].as_ptr(), len) };
            assert_eq!(target, expected, "{len} bytes to offset {offset}");
        }
    }
}
