/* The allocator library, which is preloaded into an engine. It serves cudaMalloc from memory that a
 * capture or a sleep can take off the GPU and put back at the same addresses.
 *
 * Start reading at runtime.c, which intercepts the CUDA runtime's calls. */
#ifndef RC_ALLOC_H
#define RC_ALLOC_H

#include <stdbool.h>

#include "driver.h"

/* memory.c: allocations whose physical pages can be dropped and replaced. */
bool memory_has_context(void);
bool memory_allocate(void **out, size_t size); /* false: leave this request to the runtime */
bool memory_free(void *pointer, int *status); /* false: not allocated by this library */
void memory_note_managed(void *pointer); /* the driver cannot checkpoint managed memory */
void memory_allow_peer(int owner);       /* let the current device access the memory of `owner` */
void memory_forget_device(void);         /* free all memory of the current device */
void memory_count_capture(int change);   /* 1: a CUDA graph capture began; -1: one ended */
bool memory_is_capturing(void);

#endif
