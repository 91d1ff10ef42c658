// PyTorch does not check a pluggable allocator's result for null, so a failure has to be thrown.

#include <c10/util/Exception.h>

#include "gpu_mem.h"

extern "C" void *gpu_mem_torch_malloc(size_t size, int device, gpu_mem_stream stream) {
  void *ptr = gpu_mem_malloc(size, device, stream);
  if (ptr == nullptr && size > 0) {
    TORCH_CHECK_WITH(OutOfMemoryError, !gpu_mem_last_error_is_out_of_memory(), "CUDA ", gpu_mem_last_error());
    TORCH_CHECK(false, gpu_mem_last_error());
  }
  return ptr;
}

extern "C" void gpu_mem_torch_empty_cache() {
  for (int device = 0; device < 64; device++) {
    if (gpu_mem_statistic(device, GPU_MEM_RESERVED_BYTES) > 0) {
      gpu_mem_trim(device);
    }
  }
}
