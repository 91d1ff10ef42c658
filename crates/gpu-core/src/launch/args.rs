//! What can be passed to a kernel.

use std::ffi::c_void;
use std::ptr::null_mut;

use bytemuck::NoUninit;
use smallvec::SmallVec;

use crate::{DeviceMemory, DeviceMemoryMut, DevicePtr, Result, Submission};

/// The arguments of [`Kernel::launch`](crate::Kernel::launch): one value from this table, or a
/// tuple of up to 16. Nest tuples to pass more.
///
/// | Argument | The kernel gets |
/// |---|---|
/// | `&memory` | A pointer that it only reads through |
/// | `&mut memory` | A pointer that it may write through |
/// | `Option` of either | That, or null |
/// | An [`Element`](crate::Element), `usize` or `isize` | The value |
/// | [`ByValue`], [`ParamBytes`] | A struct or an array, by value |
/// | [`DevicePtr`] | The address, with no ordering |
/// | `Vec` of arguments | Each in turn |
pub trait KernelArgs<'a>: sealed::Append<'a> {}

impl<'a, T: sealed::Append<'a>> KernelArgs<'a> for T {}

/// A kernel argument that passes a `#[repr(C)]` struct or an array by value.
///
/// The type must be [`bytemuck::NoUninit`], so write out any padding as fields.
///
/// ```
/// use gpu_core::{ByValue, Grid, Module};
///
/// #[derive(Clone, Copy, bytemuck::NoUninit)]
/// #[repr(C)]
/// struct Shape {
///     rows: u32,
///     columns: u32,
/// }
///
/// # let Ok(device) = gpu_core::Device::new(0) else { return Ok(()) };
/// # let stream = device.new_stream()?;
/// # let ptx = ".version 7.0\n.target sm_50\n.address_size 64\n\
/// #     .visible .entry tile(.param .align 4 .b8 shape[8]) { ret; }";
/// // extern "C" __global__ void tile(Shape shape)
/// let tile = Module::load(&device, ptx)?.kernel("tile")?;
/// assert!(tile.parameter_sizes().is_none_or(|sizes| sizes == [size_of::<Shape>()]));
/// // SAFETY: the kernel takes one `Shape`, and touches no memory.
/// unsafe { tile.launch(&stream, Grid::new(1, 32), ByValue(Shape { rows: 2, columns: 3 })) }?;
/// # Ok::<(), gpu_core::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ByValue<T>(pub T);

/// A kernel argument that passes raw bytes as one by-value parameter, such as a struct that C++
/// host code has filled in.
#[derive(Clone, Copy, Debug)]
pub struct ParamBytes<'a>(pub &'a [u8]);

pub(super) mod sealed {
    use super::*;

    pub trait Append<'a> {
        fn append(self, packed: &mut Packed, submission: &mut Submission<'a>) -> Result<()>;
    }

    /// Up to this many arguments take no heap memory.
    const INLINE: usize = 32;

    /// The arguments' bytes.
    #[derive(Debug, Default)]
    pub struct Packed {
        /// Each one's size, with its bytes if they fit a word.
        arguments: SmallVec<[(usize, u64); INLINE]>,
        /// The bytes of the longer ones, each starting at a word.
        long: SmallVec<[u64; INLINE]>,
    }

    impl Packed {
        #[inline]
        pub(super) fn push(&mut self, bytes: &[u8]) -> Result<()> {
            let word = |bytes: &[u8]| {
                let mut word = [0; 8];
                word[..bytes.len()].copy_from_slice(bytes);
                u64::from_ne_bytes(word)
            };
            if bytes.len() <= 8 {
                self.arguments.push((bytes.len(), word(bytes)));
            } else {
                self.arguments.push((bytes.len(), 0));
                self.long.extend(bytes.chunks(8).map(word));
            }
            Ok(())
        }

        pub(crate) fn sizes(&self) -> impl Iterator<Item = usize> {
            self.arguments.iter().map(|(size, _)| *size)
        }

        #[inline]
        pub(crate) fn has_sizes(&self, wanted: &[usize]) -> bool {
            let differences =
                self.sizes().zip(wanted).fold(0, |any, (size, wanted)| any | (size ^ wanted));
            self.arguments.len() == wanted.len() && differences == 0
        }

        /// Calls `launch` with the driver's `kernelParams`.
        #[inline]
        pub(crate) fn with_pointers<T>(&mut self, launch: impl FnOnce(*mut *mut c_void) -> T) -> T {
            let (mut few, mut many) = ([null_mut(); INLINE], Vec::new());
            let pointers = if self.arguments.len() <= INLINE {
                &mut few[..]
            } else {
                many.resize(self.arguments.len(), null_mut());
                &mut many[..]
            };
            let mut next_long = self.long.as_mut_ptr();
            for (pointer, (size, word)) in pointers.iter_mut().zip(self.arguments.as_mut_slice()) {
                *pointer = std::ptr::from_mut(word).cast();
                if *size > 8 {
                    *pointer = next_long.cast();
                    next_long = next_long.wrapping_add(size.div_ceil(8));
                }
            }
            launch(pointers.as_mut_ptr())
        }
    }
}

use sealed::{Append, Packed};

macro_rules! arguments {
    ($([$($generics:tt)*] $type:ty => |$this:ident, $submission:tt| $bytes:expr;)*) => {$(
        impl<'a, $($generics)*> Append<'a> for $type {
            #[inline]
            fn append(self, packed: &mut Packed, $submission: &mut Submission<'a>) -> Result<()> {
                let $this = self;
                packed.push($bytes)
            }
        }
    )*};
}

// These two are not inlined, so that there is one copy for each type of memory. With a copy for
// each argument, the code would not stay in the processor's cache from one launch to the next.
impl<'a, M: DeviceMemory + ?Sized> Append<'a> for &'a M {
    #[inline(never)]
    fn append(self, packed: &mut Packed, submission: &mut Submission<'a>) -> Result<()> {
        submission.read(self)?.append(packed, submission)
    }
}

impl<'a, M: DeviceMemoryMut + ?Sized> Append<'a> for &'a mut M {
    #[inline(never)]
    fn append(self, packed: &mut Packed, submission: &mut Submission<'a>) -> Result<()> {
        submission.write(self)?.append(packed, submission)
    }
}

#[inline]
fn address_bytes(ptr: Option<Result<DevicePtr>>) -> Result<[u8; 8]> {
    Ok(ptr.transpose()?.unwrap_or_default().address().to_ne_bytes())
}

arguments! {
    [M: DeviceMemory + ?Sized] Option<&'a M> =>
        |it, work| &address_bytes(it.map(|memory| work.read(memory)))?;
    [M: DeviceMemoryMut + ?Sized] Option<&'a mut M> =>
        |it, work| &address_bytes(it.map(|memory| work.write(memory)))?;
    [] DevicePtr => |it, _| &it.address().to_ne_bytes();
    [T: NoUninit] ByValue<T> => |it, _| bytemuck::bytes_of(&it.0);
    [] ParamBytes<'_> => |it, _| it.0;
}

macro_rules! scalars {
    ($($type:ty),*) => { arguments! { $([] $type => |it, _| bytemuck::bytes_of(&it);)* } };
}

scalars!(bool, i8, i16, i32, i64, isize, u8, u16, u32, u64, usize, f32, f64);
scalars!(half::f16, half::bf16, crate::F8E4M3FN, crate::F8E5M2);
scalars!(num_complex::Complex<f32>, num_complex::Complex<f64>);

impl<'a, A: Append<'a>> Append<'a> for Vec<A> {
    fn append(self, packed: &mut Packed, submission: &mut Submission<'a>) -> Result<()> {
        self.into_iter().try_for_each(|argument| argument.append(packed, submission))
    }
}

impl<'a> Append<'a> for () {
    fn append(self, _: &mut Packed, _: &mut Submission<'a>) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<'a, $first: Append<'a>, $($rest: Append<'a>),*> Append<'a> for ($first, $($rest),*) {
            #[inline]
            #[allow(non_snake_case)]
            fn append(self, packed: &mut Packed, submission: &mut Submission<'a>) -> Result<()> {
                let ($first, $($rest),*) = self;
                $first.append(packed, submission)?;
                ($($rest,)*).append(packed, submission)
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
