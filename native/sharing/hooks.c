/* The calls of NCCL that the sharing library intercepts.
 *
 * Linked code reaches our exported function of the same name. Code that looks a function up with
 * dlsym, as ctypes does, gets a "wrapper" that is bound to the function which it asked for. So a
 * process may use several copies of NCCL. */
#include "trace/trace.h" /* for JUMPING_HOOK. It chooses glibc's features, so it comes first */

#include <string.h>

#include "libraries.h"
#include "sharing.h"

enum { INTERNAL_ERROR = 3, IN_PROGRESS = 7, NO_COLOUR = -1 };
#define COPIES 4 /* how many copies of NCCL get wrappers */

struct unique_id {
  char bytes[128];
};

/* One call of a hooked function. */
struct call {
  void *real;
  const void *caller;
};

/* Called by ray_ckpt/gpu/inside/sharing.py. */
EXPORT const char *rc_sharing_library_at(const void *address) { return object_at(address); }

static bool has_failed(int status) { return status && status != IN_PROGRESS; }

/* `size` is 0 for a communicator that is made from another, whose size was looked at before. */
static int made(struct call call, int status, void **out, int size) {
  if (has_failed(status) || !out) return status;
  if (size > 1) rc_sharing_record(NCCL_RANKS);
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

/* For each function: its name, its parameters, and the result of our version, which calls `real`.
 *
 * No other process may map the allocator library's memory, since it would keep the old memory after
 * a wake. So that memory is not registered with NCCL, as with NCCL_LOCAL_REGISTER=0. */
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
    out && is_from_allocator(buffer) ? (*out = NULL, 0) : real(comm, buffer, size, out))

/* The function that the dynamic linker would have bound for this caller, but for our library. */
static void *real_function(const void *caller, const char *name) {
  void *global = next_dlsym()(RTLD_NEXT, name);
  return global ?: seen_from(object_at(caller), name) ?: seen_from("libnccl.so.2", name);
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
    return real ? (result) : INTERNAL_ERROR;                                  \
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

static void *wrapper_for(const char *name, void *real) {
  const struct function *function = hooked(name);
  for (int copy = 0; copy < COPIES; copy++) {
    void *wrapped = NULL;
    __atomic_compare_exchange_n(&function->wrapped[copy], &wrapped, real, false, __ATOMIC_ACQ_REL,
                                __ATOMIC_ACQUIRE);
    if (!wrapped || wrapped == real) return function->wrappers[copy];
  }
  rc_sharing_record(UNLISTED);
  return real;
}

static void *find_hooked(void *library, const char *name) {
  void *found = find_in_others(library, name, __builtin_return_address(0));
  return found ? wrapper_for(name, found) : NULL;
}

__attribute__((used)) void *before_dlsym(void *library, const char *name) {
  return library != RTLD_NEXT && hooked(name) ? find_hooked : next_dlsym();
}

JUMPING_HOOK(dlsym); /* RTLD_NEXT and RTLD_DEFAULT depend on the caller */
