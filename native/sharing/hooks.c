/* The calls of NCCL and CUDA that the sharing library intercepts.
 *
 * Linked code reaches our exported function of the same name. Code that looks a function up, with
 * dlsym (as ctypes does) or through the CUDA runtime, gets a "wrapper" that is bound to the function
 * which it asked for. So a process may use several copies of a library. */
#include "trace/trace.h" /* for JUMPING_HOOK. It chooses glibc's features, so it comes first */

#include <string.h>

#include "marker.h"
#include "sharing.h"

typedef void *find_symbol(void *library, const char *name);

/* Our own lookups must not get wrappers. dlvsym, which has no hook, finds glibc's dlsym. That finds
 * the next one, which may belong to another preloaded library. */
static find_symbol *next_dlsym(void) {
  static find_symbol *next;
  if (!next) next = ((find_symbol *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"))(RTLD_NEXT, "dlsym");
  return next;
}

#define dlsym next_dlsym()
#include "runtime.h"
#undef dlsym

enum { IN_PROGRESS = 7, NO_COLOUR = -1 }; /* of NCCL */
enum { INVALID_VALUE = 1 }; /* of CUDA */
enum { NO_LIBRARY = 3 }; /* an internal error to NCCL, and "not initialised" to CUDA */
#define COPIES 4 /* how many copies of one library get wrappers */

struct unique_id {
  char bytes[128];
};

struct ipc_handle {
  char bytes[64];
};

/* One call of a hooked function. */
struct call {
  void *real;
  const void *caller;
};

static __thread bool is_own_import;

/* Called by ray_ckpt/gpu/inside/sharing.py, around its imports of the loader's memory. */
EXPORT void rc_sharing_own_import(int is_own) { is_own_import = is_own; }

/* Called by ray_ckpt/gpu/inside/sharing.py. */
EXPORT const char *rc_sharing_library_at(const void *address) { return object_at(address); }

static bool has_failed(int status) { return status && status != IN_PROGRESS; }

/* `size` is 0 for a communicator that is made from another, whose size was looked at before. */
static int made(struct call call, int status, void **out, int size) {
  if (has_failed(status) || !out) return status;
  if (size > 1) record_kind(NCCL_RANKS);
  record_communicator(out, call.real);
  return status;
}

static int made_all(struct call call, int status, void **out, int count) {
  for (int i = 0; i < count; i++) made(call, status, out + i, count);
  return status;
}

/* In a group, or if it does not block, ncclCommSplit gives its result later. A program learns of
 * that through ncclGroupEnd or ncclCommGetAsyncError, so those look for it. */
static int settled(int status, const int *async_status) {
  record_settle(has_failed(status) || (!status && async_status && has_failed(*async_status)));
  return status;
}

static void *forgotten(void *communicator) {
  record_settle(false);
  record_forget(communicator);
  return communicator;
}

static bool is_from_allocator(const void *pointer) {
  bool (*contains)(const void *) = next_dlsym()(RTLD_DEFAULT, "rc_alloc_contains");
  return contains && contains(pointer);
}

/* What NCCL shares is left out, because ncclCommSuspend releases it. */
static int shared(struct call call, int status) {
  if (status || is_own_import) return status;
  const char *library = object_at(call.caller);
  if (!library || !strstr(library, "libnccl.so")) record_kind(SHARED_MEMORY);
  return status;
}

/* CUDA IPC fails on the allocator library's memory. `allocator_conflict` in ray_ckpt/gpu/devices.py
 * finds the marker, and the engine is started again with less of its memory from that library. */
static int exported(struct call call, int status, const void *pointer) {
  if (!is_from_allocator(pointer)) return shared(call, status);
  record_kind(SHARED_MEMORY);
  leave_marker("cuda-ipc");
  return status;
}

static int multicast(int status) {
  if (!status) record_kind(MULTICAST);
  return status;
}

static void *wrapper_for(const char *name, void *real);

static int looked_up(int status, const char *name, void **out) {
  if (!status && out && *out) *out = wrapper_for(name, *out);
  return status;
}

/* For each function: its name, its parameters, and the result of our version, which calls `real`.
 *
 * No other process may map the allocator library's memory, since it would keep the old memory after
 * a wake. So that memory is not registered with NCCL, as with NCCL_LOCAL_REGISTER=0. And it has no
 * handle that a program could export, like the memory of the real cudaMalloc. */
#define FUNCTIONS(X)                                                                             \
  X(ncclCommInitRank, (void **out, int size, struct unique_id id, int rank),                     \
    made(call, real(out, size, id, rank), out, size))                                            \
  X(ncclCommInitRankConfig, (void **out, int size, struct unique_id id, int rank, void *config), \
    made(call, real(out, size, id, rank, config), out, size))                                    \
  X(ncclCommInitRankScalable, (void **out, int size, int rank, int n, void *ids, void *config),  \
    made(call, real(out, size, rank, n, ids, config), out, size))                                \
  X(ncclCommInitAll, (void **out, int count, const int *devices),                                \
    made_all(call, real(out, count, devices), out, count))                                       \
  X(ncclCommSplit, (void *parent, int colour, int key, void **out, void *config),                \
    made(call, real(parent, colour, key, out, config), colour == NO_COLOUR ? NULL : out, 0))     \
  X(ncclCommShrink, (void *parent, int *ranks, int count, void **out, void *config, int flags),  \
    made(call, real(parent, ranks, count, out, config, flags), out, 0))                          \
  X(ncclCommGrow, (void *parent, int size, void *id, int rank, void **out, void *config),        \
    made(call, real(parent, size, id, rank, out, config), out, size))                            \
  X(ncclGroupEnd, (void), settled(real(), NULL))                                                 \
  X(ncclCommGetAsyncError, (void *comm, int *status), settled(real(comm, status), status))       \
  X(ncclCommDestroy, (void *comm), real(forgotten(comm)))                                        \
  X(ncclCommAbort, (void *comm), real(forgotten(comm)))                                          \
  X(ncclCommRegister, (void *comm, void *buffer, size_t size, void **out),                       \
    out && is_from_allocator(buffer) ? (*out = NULL, 0) : real(comm, buffer, size, out))         \
  X(cudaIpcGetMemHandle, (void *handle, void *pointer),                                          \
    exported(call, real(handle, pointer), pointer))                                              \
  X(cudaIpcOpenMemHandle, (void **out, struct ipc_handle handle, unsigned flags),                \
    shared(call, real(out, handle, flags)))                                                      \
  X(cudaGetDriverEntryPoint, (const char *name, void **out, uint64_t flags, int *found),         \
    looked_up(real(name, out, flags, found), name, out))                                         \
  X(cudaGetDriverEntryPointByVersion,                                                            \
    (const char *name, void **out, unsigned version, uint64_t flags, int *found),                \
    looked_up(real(name, out, version, flags, found), name, out))                                \
  X(cuGetProcAddress_v2, (const char *name, void **out, int version, uint64_t flags, int *found), \
    looked_up(real(name, out, version, flags, found), name, out))                                \
  X(cuMemRetainAllocationHandle, (uint64_t *out, void *address),                                 \
    is_from_allocator(address) ? INVALID_VALUE : real(out, address))                             \
  X(cuMemImportFromShareableHandle, (uint64_t *out, void *shareable, int type),                  \
    shared(call, real(out, shareable, type)))                                                    \
  X(cuMulticastCreate, (uint64_t *out, void *properties), multicast(real(out, properties)))      \
  X(cuMulticastAddDevice, (uint64_t handle, int device), multicast(real(handle, device)))

/* The function that the dynamic linker would have bound for this caller, but for our library. */
static void *real_function(const void *caller, const char *name) {
  if (!strncmp(name, "cuda", 4)) return original(caller, name);
  const char *library = strncmp(name, "nccl", 4) ? "libcuda.so.1" : "libnccl.so.2";
  void *global = next_dlsym()(RTLD_NEXT, name);
  return global ?: seen_from(object_at(caller), name) ?: seen_from(library, name);
}

/* Some of these functions are called for each kernel, and finding the real one is slow. So each
 * thread remembers it for its last few callers. */
#define CALLERS 8
static struct call linked_call(struct call *seen, const void *caller, const char *name) {
  struct call *call = &seen[(uintptr_t)caller % CALLERS];
  if (call->caller != caller || !call->real)
    *call = (struct call){real_function(caller, name), caller};
  return *call;
}

#define WRAPPER(copy, name, parameters, result)                             \
  static int wrapper_##copy##_##name parameters {                           \
    struct call call = {wrapped_##name[copy], __builtin_return_address(0)}; \
    int(*real) parameters = call.real;                                      \
    return result;                                                          \
  }
#define DEFINE(name, parameters, result)                                      \
  static void *wrapped_##name[COPIES];                                        \
  WRAPPER(0, name, parameters, result)                                        \
  WRAPPER(1, name, parameters, result)                                        \
  WRAPPER(2, name, parameters, result)                                        \
  WRAPPER(3, name, parameters, result)                                        \
  EXPORT int name parameters {                                                \
    static __thread struct call seen[CALLERS];                                \
    struct call call = linked_call(seen, __builtin_return_address(0), #name); \
    int(*real) parameters = call.real;                                        \
    return real ? (result) : NO_LIBRARY;                                      \
  }
FUNCTIONS(DEFINE)

#define DESCRIBE(name, ...) \
  {#name, wrapped_##name, {wrapper_0_##name, wrapper_1_##name, wrapper_2_##name, wrapper_3_##name}},
static const struct function {
  const char *name;
  void **wrapped; /* the real function behind each wrapper */
  void *wrappers[COPIES];
} functions[] = {FUNCTIONS(DESCRIBE)};

static const struct function *hooked(const char *name) {
  for (size_t i = 0; i < sizeof functions / sizeof *functions; i++)
    if (!strcmp(name, functions[i].name)) return &functions[i];
  return NULL;
}

/* Returns `real` itself if it is not a function that we intercept. */
static void *wrapper_for(const char *name, void *real) {
  const struct function *function = hooked(name);
  if (!function) return real;
  for (int copy = 0; copy < COPIES; copy++) {
    void *wrapped = NULL;
    __atomic_compare_exchange_n(&function->wrapped[copy], &wrapped, real, false, __ATOMIC_ACQ_REL,
                                __ATOMIC_ACQUIRE);
    if (!wrapped || wrapped == real) return function->wrappers[copy];
  }
  record_kind(UNLISTED);
  return real;
}

static bool is_driver_binding(const char *library) {
  const char *in_package = library ? strstr(library, "/cuda/bindings/") : NULL;
  return in_package && strstr(in_package, "driver");
}

/* dlsym for a function that we intercept. It fails if only our library has the function, because
 * programs use dlsym to learn whether NCCL is there, and how new it is. */
static void *find_hooked(void *library, const char *name) {
  const char *caller = object_at(__builtin_return_address(0));
  void *found = next_dlsym()(library, name);
  if (found && object_at(found) == object_at(find_hooked)) {
    void *of_caller = library == RTLD_DEFAULT ? seen_from(caller, name) : NULL;
    void *global = next_dlsym()(RTLD_NEXT, name); /* last, so that dlerror describes a failure */
    if (!global && of_caller) dlerror();
    found = global ?: of_caller;
  }
  /* Every CUDA runtime finds the driver's functions through this one, and is left alone. Only the
   * Python package cuda-bindings, with which the servers share memory, gets its wrapper. */
  bool is_for_runtime = !strcmp(name, "cuGetProcAddress_v2") && !is_driver_binding(caller);
  return found && !is_for_runtime ? wrapper_for(name, found) : found;
}

__attribute__((used)) void *before_dlsym(void *library, const char *name) {
  return library != RTLD_NEXT && hooked(name) ? find_hooked : next_dlsym();
}

JUMPING_HOOK(dlsym); /* RTLD_NEXT and RTLD_DEFAULT depend on the caller */
