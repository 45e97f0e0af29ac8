/* Keeps copies between GPUs working under native/alloc. It is preloaded if several GPUs are visible.
 *
 * Without peer access, cudaMemcpy and its relatives accept cudaMalloc's memory, but refuse the
 * virtual memory that native/alloc serves in its place. cudaMemcpyPeer accepts both. So when a copy
 * between two GPUs is refused, we repeat it with cudaMemcpyPeer. Other calls are unchanged. */
#define _GNU_SOURCE
#include <pthread.h>

#include "driver.h"
#include "runtime.h"

enum { INVALID_VALUE = 1, MEMORY_TYPE = 2, ON_DEVICE = 2, DEVICE_ORDINAL = 9 };
enum { DEVICE_TO_DEVICE = 3, INFERRED = 4 };

#define CALLS(X) X(cuPointerGetAttribute, int *, int, const void *)
CALLS(CU_DECLARE)
static bool ready;

static void find_driver(void) { CU_FIND_ALL(CALLS, ready); }

/* Return the ordinal of the GPU that this address is on, or -1 if it is not GPU memory. */
static int gpu_of(const void *pointer) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  int type, ordinal;
  pthread_once(&once, find_driver);
  if (!ready || cuPointerGetAttribute(&type, MEMORY_TYPE, pointer) || type != ON_DEVICE) return -1;
  return cuPointerGetAttribute(&ordinal, DEVICE_ORDINAL, pointer) ? -1 : ordinal;
}

/* A copy of `height` rows of `width` bytes. A pitch is the distance from one row to the next. */
struct copy {
  char *to;
  size_t to_pitch;
  const char *from;
  size_t from_pitch, width, height;
  int kind;
  void *stream;
};

/* Repeat a refused copy with the function named `peer_call`, if it is one between two GPUs. */
static int again(const void *caller, const char *peer_call, struct copy copy) {
  int to = gpu_of(copy.to), from = gpu_of(copy.from), status = 0;
  bool valid = copy.width <= copy.to_pitch && copy.width <= copy.from_pitch &&
               (copy.kind == DEVICE_TO_DEVICE || copy.kind == INFERRED);
  /* A synchronous call ignores the stream, which is its last argument. */
  int (*call)(void *, int, const void *, int, size_t, void *) = original(caller, peer_call);
  int (*clear_error)(void) = original(caller, "cudaGetLastError");
  if (!valid || to < 0 || from < 0 || to == from || !call || !clear_error) return INVALID_VALUE;
  clear_error();
  for (size_t row = 0; row < copy.height && !status; row++)
    status = call(copy.to + row * copy.to_pitch, to, copy.from + row * copy.from_pitch, from,
                  copy.width, copy.stream);
  return status;
}

/* Define a function that calls the real one, and then `again` if that refuses. The last arguments
 * are the fields of a `struct copy`. These calls are frequent and finding the real function is slow,
 * so each thread remembers it for its last few callers. */
#define HOOK(name, peer_call, parameters, arguments, ...)                      \
  EXPORT int name parameters {                                                 \
    static __thread struct { const void *caller; __typeof__(&name) call; } seen[16]; \
    const void *caller = __builtin_return_address(0);                          \
    size_t at = (uintptr_t)caller % 16;                                        \
    if (seen[at].caller != caller || !seen[at].call)                           \
      seen[at].call = original(caller, #name), seen[at].caller = caller;       \
    int status = seen[at].call ? seen[at].call arguments : NO_RUNTIME;         \
    return status == INVALID_VALUE ? again(caller, peer_call, (struct copy){__VA_ARGS__}) : status; \
  }

#define HOOKS(sync, async)                                                                      \
  HOOK(cudaMemcpy##sync, "cudaMemcpyPeer", (void *to, const void *from, size_t size, int kind), \
       (to, from, size, kind), to, size, from, size, size, 1, kind, NULL)                       \
  HOOK(cudaMemcpyAsync##async, "cudaMemcpyPeerAsync",                                           \
       (void *to, const void *from, size_t size, int kind, void *stream),                       \
       (to, from, size, kind, stream), to, size, from, size, size, 1, kind, STREAM)             \
  HOOK(cudaMemcpy2D##sync, "cudaMemcpyPeer",                                                    \
       (void *to, size_t a, const void *from, size_t b, size_t w, size_t h, int kind),          \
       (to, a, from, b, w, h, kind), to, a, from, b, w, h, kind, NULL)                          \
  HOOK(cudaMemcpy2DAsync##async, "cudaMemcpyPeerAsync",                                         \
       (void *to, size_t a, const void *from, size_t b, size_t w, size_t h, int kind,           \
        void *stream),                                                                          \
       (to, a, from, b, w, h, kind, stream), to, a, from, b, w, h, kind, STREAM)

#define STREAM stream
HOOKS(, )

/* Code that was compiled with a default stream for each thread calls these variants. For them, no
 * stream means cudaStreamPerThread, whose value is 2. */
#undef STREAM
#define STREAM (stream ? stream : (void *)2)
HOOKS(_ptds, _ptsz)
