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
    if (library && !strstr(library, "libray_ckpt_") && !strstr(library, "/libcudart")) return library;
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

/* Under `ray-ckpt run`, nothing could move the memory of a process that has no agent. */
bool takes_memory(void) {
  return wanted() != 'n' && !has_unknown_calls && (agent_listens || !keeper_folder());
}

static bool has_deep_binding;

/* A library that is loaded with RTLD_DEEPBIND finds the driver's functions before ours. */
__attribute__((used)) void *before_dlopen(const char *path, int flags) {
  static void *next;
  if (path && flags & RTLD_DEEPBIND) has_deep_binding = true;
  return next ?: (next = next_dlsym()(RTLD_NEXT, "dlopen"));
}

JUMPING_HOOK(dlopen); /* the search for a library depends on the caller */

static int is_unseen_user(struct dl_phdr_info *object, size_t size, void *unused) {
  static const char *const names[] = {"/libnvoptix.", "/libnvcuvid.", "/libnvidia-encode.",
                                      "/libnvidia-opticalflow.", "/libgdrapi.", "/libibverbs."};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (strstr(object->dlpi_name, names[i])) return true;
  return (void)size, (void)unused, false;
}

/* Whether the program may use its memory without passing the gate: through the GPU's video and
 * ray tracing units, a network card, or calls that miss our hooks. Under `ray-ckpt run`, its
 * memory is then left to the driver. An engine is not at work during a sleep, since its requests
 * are paused. */
bool has_unseen_users(void) {
  return keeper_folder() && (has_deep_binding || dl_iterate_phdr(is_unseen_user, NULL));
}

/* These libraries give their memory to other processes and to network cards, in ways that we do not
 * all see. Those would keep the old memory after a wake. */
static bool communicates(const char *library) {
  static const char *const names[] = {"/libnccl", "nvshmem", "/libuc", "/libfabric", "/libmpi"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (strstr(strrchr(library, '/') ?: "", names[i])) return true;
  return false;
}

/* "torch" says that the engine's processes share memory. The servers' own all-reduce kernels
 * share buffers that they allocate themselves, and the tensors of CUDA graphs, which PyTorch
 * allocates while it captures them. That leaves us the weights and the KV cache. */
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
