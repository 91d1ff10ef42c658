//! Launching the kernel of `gather.cu`.

use gpu_core::{Grid, Kernel, Module, ParamBytes, Result, Stream};
use gpu_mem::SliceMut;
use gpu_mem::internal::support::PerDevice;

use super::units::Units;
use crate::Tensor;

/// As in `gather.cu`. No tensor has more axes longer than 1, since each at least doubles its size.
const AXES: usize = 64;
const WIDEST_UNIT: usize = 16;
const THREADS: usize = 256;
/// Enough to fill any device. Each thread loops over the rest.
const MAX_BLOCKS: usize = 1 << 16;

static KERNELS: PerDevice<Kernel> = PerDevice::new();

/// Queues a copy of `from`, which is not empty, to `to`, which has its size and does not overlap
/// it.
pub(super) fn gather(mut to: SliceMut<'_, u8>, from: &Tensor, stream: &Stream) -> Result<()> {
    let device = stream.device();
    let load = || Module::load(&device, include_str!("gather.ptx"))?.kernel("gather");
    let kernel = KERNELS.get_or_make(&device, load)?;

    let Units { width, layout } =
        Units::of(from, WIDEST_UNIT, &[from.view.address, to.ptr().address() as usize]);
    let mut axes = [0u64; 1 + 2 * AXES];
    axes[0] = layout.shape.len() as u64;
    for (axis, (len, stride)) in layout.long_axes().rev().enumerate() {
        (axes[1 + axis], axes[1 + AXES + axis]) = (len as u64, stride as u64);
    }
    let units = layout.len();
    assert_eq!(units * width, to.len());
    let grid = Grid::new(units.div_ceil(THREADS).min(MAX_BLOCKS) as u32, THREADS as u32);
    let arguments = (&mut to, from, units, width as u32, ParamBytes(bytemuck::cast_slice(&axes)));
    // SAFETY: the kernel reads the tensor's elements and writes each unit of `to`, all aligned.
    unsafe { kernel.launch(stream, grid, arguments) }
}
