/* What the files of the allocator library share. */
#ifndef RC_ALLOC_H
#define RC_ALLOC_H

#include <stdbool.h>

#include "driver.h"

/* memory.c: allocations whose physical pages can be dropped and replaced. */
bool memory_has_context(void);
bool memory_allocate(void **out, size_t size);
bool memory_free(void *pointer, int *status); /* false: not allocated by this library */
bool memory_contains(const void *pointer);
void memory_note_managed(void *pointer);
void memory_note_shared(void);
void memory_allow_peer(int owner);
void memory_forget_device(void);
void memory_count_capture(int change);

#endif
