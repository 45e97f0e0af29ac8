/* The CUDA runtime calls that this preloaded library intercepts. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "alloc.h"
#include "runtime.h"

enum {
  NOT_CAPTURING = 401,
  PEER_ALREADY_ENABLED = 704,
  CAPTURE_UNMATCHED = 903,
  CAPTURE_WRONG_THREAD = 908,
};

/* Call the real function of this name, in the CUDA runtime that our caller is linked to. */
#define ORIGINAL(name, ...)                                            \
  ({                                                                   \
    void *function = original(__builtin_return_address(0), #name);     \
    function ? ((__typeof__(&name))function)(__VA_ARGS__) : NO_RUNTIME; \
  })

/* Create an empty file, which `allocator_conflict` in ray_ckpt/gpu/devices.py looks for. This uses
 * the system call directly, so that the file is not recorded as one that the engine wrote. */
static void leave_marker(const char *name) {
  const char *folder = getenv("RAY_CKPT_RUN_DIR");
  char path[PATH_MAX];
  if (!folder || snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
  int fd = syscall(SYS_open, path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (fd >= 0) close(fd);
}

EXPORT int cudaFree(void *pointer) {
  int status;
  return pointer && memory_free(pointer, &status) ? status : ORIGINAL(cudaFree, pointer);
}

/* Small requests, which would waste most of a page, and those that we cannot serve go to the
 * runtime. The runtime then reports any failure, so cudaGetLastError sees it. */
EXPORT int cudaMalloc(void **out, size_t size) {
  static bool marked;
  if (out && size >= HUGE_PAGE) {
    if (!memory_has_context()) ORIGINAL(cudaFree, NULL); /* makes the thread's context current */
    if (memory_allocate(out, size)) {
      if (!__atomic_exchange_n(&marked, true, __ATOMIC_RELAXED)) leave_marker("cuda-allocated");
      return 0;
    }
  }
  return ORIGINAL(cudaMalloc, out, size);
}

EXPORT int cudaMallocManaged(void **out, size_t size, unsigned flags) {
  int status = ORIGINAL(cudaMallocManaged, out, size, flags);
  if (!status && *out) memory_note_managed(*out);
  return status;
}

/* CUDA IPC fails on virtual memory, so the owner starts the engine again without this library. */
EXPORT int cudaIpcGetMemHandle(void *handle, void *pointer) {
  memory_note_shared();
  if (memory_contains(pointer)) leave_marker("cuda-ipc");
  return ORIGINAL(cudaIpcGetMemHandle, handle, pointer);
}

struct ipc_handle {
  char bytes[64];
};

EXPORT int cudaIpcOpenMemHandle(void **out, struct ipc_handle handle, unsigned flags) {
  memory_note_shared();
  return ORIGINAL(cudaIpcOpenMemHandle, out, handle, flags);
}

EXPORT int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  int status = ORIGINAL(cudaDeviceEnablePeerAccess, peer, flags);
  if (!status || status == PEER_ALREADY_ENABLED) memory_allow_peer(peer);
  return status;
}

EXPORT int cudaDeviceReset(void) {
  memory_forget_device();
  return ORIGINAL(cudaDeviceReset);
}

/* A free synchronises, which would break a CUDA graph capture. So we count the running captures,
 * and memory.c defers frees while there is one. */
static int began(int status) {
  if (!status) memory_count_capture(1);
  return status;
}

/* After any other status the capture is over, even if it failed. */
static int ended(int status) {
  if (status != NOT_CAPTURING && status != CAPTURE_UNMATCHED && status != CAPTURE_WRONG_THREAD)
    memory_count_capture(-1);
  return status;
}

EXPORT int cudaStreamBeginCapture(void *stream, int mode) {
  return began(ORIGINAL(cudaStreamBeginCapture, stream, mode));
}

EXPORT int cudaStreamBeginCapture_ptsz(void *stream, int mode) {
  return began(ORIGINAL(cudaStreamBeginCapture_ptsz, stream, mode));
}

EXPORT int cudaStreamBeginCaptureToGraph(void *stream, void *graph, const void *nodes,
                                         const void *edges, size_t count, int mode) {
  return began(ORIGINAL(cudaStreamBeginCaptureToGraph, stream, graph, nodes, edges, count, mode));
}

EXPORT int cudaStreamEndCapture(void *stream, void **graph) {
  return ended(ORIGINAL(cudaStreamEndCapture, stream, graph));
}

EXPORT int cudaStreamEndCapture_ptsz(void *stream, void **graph) {
  return ended(ORIGINAL(cudaStreamEndCapture_ptsz, stream, graph));
}
