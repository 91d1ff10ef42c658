//! A tensor's bytes as units of one width, which is all that a copy needs to know.
#![forbid(unsafe_code)]

use crate::Tensor;
use crate::layout::Layout;

pub(super) struct Units {
    /// The size of a unit in bytes, a power of two.
    pub width: usize,
    /// The units' layout, with strides in units and as few axes as possible.
    pub layout: Layout,
}

impl Units {
    /// The widest units, up to `widest` bytes, that tile a tensor with elements and to which
    /// `addresses` are aligned.
    pub(super) fn of(tensor: &Tensor, widest: usize, addresses: &[usize]) -> Self {
        let bytes = match tensor.view.format.size() {
            Some(size) => {
                let axes = tensor
                    .view
                    .layout
                    .long_axes()
                    .map(|(len, stride)| (len, stride * size as isize));
                Layout::merged(axes.chain([(size, 1)]))
            }
            None => Layout::packed(&[tensor.size_in_bytes()]),
        };
        let mut outer: Vec<_> = bytes.long_axes().collect();
        let run = outer.pop_if(|(_, stride)| *stride == 1).map_or(1, |(len, _)| len);
        let multiples =
            outer.iter().map(|(_, stride)| *stride as usize).chain(addresses.iter().copied());
        let width = 1 << multiples.fold(run | widest, |bits, it| bits | it).trailing_zeros();
        let axes = outer.into_iter().map(|(len, stride)| (len, stride / width as isize));
        Self { width, layout: Layout::merged(axes.chain([(run / width, 1)])) }
    }
}
