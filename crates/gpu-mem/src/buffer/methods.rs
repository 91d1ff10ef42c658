//! The methods that buffers, arrays and slices share, written once over their `as_slice`.
//!
//! They are inherent, not a trait's, so that users need no import and find them on each type's
//! page. Their examples are on the types and in the guides, since one here would be compiled for
//! each type.

/// Adds the methods that read elements, to a type whose `as_slice` lasts for `$life`.
macro_rules! readable {
    ([$($generics:tt)*] $type:ty, $life:lifetime) => {
        $crate::buffer::methods::readable!(@flat [$($generics)*] $type, $life);

        impl<$($generics)*> $type {
            /// Copies the elements into a new `Vec`. Blocks until that is done.
            ///
            /// # Errors
            /// `InvalidData` if an element is not a valid `T`, such as a `bool` of 2; `Capturing`
            /// under capture.
            #[doc(alias = "copy_to_host_vec", alias = "asnumpy")]
            pub fn to_host(&self, stream: &gpu_core::Stream) -> $crate::Result<Vec<T>> {
                $crate::transfer::to_vec(self.as_slice(), stream)
            }
        }
    };
    (@flat [$($generics:tt)*] $type:ty, $life:lifetime) => {
        $crate::buffer::methods::memory!([$($generics)*] $type);

        impl<$($generics)*> $type {
            /// Borrows the elements in `range`. An array's are counted in C order.
            ///
            /// # Errors
            /// `OutOfBounds` if that is past the last element.
            pub fn slice(
                &self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::Slice<$life, T>> {
                self.as_slice().part(range)
            }

            /// Borrows the elements as two slices: those before `middle`, and the rest.
            ///
            /// # Errors
            /// `OutOfBounds` if that is past the last element.
            pub fn split_at(
                &self,
                middle: usize,
            ) -> $crate::Result<($crate::Slice<$life, T>, $crate::Slice<$life, T>)> {
                self.as_slice().halves(middle)
            }

            /// Borrows the same bytes as elements of type `U`, with no copy or conversion.
            ///
            /// # Errors
            /// `InvalidInput` unless the bytes are aligned for `U`, and a whole number of `U`s.
            #[doc(alias = "transmute", alias = "view")]
            pub fn cast<U: gpu_core::DeviceCopy + bytemuck::Pod>(
                &self,
            ) -> $crate::Result<$crate::Slice<$life, U>> {
                self.as_slice().reinterpret()
            }

            /// Copies the elements into a host slice of the same length. Blocks until that is done.
            ///
            /// # Errors
            /// `InvalidInput` if the lengths differ; `Capturing` under capture.
            pub fn copy_to_host(&self, host: &mut [T], stream: &gpu_core::Stream) -> $crate::Result<()> {
                $crate::transfer::to_slice(self.as_slice(), host, stream)
            }

            /// Queues a copy into a pinned buffer of the same length. Does not block.
            ///
            /// The [`Transfer`](crate::Transfer) owns `host` until the copy is done.
            /// [`PinnedBuffer`](crate::PinnedBuffer) has an example.
            ///
            /// # Errors
            /// `InvalidInput` if the lengths differ; `Capturing` under capture.
            pub fn copy_to_pinned(
                &self,
                host: $crate::PinnedBuffer<T>,
                stream: &gpu_core::Stream,
            ) -> Result<$crate::Transfer<T>, $crate::TransferError<T>> {
                self.copy_to_pinned_range(host, .., stream)
            }

            /// Queues a copy into `range` of a pinned buffer, whose other elements stay as they
            /// are. Does not block.
            ///
            /// # Errors
            /// `OutOfBounds` if `range` passes the end of `host`; `InvalidInput` if the lengths
            /// differ; `Capturing` under capture.
            pub fn copy_to_pinned_range(
                &self,
                host: $crate::PinnedBuffer<T>,
                range: impl std::ops::RangeBounds<usize>,
                stream: &gpu_core::Stream,
            ) -> Result<$crate::Transfer<T>, $crate::TransferError<T>> {
                $crate::Transfer::start(self.as_slice(), gpu_core::internal::order::Access::Read, host, range, stream)
            }

            /// Queues a copy of the elements into a new buffer on `stream`'s device.
            ///
            /// They may be on another device. It blocks only if the allocation from the [current
            /// resource](crate::current_resource) does.
            #[track_caller]
            pub fn to_buffer(&self, stream: &gpu_core::Stream) -> $crate::Result<$crate::Buffer<T>> {
                $crate::UninitBuffer::to_write_now(self.len(), stream)?.copy_from(self.as_slice(), stream)
            }
        }

        impl<'borrow, $($generics)*> From<&'borrow $type> for $crate::Slice<'borrow, T> {
            fn from(owner: &'borrow $type) -> Self {
                owner.as_slice()
            }
        }
    };
}

/// Adds the methods and traits that need no initialised elements.
macro_rules! memory {
    ([$($generics:tt)*] $type:ty) => {
        impl<$($generics)*> $type {
            /// The number of elements.
            #[inline]
            pub fn len(&self) -> usize {
                self.as_slice().count()
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The size of all the elements, in bytes.
            pub fn size_in_bytes(&self) -> usize {
                self.len() * size_of::<T>()
            }

            /// The device that the memory was allocated for.
            pub fn device(&self) -> gpu_core::Device {
                self.as_slice().allocation.device()
            }

            /// The address of the first element.
            ///
            /// Work that is given this address is not ordered with other uses of the memory. Inside
            /// [`Stream::submit`](gpu_core::Stream::submit) you get one whose use is.
            #[inline]
            pub fn ptr(&self) -> gpu_core::DevicePtr {
                let slice = self.as_slice();
                gpu_core::DevicePtr::new(slice.allocation.ptr().address() + slice.bytes().start as u64)
            }
        }

        // SAFETY: it is a range of an allocation, which orders its uses.
        unsafe impl<$($generics)*> gpu_core::DeviceMemory for $type {
            #[inline]
            fn resident_on(&self) -> Option<gpu_core::Device> {
                gpu_core::DeviceMemory::resident_on(self.as_slice().allocation)
            }

            fn span_in_bytes(&self) -> usize {
                <$type>::size_in_bytes(self)
            }

            #[inline]
            fn needs_current_device(&self) -> bool {
                false
            }

            #[inline(always)]
            fn declare_read<'work>(
                &'work self,
                submission: &mut gpu_core::Submission<'work>,
            ) -> $crate::Result<gpu_core::DevicePtr> {
                $crate::Slice::declare(self.as_slice(), submission, gpu_core::internal::order::Access::Read)
            }
        }

        impl<$($generics)*> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let name = stringify!($type).split('<').next().unwrap_or_default();
                let (element, len) = (std::any::type_name::<T>(), self.len());
                write!(f, "{name}([{element}; {len}] at {:?}, {})", self.ptr(), self.device())
            }
        }
    };
    (mut [$($generics:tt)*] $type:ty) => {
        // SAFETY: it is a range of an allocation, which orders its uses.
        unsafe impl<$($generics)*> gpu_core::DeviceMemoryMut for $type {
            #[inline]
            fn declare_write<'work>(
                &'work mut self,
                submission: &mut gpu_core::Submission<'work>,
            ) -> $crate::Result<gpu_core::DevicePtr> {
                let this: &'work Self = self;
                this.as_slice().declare(submission, gpu_core::internal::order::Access::Write)
            }
        }
    };
}

/// Adds the methods that write elements, to a readable type with exclusive access to them.
macro_rules! writable {
    ([$($generics:tt)*] $type:ty) => {
        $crate::buffer::methods::memory!(mut [$($generics)*] $type);

        impl<$($generics)*> $type {
            /// Borrows all the elements for writing.
            pub fn as_slice_mut(&mut self) -> $crate::SliceMut<'_, T> {
                $crate::SliceMut::exclusive(self.as_slice())
            }

            /// Borrows the elements in `range` for writing. An array's are counted in C order.
            ///
            /// # Errors
            /// `OutOfBounds` if that is past the last element.
            pub fn slice_mut(
                &mut self,
                range: impl std::ops::RangeBounds<usize>,
            ) -> $crate::Result<$crate::SliceMut<'_, T>> {
                self.as_slice().part(range).map($crate::SliceMut::exclusive)
            }

            /// Borrows the elements as two writable slices: those before `middle`, and the rest.
            ///
            /// # Errors
            /// `OutOfBounds` if that is past the last element.
            pub fn split_at_mut(
                &mut self,
                middle: usize,
            ) -> $crate::Result<($crate::SliceMut<'_, T>, $crate::SliceMut<'_, T>)> {
                let (low, high) = self.as_slice().halves(middle)?;
                Ok(($crate::SliceMut::exclusive(low), $crate::SliceMut::exclusive(high)))
            }

            /// Borrows the same bytes for writing as elements of type `U`, with no copy.
            ///
            /// # Errors
            /// As for [`cast`](Self::cast).
            pub fn cast_mut<U: gpu_core::DeviceCopy + bytemuck::Pod>(
                &mut self,
            ) -> $crate::Result<$crate::SliceMut<'_, U>>
            where
                T: bytemuck::Pod,
            {
                self.as_slice().reinterpret().map($crate::SliceMut::exclusive)
            }

            /// Queues a fill that sets every element to `value`. Does not block.
            #[doc(alias = "memset")]
            pub fn fill(&mut self, value: T, stream: &gpu_core::Stream) -> $crate::Result<()> {
                $crate::transfer::fill(self.as_slice_mut(), value, stream)
            }

            /// Queues a copy from a buffer or slice of the same length. Does not block.
            ///
            /// `source` may be on another device.
            ///
            /// # Errors
            /// `InvalidInput` if the lengths differ or the two overlap.
            pub fn copy_from<'source>(
                &mut self,
                source: impl Into<$crate::Slice<'source, T>>,
                stream: &gpu_core::Stream,
            ) -> $crate::Result<()> {
                $crate::transfer::copy(self.as_slice_mut(), source.into(), stream)
            }

            /// Uploads host data of the same length, in C order. Blocks until that is done.
            ///
            /// # Errors
            /// `InvalidInput` if the lengths differ; `Capturing` under capture.
            pub fn copy_from_host(
                &mut self,
                host: &(impl $crate::HostData<Element = T> + ?Sized),
                stream: &gpu_core::Stream,
            ) -> $crate::Result<()> {
                $crate::transfer::from_host(self.as_slice_mut(), host, stream)
            }

            /// Queues an upload of host data of the same length, without waiting for the stream.
            ///
            /// # Errors
            /// As for [`UninitBuffer::copy_from_host_nonblocking`](crate::UninitBuffer::copy_from_host_nonblocking),
            /// which also says what it costs.
            pub fn copy_from_host_nonblocking(
                &mut self,
                host: &(impl $crate::HostData<Element = T> + ?Sized),
                stream: &gpu_core::Stream,
            ) -> $crate::Result<()> {
                $crate::transfer::from_host_nonblocking(self.as_slice_mut(), host, stream)
            }

            /// Fills it with the bytes of `file` that start at `offset`. Blocks until that is done.
            ///
            /// # Errors
            /// As for [`UninitBuffer::copy_from_file`](crate::UninitBuffer::copy_from_file). If a
            /// read fails, some elements may have changed.
            pub fn copy_from_file(
                &mut self,
                file: &std::fs::File,
                offset: u64,
                stream: &gpu_core::Stream,
            ) -> $crate::Result<()>
            where
                T: bytemuck::Pod,
            {
                $crate::transfer::from_file(self.as_slice_mut(), file, offset, stream)
            }

            /// Queues a copy from a pinned buffer of the same length. Does not block.
            ///
            /// The [`Transfer`](crate::Transfer) owns `host` until the copy is done.
            /// [`PinnedBuffer`](crate::PinnedBuffer) has an example.
            ///
            /// # Errors
            /// `InvalidInput` if the lengths differ; `Capturing` under capture.
            pub fn copy_from_pinned(
                &mut self,
                host: $crate::PinnedBuffer<T>,
                stream: &gpu_core::Stream,
            ) -> Result<$crate::Transfer<T>, $crate::TransferError<T>> {
                self.copy_from_pinned_range(host, .., stream)
            }

            /// Queues a copy from `range` of a pinned buffer. Does not block.
            ///
            /// # Errors
            /// `OutOfBounds` if `range` passes the end of `host`; `InvalidInput` if the lengths
            /// differ; `Capturing` under capture.
            pub fn copy_from_pinned_range(
                &mut self,
                host: $crate::PinnedBuffer<T>,
                range: impl std::ops::RangeBounds<usize>,
                stream: &gpu_core::Stream,
            ) -> Result<$crate::Transfer<T>, $crate::TransferError<T>> {
                $crate::Transfer::start(self.as_slice(), gpu_core::internal::order::Access::Write, host, range, stream)
            }
        }

        impl<'borrow, $($generics)*> From<&'borrow mut $type> for $crate::SliceMut<'borrow, T> {
            fn from(owner: &'borrow mut $type) -> Self {
                owner.as_slice_mut()
            }
        }
    };
}

pub(super) use {memory, readable, writable};
