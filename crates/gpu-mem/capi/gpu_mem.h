/* gpu-mem's pool for C, C++ and Python. Every function may be called from any thread.
 *
 * A stream's handle is used only during the call that passes it, so streams may be destroyed at
 * any time. Memory freed on a stream serves that stream at once. It serves other streams after
 * gpu_mem_trim, or when memory runs out; that of the legacy default stream, as soon as it is idle.
 */
#ifndef GPU_MEM_H
#define GPU_MEM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A CUstream or cudaStream_t of the device's primary context. NULL is the legacy default stream. */
typedef struct CUstream_st *gpu_mem_stream;

/* Allocates for work queued on `stream` from now on, aligned to 256 bytes.
 * Returns NULL on failure, and for a size of 0.
 * It trims, and so blocks, before it would run out of memory, and once for every 4096 new streams.
 * Memory allocated while `stream` is being captured serves only that graph, until the first trim
 * after the graph is destroyed and all of it is freed. */
void *gpu_mem_malloc(size_t size, int device, gpu_mem_stream stream);

/* Frees after the work queued so far on `stream`, on the stream that it was allocated on, and on
 * those given to gpu_mem_record_stream. `size` is ignored, as is a NULL `ptr`. Does not block. */
void gpu_mem_free(void *ptr, size_t size, int device, gpu_mem_stream stream);

/* Says that `stream` uses the allocation that starts at `ptr`, until it is freed. */
void gpu_mem_record_stream(void *ptr, gpu_mem_stream stream);

/* Gives the device's free pages back to the driver. Blocks until the device is idle. */
void gpu_mem_trim(int device);

enum {
  GPU_MEM_LIVE_BYTES = 0, /* as asked of gpu_mem_malloc */
  GPU_MEM_PEAK_LIVE_BYTES = 1,
  GPU_MEM_RESERVED_BYTES = 2,
  GPU_MEM_PEAK_RESERVED_BYTES = 3,
  GPU_MEM_LIVE_ALLOCATIONS = 4
};

/* One of the figures above, or 0 on failure. */
size_t gpu_mem_statistic(int device, int which);

/* Why this thread's last failed call failed, or "". Valid until the thread's next failure. */
const char *gpu_mem_last_error(void);

/* Whether that failure was running out of memory. */
int gpu_mem_last_error_is_out_of_memory(void);

#ifdef __cplusplus
}
#endif

#endif
