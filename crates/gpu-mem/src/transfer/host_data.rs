//! The host's containers that can be uploaded.

use gpu_core::{DeviceCopy, Result};
use ndarray::{ArrayBase, ArrayRef, ArrayView, Data, Dimension, Ix1};

use crate::{Buffer, DeviceArray, PinnedBuffer};

/// Elements on the host: a slice, an array, a `Vec`, a [`PinnedBuffer`], or an ndarray array or
/// view of any layout.
pub trait HostData: sealed::Sealed {
    /// The type of one element.
    type Element: DeviceCopy;

    /// What [`to_device`](crate::to_device) makes of it, with elements `T`: a [`DeviceArray`] from
    /// an ndarray array, and a [`Buffer`] from the others.
    type OnDevice<T: DeviceCopy>;

    #[doc(hidden)]
    type Dim: Dimension;

    #[doc(hidden)]
    fn host_view(&self) -> ArrayView<'_, Self::Element, Self::Dim>;

    #[doc(hidden)]
    fn with_shape<T: DeviceCopy>(&self, buffer: Buffer<T>) -> Result<Self::OnDevice<T>>;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! lists {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<E: DeviceCopy, $($generics)*> sealed::Sealed for $type {}

        impl<E: DeviceCopy, $($generics)*> HostData for $type {
            type Element = E;
            type OnDevice<T: DeviceCopy> = Buffer<T>;
            type Dim = Ix1;

            fn host_view(&self) -> ArrayView<'_, E, Ix1> {
                ArrayView::from(&self[..])
            }

            fn with_shape<T: DeviceCopy>(&self, buffer: Buffer<T>) -> Result<Buffer<T>> {
                Ok(buffer)
            }
        }
    )*};
}

lists!([] [E], [] &[E], [const N: usize] [E; N], [] Vec<E>, [] Box<[E]>, [] PinnedBuffer<E>);

macro_rules! arrays {
    ($([$($generics:tt)*] $type:ty),*) => {$(
        impl<E: DeviceCopy, D: Dimension, $($generics)*> sealed::Sealed for $type {}

        impl<E: DeviceCopy, D: Dimension, $($generics)*> HostData for $type {
            type Element = E;
            type OnDevice<T: DeviceCopy> = DeviceArray<T, D>;
            type Dim = D;

            fn host_view(&self) -> ArrayView<'_, E, D> {
                self.view()
            }

            fn with_shape<T: DeviceCopy>(&self, buffer: Buffer<T>) -> Result<DeviceArray<T, D>> {
                DeviceArray::from_buffer(buffer, self.raw_dim())
            }
        }
    )*};
}

arrays!([S: Data<Elem = E>] ArrayBase<S, D, E>, [] ArrayRef<E, D>);
