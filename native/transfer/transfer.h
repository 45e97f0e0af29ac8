/* The transfer engine, which moves bytes between files and a GPU: load.c to the GPU, save.c from it.
 *
 * The bytes pass through "slots": buffers of pinned RAM, which the GPU reads and writes directly.
 * One call from Python moves many slots, so the threads do not contend for Python's GIL. */
#ifndef RC_TRANSFER_H
#define RC_TRANSFER_H

#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "driver.h"
#include "files.h"

#define CALLS(X)                                                  \
  X(cuStreamCreate, void **, unsigned)                            \
  X(cuStreamSynchronize, void *)                                  \
  X(cuStreamDestroy_v2, void *)                                   \
  X(cuEventCreate, void **, unsigned)                             \
  X(cuEventRecord, void *, void *)                                \
  X(cuEventSynchronize, void *)                                   \
  X(cuEventDestroy_v2, void *)                                    \
  X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *) \
  X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)
#define SHARED_CALL(name, ...) extern int (*name)(__VA_ARGS__);
CALLS(SHARED_CALL)

#define MAX_SLOTS 32
enum { NON_BLOCKING = 1, DISABLE_TIMING = 2 };

/* A range of GPU addresses. */
struct run {
  uint64_t address, size;
};

/* `count` slots of `size` bytes each, and the CUDA stream that copies them. Each slot has an event,
 * which completes when its last copy has. */
struct slots {
  char *memory;
  size_t size;
  unsigned count;
  void *stream, *done[MAX_SLOTS];
};

/* When one of our functions returns a positive number, that is a driver call's error (a CUresult).
 * This is then the name of that call. */
extern __thread const char *failed_call;

#define TRY(name, ...)                              \
  do {                                              \
    int status = name(__VA_ARGS__);                 \
    if (status) return failed_call = #name, status; \
  } while (0)

/* Divide `memory`, which must be pinned, into slots. The thread must have a current context. */
int open_slots(struct slots *slots, char *memory, size_t size, unsigned count);

void copy_to_slot(char *to, const char *from, size_t size);

#endif
