/* The CUDA runtime calls that this preloaded library intercepts. */
#define _GNU_SOURCE
#include <stdlib.h>

#include "alloc.h"
#include "marker.h"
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

/* Whether this request may be for memory that another process will map, which ours cannot be.
 *
 * RAY_CKPT_ONLY_TORCH_MEMORY says that the engine's processes do share memory. The servers' own
 * all-reduce kernels share buffers that they allocate themselves, and the tensors of CUDA graphs,
 * which PyTorch allocates while it captures them. That leaves us the weights and the KV cache. */
static bool may_be_shared(const void *caller) {
  if (!getenv("RAY_CKPT_ONLY_TORCH_MEMORY")) return false;
  const char *library = object_at(caller);
  return !library || !strstr(library, "libc10_cuda") || memory_is_capturing();
}

EXPORT int cudaFree(void *pointer) {
  int status;
  return pointer && memory_free(pointer, &status) ? status : ORIGINAL(cudaFree, pointer);
}

/* Small requests, which would waste most of a page, and those that we cannot serve go to the
 * runtime. The runtime then reports any failure, so cudaGetLastError sees it. The marker is for
 * `allocator_conflict` in ray_ckpt/gpu/devices.py. */
EXPORT int cudaMalloc(void **out, size_t size) {
  static bool marked;
  if (out && size >= HUGE_PAGE && !may_be_shared(__builtin_return_address(0))) {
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
