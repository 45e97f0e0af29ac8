/* Decides which memory is left to the driver, and counts it. The driver's checkpoint saves such
 * memory correctly, but slowly. */
#include "alloc.h"

#include <execinfo.h>

#include "libraries.h"
#include "marker.h"

#define FRAMES 16 /* enough to get past this library and the CUDA runtime */

struct left {
  struct range range; /* the one byte at its key */
  LIST_ENTRY(left) link;
  uint64_t size;
  enum reason reason;
  void *context;
};

bool has_unknown_calls;
uint64_t left_bytes[REASONS];
static LIST_HEAD(, left) all;
static void *by_key;

static void forget_parent(void) {
  LIST_INIT(&all);
  by_key = NULL;
  memset(left_bytes, 0, sizeof left_bytes);
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

/* The path of the library that has called the driver, directly or through a shared CUDA runtime. */
static const char *calling_library(void) {
  void *frames[FRAMES];
  for (int i = 0, depth = backtrace(frames, FRAMES); i < depth; i++) {
    const char *library = object_at(frames[i]);
    if (library && !strstr(library, "/libray_ckpt_") && !strstr(library, "/libcudart")) return library;
  }
  return "";
}

bool is_called_by(const char *library) { return strstr(calling_library(), library); }

/* ray_ckpt/gpu/preloads.py sets this variable, to "none" or "torch". */
static char wanted(void) {
  static _Atomic char letter;
  if (!letter) letter = *(getenv("RAY_CKPT_GPU_MEMORY") ?: "all");
  return letter;
}

bool takes_memory(void) { return wanted() != 'n' && !has_unknown_calls; }

/* These libraries give their memory to other processes and to network cards, in ways that we do not
 * all see. Those would keep the old memory after a wake. */
static bool communicates(const char *library) {
  static const char *const names[] = {"/libnccl", "nvshmem", "/libuc", "/libfabric", "/libmpi"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (strstr(strrchr(library, '/') ?: "", names[i])) return true;
  return false;
}

/* "torch" says that the engine's processes share memory. The servers' own all-reduce kernels share
 * buffers that they allocate themselves, and the tensors of CUDA graphs, which PyTorch allocates while
 * it captures them. That leaves us the weights and the KV cache. */
enum reason reason_to_leave(void) {
  if (!takes_memory()) return has_unknown_calls ? UNSUPPORTED : FOR_RANKS;
  const char *library = calling_library();
  if (wanted() != 't') return communicates(library) ? FOR_RANKS : TAKEN;
  if (!strstr(library, "libc10_cuda") || !captures_exclude()) return FOR_RANKS;
  captures_allow();
  return TAKEN;
}

/* The marker is for `allocator_conflict` in ray_ckpt/gpu/devices.py. */
void note_taken(void) {
  static bool is_marked;
  if (!is_marked) leave_marker("cuda-allocated");
  is_marked = true;
}

static void forget(struct left *left) {
  left_bytes[left->reason] -= left->size;
  remove_range(&by_key, &left->range);
  LIST_REMOVE(left, link);
  free(left);
}

void left_remove(uint64_t key) {
  struct left *left = find_range(&by_key, key, 1);
  if (left) forget(left);
}

void left_add(uint64_t key, uint64_t size, enum reason reason, void *context) {
  struct left *left = new_zeroed(sizeof *left);
  *left = (struct left){.range = {key, 1}, .size = size, .reason = reason, .context = context};
  left_remove(key);
  add_range(&by_key, &left->range);
  LIST_INSERT_HEAD(&all, left, link);
  left_bytes[reason] += size;
}

void left_forget_context(void *context) {
  for (struct left *left = LIST_FIRST(&all), *next; left; left = next) {
    next = LIST_NEXT(left, link);
    if (left->context == context) forget(left);
  }
}
