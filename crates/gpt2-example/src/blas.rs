//! Products of matrices, by cuBLAS. They run directly and under capture alike.

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys};
use cudarc::driver::CudaContext;
use gpu_core::{Error, ErrorKind, Result, Stream};
use gpu_dlpack::Tensor;
use gpu_mem::cudarc::Bridge;
use gpu_mem::{Buffer, UninitBuffer};

const WORKSPACE_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct Blas {
    /// It is dropped before the memory and the stream that it uses.
    handle: CudaBlas,
    /// Without one, cuBLAS would put allocations of its own into a graph.
    workspace: UninitBuffer<u8>,
    bridge: Bridge,
}

impl Blas {
    pub fn new(stream: &Stream) -> Result<Self> {
        // SAFETY: this only loads cuBLAS, for want of which cudarc would panic.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::new(ErrorKind::NotFound, "libcublas.so is not on the library path"));
        }
        let context = CudaContext::new(stream.device().ordinal()).map_err(Error::other)?;
        // SAFETY: the bridge keeps `stream` alive, and all work goes through the bridge.
        let theirs = unsafe { context.wrap_borrowed_stream(stream.as_raw().cast()) };
        let bridge = Bridge::new(&theirs)?;
        let workspace = UninitBuffer::new(WORKSPACE_BYTES, stream)?;
        let handle = CudaBlas::new(theirs).map_err(Error::other)?;
        let address = workspace.ptr().address() as _;
        // SAFETY: the workspace has that size, outlives the handle, and is declared at each use.
        let status =
            unsafe { sys::cublasSetWorkspace_v2(*handle.handle(), address, WORKSPACE_BYTES) };
        status.result().map_err(Error::other)?;
        Ok(Self { handle, workspace, bridge })
    }

    /// The rows of `x` times the matrix `weight`, or times its transpose. All are in C order.
    ///
    /// # Safety
    /// Under capture, `self` outlives the graph's launches.
    pub unsafe fn multiply(
        &mut self,
        x: &Buffer<f32>,
        weight: &Tensor,
        transpose: bool,
    ) -> Result<Buffer<f32>> {
        let (height, width) = (weight.shape()[0], weight.shape()[1]);
        let (inputs, outputs) = if transpose { (width, height) } else { (height, width) };
        let rows = x.len() / inputs;
        // cuBLAS goes by columns, so it sees each matrix transposed, and takes them in reverse.
        let config = GemmConfig {
            transa: if transpose { CUBLAS_OP_T } else { CUBLAS_OP_N },
            transb: CUBLAS_OP_N,
            m: outputs as i32,
            n: rows as i32,
            k: inputs as i32,
            alpha: 1.0,
            beta: 0.0,
            lda: width as i32,
            ldb: inputs as i32,
            ldc: outputs as i32,
        };
        let mut product = UninitBuffer::new(rows * outputs, self.bridge.stream())?;
        // SAFETY: the sizes are those of the three matrices, cuBLAS has the bridge's stream, and
        // with a `beta` of 0 it writes all of the product and reads none.
        unsafe {
            self.bridge.submit(|scope| {
                scope.write_uninit(&mut self.workspace)?;
                let (weight, x) = (scope.read(weight.as_slice::<f32>()?)?, scope.read(x)?);
                let mut product = scope.write_uninit(&mut product)?;
                self.handle.gemm(config, &weight, &x, &mut product).map_err(Error::other)
            })?;
            Ok(product.assume_init())
        }
    }
}
