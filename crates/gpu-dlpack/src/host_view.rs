//! Host tensors as ndarray views.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use gpu_core::{Element, Result, fail};
use ndarray::{
    ArrayViewD, ArrayViewMutD, Axis, IxDyn, RawArrayView, RawArrayViewMut, ShapeBuilder,
    StrideShape,
};

use crate::Tensor;
use crate::layout::Layout;

/// Defines a function that makes one of ndarray's raw views, with whatever strides.
macro_rules! raw_view {
    ($name:ident -> $view:ident) => {
        /// # Safety
        /// Unless it has no elements, `layout` at `address` is inside one allocation, and aligned
        /// for `T`. For a mutable view, no two elements have the same address.
        pub(crate) unsafe fn $name<T>(address: usize, layout: &Layout) -> $view<T, IxDyn> {
            if layout.len() == 0 {
                // SAFETY: nothing is ever reached through it.
                return unsafe {
                    $view::from_shape_ptr(&layout.shape[..], NonNull::dangling().as_ptr())
                };
            }
            let (shape, lowest) = upwards::<T>(address, layout);
            // SAFETY: the caller promises that the layout is aligned and inside one allocation, and
            // `upwards` describes the same elements with no negative stride.
            let mut view = unsafe { $view::from_shape_ptr(shape, lowest) };
            for (axis, _) in layout.strides.iter().enumerate().filter(|(_, stride)| **stride < 0) {
                view.invert_axis(Axis(axis));
            }
            view
        }
    };
}

raw_view!(raw_view -> RawArrayView);
raw_view!(raw_view_mut -> RawArrayViewMut);

/// The same elements from their lowest address on, since ndarray takes no negative stride.
fn upwards<T>(address: usize, layout: &Layout) -> (StrideShape<IxDyn>, *mut T) {
    let axes = layout.shape.iter().zip(&layout.strides);
    let steps = axes.map(|(len, stride)| if *len > 1 { stride.unsigned_abs() } else { 0 });
    let lowest = address - layout.reach().map_or(0, |(before, _)| before) * size_of::<T>();
    (IxDyn(&layout.shape).strides(IxDyn(&Vec::from_iter(steps))), lowest as *mut T)
}

/// Views of host memory, pinned or not. Each blocks until the device work on the tensor is done.
///
/// All give `WrongDevice` for a device's tensor, `InvalidInput` if `T` is not its type, and
/// `InvalidData` if an element is not a valid `T`, such as a `bool` of 2.
impl Tensor {
    /// Borrows a host tensor as an ndarray view, with no copy.
    ///
    /// ```
    /// use gpu_dlpack::Tensor;
    ///
    /// let mut tensor = Tensor::from(vec![1.0f32, 2.0]);
    /// tensor.view_mut::<f32>()?[0] = 5.0;
    /// assert_eq!(tensor.view::<f32>()?.sum(), 7.0);
    /// assert!(tensor.view::<i32>().is_err());
    /// # Ok::<(), gpu_dlpack::Error>(())
    /// ```
    ///
    /// # Errors
    /// `PermissionDenied` if others may write it, as with a region or an imported tensor. Copy
    /// those with [`to_host_array`](Self::to_host_array), or use [`view_shared`](Self::view_shared).
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        self.check_not_shared()?;
        // SAFETY: no other library has the memory. Writing it takes `&mut` on its only view, which
        // the borrow of `self` rules out.
        unsafe { self.view_shared() }
    }

    /// Borrows a host tensor as a mutable ndarray view, with no copy.
    ///
    /// Nothing else can view the elements meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # fn f(mut tensor: gpu_dlpack::Tensor) -> gpu_dlpack::Result<()> {
    /// let mut elements = tensor.view_mut::<f32>()?;
    /// let export = tensor.to_dlpack(None)?;
    /// elements.fill(0.0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`view`](Self::view); `PermissionDenied` if it is read-only; `Busy` if another tensor
    /// views the same memory.
    pub fn view_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        self.check_unique()?;
        self.check_not_shared()?;
        // SAFETY: nobody else has the memory.
        unsafe { self.view_shared_mut() }
    }

    /// Borrows a host tensor as an ndarray view, even if another library or process may write it.
    ///
    /// # Safety
    /// Nothing writes these elements while the view lives.
    pub unsafe fn view_shared<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        // SAFETY: the elements are valid, live as long as `self`, and the caller keeps writers out.
        unsafe {
            self.check_viewable::<T>()?;
            Ok(raw_view(self.view.address, &self.view.layout).deref_into_view())
        }
    }

    /// Borrows a host tensor as a mutable ndarray view, even if others have its memory too.
    ///
    /// # Safety
    /// Nothing else reads or writes these elements while the view lives.
    pub unsafe fn view_shared_mut<T: Element>(&mut self) -> Result<ArrayViewMutD<'_, T>> {
        self.check_writable()?;
        // SAFETY: the elements are valid and live as long as `self`, and the caller keeps all other
        // access out. `check_writable` found them writable, with no two at one address.
        unsafe {
            self.check_viewable::<T>()?;
            Ok(raw_view_mut(self.view.address, &self.view.layout).deref_into_view_mut())
        }
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.view.memory.is_shared.load(Ordering::Relaxed)
    }

    fn check_not_shared(&self) -> Result<()> {
        if self.is_shared() && self.device().is_none() {
            fail!(
                PermissionDenied,
                "others may write {self:?}; use `to_host_array` or `view_shared`"
            );
        }
        Ok(())
    }

    /// # Safety
    /// Nothing writes the elements during the call.
    unsafe fn check_viewable<T: Element>(&self) -> Result<()> {
        if self.device().is_some() {
            fail!(WrongDevice, "the host cannot view {self:?}; copy it with `to_host_array`");
        }
        self.view.format.check_is::<T>()?;
        self.synchronize()?;
        if std::any::TypeId::of::<T>() != std::any::TypeId::of::<T::Bits>() {
            // SAFETY: they are in the memory and aligned, and any bytes are valid `Bits`.
            let bits = unsafe {
                raw_view::<T::Bits>(self.view.address, &self.view.layout).deref_into_view()
            };
            if !bits.iter().all(T::is_valid_bit_pattern) {
                fail!(InvalidData, "an element of {self:?} is not a valid {}", T::DTYPE);
            }
        }
        Ok(())
    }
}
