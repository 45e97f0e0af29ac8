/* Stream-ordered allocation. A pool keeps no memory that is not in use. */
#include "simulated.h"

enum { RELEASE_THRESHOLD = 4 }; /* the attributes after it are all sizes */

static struct pool {
  uint64_t threshold;
  int access[MAX_GPUS];
} default_pools[MAX_GPUS], of_graphs;

static uint64_t size_of(const struct pool *pool) {
  uint64_t size = 0;
  for (struct mapping *m = process.mappings; m; m = m->next) size += m->pool == pool ? m->size : 0;
  return size;
}

EXPORT int cuDeviceGetDefaultMemPool(struct pool **out, int ordinal) {
  ENTER(false);
  REQUIRE(ordinal >= 0 && ordinal < process.count, INVALID_DEVICE);
  *out = &default_pools[ordinal];
  return 0;
}

EXPORT int cuDeviceGetMemPool(struct pool **out, int ordinal) {
  return cuDeviceGetDefaultMemPool(out, ordinal);
}

EXPORT int cuMemPoolCreate(struct pool **out, const void *properties) {
  ENTER(false);
  *out = calloc(1, sizeof **out);
  return 0;
}

EXPORT int cuMemPoolDestroy(struct pool *pool) { return 0; }

EXPORT int cuMemPoolTrimTo(struct pool *pool, size_t kept) { return 0; }

EXPORT int cuMemPoolSetAttribute(struct pool *pool, int attribute, uint64_t *value) {
  if (attribute == RELEASE_THRESHOLD) pool->threshold = *value;
  return 0;
}

EXPORT int cuMemPoolGetAttribute(struct pool *pool, int attribute, uint64_t *value) {
  ENTER(false);
  *value = attribute == RELEASE_THRESHOLD ? pool->threshold : size_of(pool);
  return 0;
}

EXPORT int cuMemPoolSetAccess(struct pool *pool, const struct cu_access *access, size_t count) {
  for (; count--; access++) pool->access[access->device] = access->flags;
  return 0;
}

EXPORT int cuMemPoolGetAccess(int *flags, struct pool *pool, const struct cu_access *location) {
  return *flags = pool->access[location->device], 0;
}

EXPORT int cuDeviceGetGraphMemAttribute(int ordinal, int attribute, uint64_t *value) {
  ENTER(false);
  return *value = size_of(&of_graphs), 0;
}

/* A graph's memory is never freed here, so the small allocations of one thread's graphs share it. */
EXPORT int cuMemAllocFromPoolAsync(uint64_t *out, size_t size, struct pool *pool,
                                   struct stream *stream) {
  static __thread uint64_t of_last_graph;
  ENTER(true);
  if (is_captured(stream) && of_last_graph && size <= HUGE_PAGE) return *out = of_last_graph, 0;
  int status = allocate(current - process.contexts, size, out);
  if (status) return status;
  process.mappings->pool = is_captured(stream) ? &of_graphs : pool;
  if (is_captured(stream)) of_last_graph = *out;
  return 0;
}

EXPORT int cuMemAllocAsync(uint64_t *out, size_t size, struct stream *stream) {
  REQUIRE(current, INVALID_CONTEXT);
  return cuMemAllocFromPoolAsync(out, size, &default_pools[current - process.contexts], stream);
}

/* A graph keeps its memory for its next launch. */
EXPORT int cuMemFreeAsync(uint64_t address, struct stream *stream) {
  ENTER(true);
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m, INVALID_VALUE);
  if (is_captured(stream)) return m->pool == &of_graphs ? 0 : INVALID_VALUE;
  return release(address);
}

EXPORT int cuMemAllocAsync_ptsz(uint64_t *out, size_t size, struct stream *stream) {
  return cuMemAllocAsync(out, size, stream ?: (void *)2);
}

EXPORT int cuMemFreeAsync_ptsz(uint64_t address, struct stream *stream) {
  return cuMemFreeAsync(address, stream ?: (void *)2);
}
