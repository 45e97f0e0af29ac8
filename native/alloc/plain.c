/* cuMemAlloc, which is what cudaMalloc calls, and the contexts to which its memory belongs. */
#include "alloc.h"

enum { PITCH_UNIT = 512 }; /* the driver's own, on every GPU that can be checkpointed */

static uint64_t peers[MAX_DEVICES]; /* for each device, a bit for each other one with access */
static void *primary_contexts[MAX_DEVICES];
static _Atomic uint64_t copying_devices; /* a bit for each that has taken part in a peer copy */
static _Atomic int deferred; /* how many frees wait for the end of a graph capture */

static int current_device(void) {
  int device;
  return load_driver() && !cu.cuCtxGetDevice(&device) && device < MAX_DEVICES ? device : -1;
}

static void *current_context(void) {
  void *context = NULL;
  cu.cuCtxGetCurrent(&context);
  return context;
}

static bool allocate(uint64_t *out, size_t size) {
  int device = current_device();
  uint64_t whole = rounded_up(size, HUGE_PAGE);
  if (device < 0 || whole < size) return false;
  LOCK_TABLE;
  struct access access = {peers[device], peers[device]};
  struct mapping *mapping = memory_allocate(whole, device, PLAIN, access);
  if (!mapping && pools_release_unused()) mapping = memory_allocate(whole, device, PLAIN, access);
  if (!mapping) return false;
  mapping->context = current_context();
  mapping->asked = size;
  *out = mapping->range.address;
  return true;
}

/* A small request would waste most of a page. */
static enum reason reason_for(const uint64_t *out, size_t size) {
  return !out || size < HUGE_PAGE ? SMALL : reason_to_leave();
}

static int left(int status, const uint64_t *out, size_t size, enum reason reason) {
  if (status) return status;
  void *context = current_context();
  LOCK_TABLE;
  left_add(*out, size, reason == TAKEN ? UNSUPPORTED : reason, context);
  return 0;
}

static bool has_made_room(int status) {
  if (status != OUT_OF_MEMORY) return false;
  LOCK_TABLE;
  return pools_release_unused();
}

/* A request that we cannot serve goes to the driver, which then reports any failure. */
DRIVER_HOOK(TAKE_NOTHING, cuMemAlloc_v2, (uint64_t *out, size_t size)) {
  PASS_GATE(USES_MEMORY);
  enum reason reason = reason_for(out, size);
  if (reason == TAKEN && allocate(out, size)) return 0;
  int status = REAL(cuMemAlloc_v2)(out, size);
  if (has_made_room(status)) status = REAL(cuMemAlloc_v2)(out, size);
  return left(status, out, size, reason);
}

DRIVER_HOOK(TAKE_NOTHING, cuMemAllocPitch_v2,
            (uint64_t *out, size_t *pitch, size_t width, size_t height, unsigned element)) {
  PASS_GATE(USES_MEMORY);
  size_t row = rounded_up(width, PITCH_UNIT), size;
  bool is_valid = !__builtin_mul_overflow(row, height, &size) && pitch &&
                  (element == 4 || element == 8 || element == 16);
  enum reason reason = is_valid ? reason_for(out, size) : UNSUPPORTED;
  if (reason == TAKEN && allocate(out, size)) return *pitch = row, 0;
  return left(REAL(cuMemAllocPitch_v2)(out, pitch, width, height, element), out, size, reason);
}

/* The driver cannot checkpoint managed memory, so a snapshot is refused while there is any. */
DRIVER_HOOK(IGNORE_IT, cuMemAllocManaged, (uint64_t *out, size_t size, unsigned flags)) {
  PASS_GATE(USES_MEMORY);
  return left(REAL(cuMemAllocManaged)(out, size, flags), out, size, MANAGED);
}

void note_peer_copy(int device) {
  if (device < MAX_DEVICES) copying_devices |= 1ull << device;
}

static int synchronise(void *context) {
  if (!context || cu.cuCtxPushCurrent_v2(context)) return 0;
  int status = cu.cuCtxSynchronize();
  cu.cuCtxPopCurrent_v2(&context);
  return status;
}

/* Unlike cuMemFree, cuMemUnmap does not wait for the work that may use the memory. */
static int synchronise_and_free(struct mapping *mapping) {
  int status = synchronise(mapping->context);
  uint64_t own = 1ull << mapping->memory->properties.device;
  uint64_t others = (mapping->access.readers | copying_devices) & ~own;
  for (; others; others &= others - 1) synchronise(primary_context(__builtin_ctzll(others)));
  LOCK_TABLE;
  mapping_free(mapping);
  return status;
}

/* Of the freed mappings, only those that are still waiting have an `asked` size. */
static struct mapping *take_deferred(void) {
  struct memory *memory;
  LOCK_TABLE;
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *mapping = LIST_FIRST(&memory->mappings);
    if (!mapping || !mapping->is_freed || !mapping->asked) continue;
    mapping->asked = 0;
    deferred--;
    return mapping;
  }
  return NULL;
}

void free_deferred(void) {
  if (!deferred || !captures_exclude()) return;
  for (struct mapping *mapping; (mapping = take_deferred());) synchronise_and_free(mapping);
  captures_allow();
}

/* Free memory from any of our allocation calls, once the work on it has ended. */
int free_pointer(uint64_t address, bool *is_ours) {
  struct mapping *mapping;
  bool is_now;
  {
    LOCK_TABLE;
    mapping = mapping_at(address, 1);
    *is_ours = mapping && mapping->origin != VIRTUAL;
    if (!*is_ours) return left_remove(address), 0;
    if (mapping->origin == POOL) return pool_free_now(address) ? 0 : INVALID_VALUE;
    if (address != mapping->range.address || mapping->is_freed) return INVALID_VALUE;
    mapping->is_freed = true;
    if ((is_now = captures_exclude())) mapping->asked = 0;
    else deferred++;
  }
  if (!is_now) return free_deferred(), 0; /* the capture may have ended just now */
  int status = synchronise_and_free(mapping);
  captures_allow();
  return status;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemFree_v2, (uint64_t address)) {
  PASS_GATE(USES_MEMORY);
  bool is_ours;
  int status = free_pointer(address, &is_ours);
  return is_ours ? status : REAL(cuMemFree_v2)(address);
}

/* Peer access does not cover virtual memory, so grant access to each range. */
static void allow_peer(int owner, int reader) {
  struct memory *memory;
  if (owner < 0 || reader < 0) return;
  LOCK_TABLE;
  peers[owner] |= 1ull << reader;
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *mapping = LIST_FIRST(&memory->mappings);
    if (!mapping || mapping->origin != PLAIN || memory->properties.device != owner) continue;
    if (mapping->access.readers >> reader & 1) continue;
    access_change(&mapping->access, &(struct cu_access){CU_ON_DEVICE, reader, CU_READ_WRITE}, 1);
    if (memory->handle) mapping_grant(mapping);
  }
}

DRIVER_HOOK(TAKE_NOTHING, cuCtxEnablePeerAccess, (void *peer, unsigned flags)) {
  PASS_GATE(USES_MEMORY);
  int status = REAL(cuCtxEnablePeerAccess)(peer, flags);
  if ((status && status != PEER_ALREADY_ENABLED) || cu.cuCtxPushCurrent_v2(peer)) return status;
  int owner = current_device();
  cu.cuCtxPopCurrent_v2(&peer);
  allow_peer(owner, current_device());
  return status;
}

/* Virtual memory belongs to no context, so the end of one would leave its plain memory behind. */
static void forget_context(void *context) {
  LOCK_TABLE;
  for (struct memory *memory = LIST_FIRST(&memories), *next; memory; memory = next) {
    struct mapping *mapping = LIST_FIRST(&memory->mappings);
    next = LIST_NEXT(memory, link);
    if (!mapping || mapping->origin != PLAIN || mapping->context != context) continue;
    if (!mapping->asked) continue; /* another thread is freeing it */
    deferred -= mapping->is_freed;
    mapping_free(mapping);
  }
  pools_forget_context(context);
  left_forget_context(context);
}

void *primary_context(int device) {
  return device >= 0 && device < MAX_DEVICES ? primary_contexts[device] : NULL;
}

DRIVER_HOOK(TAKE_NOTHING, cuDevicePrimaryCtxRetain, (void **out, int device)) {
  int status = REAL(cuDevicePrimaryCtxRetain)(out, device);
  if (!status && device < MAX_DEVICES) primary_contexts[device] = *out;
  return status;
}

static int after_primary_context(int status, int device, bool is_reset) {
  unsigned flags;
  int is_active = !is_reset;
  if (status || !primary_context(device)) return status;
  if (!is_reset) cu.cuDevicePrimaryCtxGetState(device, &flags, &is_active);
  if (!is_active) forget_context(primary_context(device));
  return 0;
}

#define CONTEXT_HOOKS(version)                                                                     \
  DRIVER_HOOK(TAKE_NOTHING, cuDevicePrimaryCtxRelease##version, (int device)) {                    \
    PASS_GATE(USES_MEMORY);                                                                        \
    return after_primary_context(REAL(cuDevicePrimaryCtxRelease##version)(device), device, false); \
  }                                                                                                \
  DRIVER_HOOK(TAKE_NOTHING, cuDevicePrimaryCtxReset##version, (int device)) {                      \
    PASS_GATE(USES_MEMORY);                                                                        \
    return after_primary_context(REAL(cuDevicePrimaryCtxReset##version)(device), device, true);    \
  }                                                                                                \
  DRIVER_HOOK(TAKE_NOTHING, cuCtxDestroy##version, (void *context)) {                              \
    PASS_GATE(USES_MEMORY);                                                                        \
    int status = REAL(cuCtxDestroy##version)(context);                                             \
    if (!status) forget_context(context);                                                          \
    return status;                                                                                 \
  }

CONTEXT_HOOKS()
CONTEXT_HOOKS(_v2)
