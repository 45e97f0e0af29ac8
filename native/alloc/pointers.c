/* The driver takes all of our memory for virtual memory, which it treats differently in two ways.
 * These hooks make memory from cuMemAlloc and from the pools behave as the program expects. */
#include "alloc.h"

/* The first is what the driver says about an address. */

enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE = 9, RANGE_START = 11, RANGE_SIZE = 12, OF_POOL = 17 };
enum { DEVICE_MEMORY = 2, UNIFIED_MEMORY = 4 }; /* memory types */

struct allocation {
  struct range range;
  void *context, *pool;
};

static bool describe(uint64_t address, struct allocation *found) {
  LOCK_TABLE;
  struct mapping *mapping = mapping_at(address, 1);
  if (!mapping || mapping->origin == VIRTUAL) return false;
  *found = (struct allocation){{mapping->range.address, mapping->asked}, mapping->context, NULL};
  return mapping->origin != POOL || pool_describe(address, &found->range, &found->pool);
}

static void correct(void *value, int attribute, uint64_t address) {
  struct allocation found;
  if (attribute != CONTEXT && attribute != RANGE_START && attribute != RANGE_SIZE &&
      attribute != OF_POOL)
    return;
  if (!value || !describe(address, &found)) return;
  *(uint64_t *)value = attribute == CONTEXT       ? (uintptr_t)found.context
                       : attribute == RANGE_START ? found.range.address
                       : attribute == RANGE_SIZE  ? found.range.size
                                                  : (uintptr_t)found.pool;
}

DRIVER_HOOK(GATE_IT, cuPointerGetAttribute, (void *value, int attribute, uint64_t address)) {
  PASS_GATE(USES_MEMORY);
  int status = REAL(cuPointerGetAttribute)(value, attribute, address);
  if (!status) correct(value, attribute, address);
  return status;
}

DRIVER_HOOK(GATE_IT, cuPointerGetAttributes,
            (unsigned count, const int *attributes, void **values, uint64_t address)) {
  PASS_GATE(USES_MEMORY);
  int status = REAL(cuPointerGetAttributes)(count, attributes, values, address);
  for (unsigned i = 0; i < count && !status; i++) correct(values[i], attributes[i], address);
  return status;
}

DRIVER_HOOK(GATE_IT, cuMemGetAddressRange_v2, (uint64_t *start, size_t *size, uint64_t address)) {
  PASS_GATE(USES_MEMORY);
  int status = REAL(cuMemGetAddressRange_v2)(start, size, address);
  if (!status) correct(start, RANGE_START, address);
  if (!status) correct(size, RANGE_SIZE, address);
  return status;
}

/* The second is a copy between two GPUs without peer access, which the driver refuses for virtual
 * memory unless it is asked for as a peer copy. So when one is refused, we repeat it as that. */

struct side { /* one side of CUDA_MEMCPY2D */
  size_t x, y;
  int memory_type;
  void *host;
  uint64_t address;
  void *array;
  size_t pitch;
};

struct copy { /* CUDA_MEMCPY2D */
  struct side from, to;
  size_t width, height;
};

static struct copy one_row(uint64_t to, uint64_t from, size_t size) {
  struct side side = {.memory_type = DEVICE_MEMORY, .pitch = size};
  struct copy copy = {side, side, size, 1};
  copy.from.address = from;
  copy.to.address = to;
  return copy;
}

/* The ordinal of the GPU that has this side, or -1 if it is not GPU memory. */
static int gpu_of(struct side side, size_t width) {
  int type, device;
  if (side.memory_type != DEVICE_MEMORY && side.memory_type != UNIFIED_MEMORY) return -1;
  if (width > side.pitch || cu.cuPointerGetAttribute(&type, MEMORY_TYPE, side.address)) return -1;
  if (type != DEVICE_MEMORY || cu.cuPointerGetAttribute(&device, DEVICE, side.address)) return -1;
  return device;
}

static void *context_of(struct side side, int device) {
  void *context = NULL;
  hook_cuPointerGetAttribute(&context, CONTEXT, side.address);
  return context ?: primary_context(device);
}

static uint64_t row_at(struct side side, size_t row) {
  return side.address + (side.y + row) * side.pitch + side.x;
}

static int copy_on_legacy_stream(uint64_t to, void *to_context, uint64_t from, void *from_context,
                                 size_t size, void *no_stream) {
  return (void)no_stream, cu.cuMemcpyPeer(to, to_context, from, from_context, size);
}

static int copy_on_threads_stream(uint64_t to, void *to_context, uint64_t from, void *from_context,
                                  size_t size, void *no_stream) {
  return (void)no_stream, cu.cuMemcpyPeer_ptds(to, to_context, from, from_context, size);
}

static int repeat_as_peer_copy(struct copy copy, __typeof__(cu.cuMemcpyPeerAsync) call, void *stream) {
  int to = gpu_of(copy.to, copy.width), from = gpu_of(copy.from, copy.width), status = 0;
  if (to < 0 || from < 0 || to == from) return INVALID_VALUE;
  void *to_context = context_of(copy.to, to), *from_context = context_of(copy.from, from);
  note_peer_copy(to);
  note_peer_copy(from);
  for (size_t row = 0; row < copy.height && !status; row++)
    status = call(row_at(copy.to, row), to_context, row_at(copy.from, row), from_context, copy.width,
                  stream);
  return status;
}

/* A synchronous call has no stream, and ignores what we pass on in its place. */
#define COPY(name, peer_call, default_stream)                                                 \
  DRIVER_HOOK(GATE_IT, name, (uint64_t to, uint64_t from, size_t size, void *stream)) {       \
    PASS_GATE(USES_MEMORY);                                                                   \
    int status = REAL(name)(to, from, size, stream);                                          \
    if (status != INVALID_VALUE) return status;                                               \
    return repeat_as_peer_copy(one_row(to, from, size), peer_call, stream ?: default_stream); \
  }
#define COPY_2D(name, peer_call, default_stream)                            \
  DRIVER_HOOK(GATE_IT, name, (const struct copy *copy, void *stream)) {     \
    PASS_GATE(USES_MEMORY);                                                 \
    int status = REAL(name)(copy, stream);                                  \
    if (status != INVALID_VALUE || !copy) return status;                    \
    return repeat_as_peer_copy(*copy, peer_call, stream ?: default_stream); \
  }

#define COPIES(sync, async, peer_call, default_stream)                    \
  COPY(cuMemcpy##sync, peer_call, NULL)                                   \
  COPY(cuMemcpyDtoD_v2##sync, peer_call, NULL)                            \
  COPY_2D(cuMemcpy2D_v2##sync, peer_call, NULL)                           \
  COPY_2D(cuMemcpy2DUnaligned_v2##sync, peer_call, NULL)                  \
  COPY(cuMemcpyAsync##async, cu.cuMemcpyPeerAsync, default_stream)        \
  COPY(cuMemcpyDtoDAsync_v2##async, cu.cuMemcpyPeerAsync, default_stream) \
  COPY_2D(cuMemcpy2DAsync_v2##async, cu.cuMemcpyPeerAsync, default_stream)

COPIES(, , copy_on_legacy_stream, LEGACY_STREAM)
COPIES(_ptds, _ptsz, copy_on_threads_stream, THREADS_STREAM)
