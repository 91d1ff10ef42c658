/* What the back end needs of gpu-mem's `capi` feature. Not public API: it may change in any release.
 *
 * Calls that name one device must not overlap, except those that map and unmap. A call that gives
 * false or NULL for a failure leaves its cause in gpu_mem_last_error.
 */
#ifndef GPU_MEM_FRAMEWORK_H
#define GPU_MEM_FRAMEWORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct CUstream_st *gpu_mem_stream;

/* Why this thread's last failed call failed. */
const char *gpu_mem_last_error(void);
int gpu_mem_last_error_is_out_of_memory(void);

/* The pool's size, or 0 if the device has none yet. */
size_t gpu_mem_framework_reserved_bytes(int device);

/* As gpu_mem_malloc if the stream has a free block that fits, and otherwise NULL. It never waits for the device. */
void *gpu_mem_framework_try_malloc(size_t size, int device, gpu_mem_stream stream);

/* As gpu_mem_malloc, aligned and rounded to 512 bytes. A stream that `is_lasting` is never destroyed. */
void *gpu_mem_framework_allocate(size_t size, int device, gpu_mem_stream stream, bool is_lasting);

typedef struct {
  int device;
  gpu_mem_stream stream;
} gpu_mem_use;

/* What is known, at a free, of the stream that the block was allocated on. */
typedef enum { GPU_MEM_HOME_LASTING, GPU_MEM_HOME_ALIVE, GPU_MEM_HOME_PERHAPS_GONE } gpu_mem_home;

typedef struct gpu_mem_pending gpu_mem_pending;

/* Frees after the work queued so far on the block's own stream and on `uses`, which are alive.
 * With any uses it gives the block, which the pool gets at gpu_mem_framework_release, done or not. */
gpu_mem_pending *gpu_mem_framework_free(void *ptr, int device, gpu_mem_home home, const gpu_mem_use *uses,
                                        size_t use_count);
bool gpu_mem_framework_is_done(const gpu_mem_pending *pending);
void gpu_mem_framework_release(gpu_mem_pending *pending);

/* Keeps the pool from growing past `bytes`, for all its users. */
bool gpu_mem_framework_set_cap(int device, size_t bytes);

/* Synchronises the device, and then does as gpu_mem_trim. */
bool gpu_mem_framework_trim(int device);

/* Lets `peer` reach the pool's memory, present and future. */
bool gpu_mem_framework_grant(int device, int peer);

/* From a capture's beginning to its end, the pool neither synchronises the device nor asks the
 * framework's streams anything. */
bool gpu_mem_framework_note_capture(int device, bool begins);

typedef struct {
  uint64_t address;
  size_t size;
  gpu_mem_stream stream; /* NULL unless it belongs to another of the framework's streams */
} gpu_mem_block;

/* Calls `visit` for each block of the pool, live or free, in order of address. */
bool gpu_mem_framework_list_blocks(int device, void (*visit)(void *, gpu_mem_block), void *argument);

typedef struct {
  uint64_t socket, number;
} gpu_mem_ticket;

typedef struct gpu_mem_mapping gpu_mem_mapping;

/* Lets this user's processes map the pages of a live block, until the ticket is withdrawn.
 * The block starts `offset` bytes into them. */
bool gpu_mem_framework_offer(void *ptr, size_t size, int device, gpu_mem_ticket *ticket, size_t *offset);
void gpu_mem_framework_withdraw(gpu_mem_ticket ticket);

gpu_mem_mapping *gpu_mem_framework_map(gpu_mem_ticket ticket, int device, void **start);

/* Blocks until the device is idle. */
void gpu_mem_framework_unmap(gpu_mem_mapping *mapping);

#ifdef __cplusplus
}
#endif

#endif
