/* Stream-ordered allocation: cuMemAllocAsync and its pools.
 *
 * The driver's pools cannot give up their memory and keep their addresses, so we serve large
 * requests from "segments" of our own. The program still has the driver's handle for each pool,
 * which serves the small requests. Memory that a CUDA graph allocates belongs to the graph, and
 * is left too.
 *
 * A segment is divided into "spans". A freed span is "pending" until its stream has reached the
 * free. That stream may use it again at once, and others only after that. To keep a free cheap,
 * we record an event in the stream only when another one needs memory. */
#include "alloc.h"

#define SMALLEST ((size_t)1 << 20)
#define SMALLEST_SEGMENT ((size_t)32 << 20) /* as in the driver's pools */
enum { ALIGNMENT = 512, DISABLE_TIMING = 2 };
enum { RELEASE_THRESHOLD = 4, RESERVED_NOW, RESERVED_HIGH, USED_NOW, USED_HIGH }; /* attributes */

/* A stream that has pending spans. Its frees are numbered from 1. */
struct queue {
  LIST_ENTRY(queue) link;
  uint64_t id;
  void *context, *event;
  void *stream;      /* NULL if it was destroyed, or if only its own thread can use it */
  uint64_t freed;    /* the number of its last free */
  uint64_t recorded; /* and of the last one before `event` */
  uint64_t done;     /* and of the last one that the GPU is known to have reached */
};

struct span {
  struct range range;
  LIST_ENTRY(span) link;       /* among the pool's free spans */
  struct span *before, *after; /* in its segment */
  struct pool *pool;
  size_t asked;        /* 0 if it is free */
  struct queue *queue; /* if it is pending */
  uint64_t number;     /* of its free in that queue */
  uint64_t stream_id;  /* of the stream that has allocated it */
};

struct pool {
  LIST_ENTRY(pool) link;
  LIST_HEAD(, span) free_spans;
  void *handle; /* NULL once the program has destroyed it */
  int device;
  struct access access;
  uint64_t threshold, reserved, reserved_high, used, used_high;
};

struct pool_properties { /* the start of CUmemPoolProps */
  int type, handle_types, location_type, device;
  void *win32;
  size_t most_bytes;
  unsigned short usage;
};

static LIST_HEAD(, pool) pools;
static LIST_HEAD(, queue) queues;
static void *used_spans;         /* a tree, by address */
static _Atomic bool has_surplus; /* a pool may be able to give memory back */

static void forget_parent(void) {
  LIST_INIT(&pools);
  LIST_INIT(&queues);
  used_spans = NULL;
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

static struct pool *find_pool(void *handle) {
  struct pool *pool;
  LIST_FOREACH(pool, &pools, link)
    if (pool->handle == handle && handle) break;
  return pool;
}

static struct pool *add_pool(void *handle, int device) {
  struct pool *pool = new_zeroed(sizeof *pool);
  int count = 0;
  pool->handle = handle;
  pool->device = device;
  cu.cuMemPoolGetAttribute(handle, RELEASE_THRESHOLD, &pool->threshold);
  cu.cuDeviceGetCount(&count);
  for (struct cu_access peer = {CU_ON_DEVICE, 0, 0}; peer.device < count; peer.device++)
    if (!cu.cuMemPoolGetAccess(&peer.flags, handle, &peer)) access_change(&pool->access, &peer, 1);
  LIST_INSERT_HEAD(&pools, pool, link);
  return pool;
}

/* The pool for an allocation, or NULL if we do not serve it. */
static struct pool *pool_for(void *handle, void *stream) {
  int device;
  void *default_pool;
  if (cu.cuStreamGetDevice(stream, &device) || device >= MAX_DEVICES) return NULL;
  if (!handle && cu.cuDeviceGetMemPool(&handle, device)) return NULL;
  struct pool *pool = find_pool(handle);
  if (pool || cu.cuDeviceGetDefaultMemPool(&default_pool, device)) return pool;
  return handle == default_pool ? add_pool(handle, device) : NULL;
}

/* Join a free span with the one after it, unless that is in use or waits for another stream. */
static bool join_with_next(struct span *span) {
  struct span *next = span->after;
  if (span->asked || !next || next->asked) return false;
  if (span->queue && next->queue && span->queue != next->queue) return false;
  if (next->queue && (!span->queue || next->number > span->number)) {
    span->queue = next->queue;
    span->number = next->number;
  }
  span->range.size += next->range.size;
  if ((span->after = next->after)) span->after->before = span;
  LIST_REMOVE(next, link);
  free(next);
  return true;
}

/* The span is pending until the queue's last free. */
static void free_span(struct span *span, struct queue *queue) {
  struct pool *pool = span->pool;
  remove_range(&used_spans, &span->range);
  pool->used -= span->asked;
  span->asked = 0;
  span->queue = queue;
  span->number = queue ? queue->freed : 0;
  LIST_INSERT_HEAD(&pool->free_spans, span, link);
  join_with_next(span);
  if (span->before) join_with_next(span->before);
  if (pool->reserved > pool->threshold) has_surplus = true;
}

/* The GPU has reached the queue's frees up to this one. After the last, the queue is forgotten. */
static void mark_done(struct queue *queue, uint64_t number) {
  struct pool *pool;
  struct span *span;
  LIST_FOREACH(pool, &pools, link) {
    LIST_FOREACH(span, &pool->free_spans, link)
      if (span->queue == queue && span->number <= number) span->queue = NULL;
    LIST_FOREACH(span, &pool->free_spans, link)
      while (join_with_next(span)) continue;
  }
  queue->done = number;
  if (queue->done < queue->freed) return;
  if (queue->event) cu.cuEventDestroy_v2(queue->event);
  LIST_REMOVE(queue, link);
  free(queue);
}

static void record(struct queue *queue, void *stream) {
  void *context = queue->context;
  if (cu.cuCtxPushCurrent_v2(context)) return;
  if (!queue->event && cu.cuEventCreate(&queue->event, DISABLE_TIMING)) queue->event = NULL;
  if (queue->event && !cu.cuEventRecord(queue->event, stream)) queue->recorded = queue->freed;
  cu.cuCtxPopCurrent_v2(&context);
}

static bool is_idle(const struct queue *queue) {
  void *context = queue->context; /* it says which legacy stream is meant */
  if (!queue->stream || cu.cuCtxPushCurrent_v2(context)) return false;
  int status = cu.cuStreamQuery(queue->stream);
  cu.cuCtxPopCurrent_v2(&context);
  return !status;
}

/* Learn which frees the GPU has reached, or wait for all. The caller has excluded graph
 * captures. */
static void update_queues(bool waits) {
  for (struct queue *queue = LIST_FIRST(&queues), *next; queue; queue = next) {
    next = LIST_NEXT(queue, link);
    if (is_idle(queue)) {
      mark_done(queue, queue->freed);
      continue;
    }
    if (queue->stream && (waits || queue->recorded <= queue->done)) record(queue, queue->stream);
    if (queue->recorded <= queue->done) continue;
    if (!(waits ? cu.cuEventSynchronize : cu.cuEventQuery)(queue->event))
      mark_done(queue, queue->recorded);
  }
}

/* Give up segments that nothing uses, while the pool has more than `limit` and keeps `kept`. */
static bool shrink(struct pool *pool, uint64_t limit, uint64_t kept) {
  uint64_t before = pool->reserved;
  for (struct span *span = LIST_FIRST(&pool->free_spans), *next; span; span = next) {
    next = LIST_NEXT(span, link);
    if (span->queue || span->before || span->after) continue;
    if (pool->reserved <= limit || pool->reserved - span->range.size < kept) continue;
    pool->reserved -= span->range.size;
    mapping_free(mapping_at(span->range.address, 1));
    LIST_REMOVE(span, link);
    free(span);
  }
  return pool->reserved < before;
}

bool pools_release_unused(void) {
  struct pool *pool;
  bool has_freed = false;
  if (LIST_EMPTY(&pools) || !captures_exclude()) return false;
  update_queues(true);
  LIST_FOREACH(pool, &pools, link) has_freed |= shrink(pool, 0, 0);
  captures_allow();
  return has_freed;
}

/* The smallest free span that is large enough, and that the stream with this id may use. */
static struct span *best_span(struct pool *pool, size_t size, uint64_t stream_id) {
  struct span *span, *best = NULL;
  LIST_FOREACH(span, &pool->free_spans, link)
    if (span->range.size >= size && (!span->queue || span->queue->id == stream_id) &&
        (!best || span->range.size < best->range.size))
      best = span;
  return best;
}

static struct span *add_segment(struct pool *pool, size_t size) {
  size = size < SMALLEST_SEGMENT ? SMALLEST_SEGMENT : rounded_up(size, HUGE_PAGE);
  struct mapping *mapping = memory_allocate(size, pool->device, POOL, pool->access);
  if (!mapping) return NULL;
  struct span *span = new_zeroed(sizeof *span);
  span->range = mapping->range;
  span->pool = pool;
  LIST_INSERT_HEAD(&pool->free_spans, span, link);
  pool->reserved += size;
  if (pool->reserved > pool->reserved_high) pool->reserved_high = pool->reserved;
  return span;
}

static struct span *find_room(struct pool *pool, size_t size, uint64_t stream_id) {
  struct span *span = best_span(pool, size, stream_id);
  if (!span && !LIST_EMPTY(&queues) && captures_exclude()) {
    update_queues(false);
    captures_allow();
    span = best_span(pool, size, stream_id);
  }
  if (span || (span = add_segment(pool, size))) return span;
  pools_release_unused();
  return best_span(pool, size, stream_id) ?: add_segment(pool, size);
}

static void use_span(struct span *span, size_t size, size_t asked) {
  struct pool *pool = span->pool;
  if (span->range.size - size >= SMALLEST) {
    struct span *rest = memcpy(new_zeroed(sizeof *rest), span, sizeof *rest);
    rest->range = (struct range){span->range.address + size, span->range.size - size};
    rest->before = span;
    if (rest->after) rest->after->before = rest;
    span->after = rest;
    span->range.size = size;
    LIST_INSERT_HEAD(&pool->free_spans, rest, link);
  }
  LIST_REMOVE(span, link);
  span->asked = asked;
  span->queue = NULL;
  add_range(&used_spans, &span->range);
  pool->used += asked;
  if (pool->used > pool->used_high) pool->used_high = pool->used;
}

/* It is true after an error too, so that the driver gets the call and reports that. */
static bool is_captured(void *stream) {
  int capture_status;
  return cu.cuStreamIsCapturing(stream, &capture_status) || capture_status;
}

static bool allocate(uint64_t *out, size_t asked, void *handle, void *stream) {
  uint64_t stream_id, size = rounded_up(asked, ALIGNMENT);
  if (!out || !load_driver() || asked >> 60 || !takes_memory() || is_captured(stream)) return false;
  LOCK_TABLE;
  struct pool *pool = pool_for(handle, stream); /* for a small request too, to count its bytes */
  if (!pool || size < SMALLEST || cu.cuStreamGetId(stream, &stream_id)) return false;
  struct span *span = find_room(pool, size, stream_id);
  if (!span) return false;
  use_span(span, size, asked);
  span->stream_id = stream_id;
  *out = span->range.address;
  return true;
}

static struct queue *find_queue(uint64_t id) {
  struct queue *queue;
  LIST_FOREACH(queue, &queues, link)
    if (queue->id == id) break;
  return queue;
}

static int free_in_order(struct span *span, void *stream) {
  uint64_t id;
  void *context;
  int status = cu.cuStreamGetId(stream, &id) ?: cu.cuStreamGetCtx(stream, &context);
  if (status) return status;
  struct queue *queue = find_queue(id);
  if (!queue) {
    queue = new_zeroed(sizeof *queue);
    queue->id = id;
    queue->context = context;
    queue->stream = stream == THREADS_STREAM ? NULL : stream;
    LIST_INSERT_HEAD(&queues, queue, link);
  }
  queue->freed++;
  free_span(span, queue);
  if (!queue->stream) record(queue, stream);
  return 0;
}

/* As in the driver, a graph can free only what a graph has allocated. */
static int free_async(uint64_t address, void *stream, bool *is_ours) {
  {
    LOCK_TABLE;
    struct mapping *mapping = mapping_at(address, 1);
    if (!(*is_ours = mapping && mapping->origin != VIRTUAL)) return left_remove(address), 0;
    if (is_captured(stream)) return INVALID_VALUE;
    struct span *span = find_range(&used_spans, address, 1);
    if (span && span->range.address == address) return free_in_order(span, stream);
  }
  return free_pointer(address, is_ours);
}

/* The program's work on the span has ended, but not always that of the span's previous user. */
bool pool_free_now(uint64_t address) {
  struct span *span = find_range(&used_spans, address, 1);
  if (!span || span->range.address != address) return false;
  free_span(span, find_queue(span->stream_id));
  return true;
}

bool pool_describe(uint64_t address, struct range *allocation, void **pool) {
  struct span *span = find_range(&used_spans, address, 1);
  if (!span) return false;
  *allocation = (struct range){span->range.address, span->asked};
  *pool = span->pool->handle;
  return true;
}

/* The context has ended, and with it its work and its events. */
void pools_forget_context(void *context) {
  for (struct queue *queue = LIST_FIRST(&queues), *next; queue; queue = next) {
    next = LIST_NEXT(queue, link);
    if (queue->context != context) continue;
    queue->event = NULL;
    mark_done(queue, queue->freed);
  }
}

uint64_t pools_left_to_driver(void) {
  struct pool *pool;
  uint64_t total = 0, size;
  LIST_FOREACH(pool, &pools, link)
    if (pool->handle && !cu.cuMemPoolGetAttribute(pool->handle, RESERVED_NOW, &size)) total += size;
  return total;
}

/* A pool gives back what it has beyond its release threshold whenever the program synchronises. */
static int synchronised(int status) {
  struct pool *pool;
  if (status || !has_surplus) return status;
  LOCK_TABLE;
  if (!captures_exclude()) return 0;
  update_queues(false);
  LIST_FOREACH(pool, &pools, link) shrink(pool, pool->threshold, 0);
  has_surplus = !LIST_EMPTY(&queues);
  captures_allow();
  return 0;
}

/* `object` is a stream, an event or a context. cuCtxSynchronize has none, and ignores it. */
#define SYNCHRONISE(name)                      \
  DRIVER_HOOK(GATE_IT, name, (void *object)) { \
    PASS_GATE(USES_MEMORY);                    \
    return synchronised(REAL(name)(object));   \
  }

#define STREAM_HOOKS(suffix, default_stream)                                                        \
  DRIVER_HOOK(TAKE_NOTHING, cuMemAllocAsync##suffix, (uint64_t *out, size_t size, void *stream)) {  \
    PASS_GATE(USES_MEMORY);                                                                         \
    if (allocate(out, size, NULL, stream ?: default_stream)) return 0;                              \
    return REAL(cuMemAllocAsync##suffix)(out, size, stream);                                        \
  }                                                                                                 \
  DRIVER_HOOK(TAKE_NOTHING, cuMemAllocFromPoolAsync##suffix,                                        \
              (uint64_t *out, size_t size, void *pool, void *stream)) {                             \
    PASS_GATE(USES_MEMORY);                                                                         \
    if (pool && allocate(out, size, pool, stream ?: default_stream)) return 0;                      \
    return REAL(cuMemAllocFromPoolAsync##suffix)(out, size, pool, stream);                          \
  }                                                                                                 \
  DRIVER_HOOK(TAKE_NOTHING, cuMemFreeAsync##suffix, (uint64_t address, void *stream)) {             \
    PASS_GATE(USES_MEMORY);                                                                         \
    bool is_ours;                                                                                   \
    int status = free_async(address, stream ?: default_stream, &is_ours);                           \
    return is_ours ? status : REAL(cuMemFreeAsync##suffix)(address, stream);                        \
  }                                                                                                 \
  SYNCHRONISE(cuStreamSynchronize##suffix)

STREAM_HOOKS(, LEGACY_STREAM)
STREAM_HOOKS(_ptsz, THREADS_STREAM)
SYNCHRONISE(cuEventSynchronize)
SYNCHRONISE(cuCtxSynchronize)
SYNCHRONISE(cuCtxSynchronize_v2)

/* A destroyed stream finishes its work, but we can no longer ask it how far it has got. */
static void before_destroying(void *stream) {
  struct queue *queue;
  LOCK_TABLE;
  LIST_FOREACH(queue, &queues, link) {
    if (queue->stream != stream || !stream || stream == LEGACY_STREAM) continue;
    record(queue, stream);
    queue->stream = NULL;
  }
}

#define DESTROY_STREAM(name)                        \
  DRIVER_HOOK(TAKE_NOTHING, name, (void *stream)) { \
    PASS_GATE(USES_MEMORY);                         \
    before_destroying(stream);                      \
    int status = REAL(name)(stream);                \
    if (!status) captures_end(stream);              \
    return status;                                  \
  }
DESTROY_STREAM(cuStreamDestroy)
DESTROY_STREAM(cuStreamDestroy_v2)

/* We serve only an ordinary pool: on a GPU, not for other processes, and with no limit. */
DRIVER_HOOK(IGNORE_IT, cuMemPoolCreate, (void **out, const struct pool_properties *wanted)) {
  PASS_GATE(USES_MEMORY);
  int status = REAL(cuMemPoolCreate)(out, wanted);
  LOCK_TABLE;
  if (!status && wanted->type == CU_PINNED && wanted->location_type == CU_ON_DEVICE &&
      wanted->device < MAX_DEVICES && !wanted->handle_types && !wanted->most_bytes && !wanted->usage)
    add_pool(*out, wanted->device);
  return status;
}

/* Defines a hook that makes the real call, and then `action` if `pool` is one that we serve. */
#define POOL_HOOK(name, parameters, arguments, action) \
  DRIVER_HOOK(TAKE_NOTHING, name, parameters) {        \
    PASS_GATE(USES_MEMORY);                            \
    LOCK_TABLE;                                        \
    int status = REAL(name) arguments;                 \
    struct pool *pool = find_pool(handle);             \
    if (!status && pool) action;                       \
    return status;                                     \
  }

static void trim(struct pool *pool, size_t kept) {
  if (!captures_exclude()) return;
  update_queues(false);
  shrink(pool, kept, kept);
  captures_allow();
}

/* Its allocations stay valid until they are freed. */
static void destroy(struct pool *pool) {
  pool->handle = NULL;
  pool->threshold = 0;
  has_surplus = true;
  trim(pool, 0);
}

static void set_attribute(struct pool *pool, int attribute, const uint64_t *value) {
  if (attribute == RESERVED_HIGH) pool->reserved_high = pool->reserved;
  if (attribute == USED_HIGH) pool->used_high = pool->used;
  if (attribute != RELEASE_THRESHOLD) return;
  pool->threshold = *value;
  if (pool->reserved > pool->threshold) has_surplus = true;
}

static void add_to_attribute(const struct pool *pool, int attribute, uint64_t *value) {
  if (attribute == RESERVED_NOW) *value += pool->reserved;
  if (attribute == RESERVED_HIGH) *value += pool->reserved_high;
  if (attribute == USED_NOW) *value += pool->used;
  if (attribute == USED_HIGH) *value += pool->used_high;
}

static void set_access(struct pool *pool, const struct cu_access *changes, size_t count) {
  struct memory *memory;
  struct span *span;
  access_change(&pool->access, changes, count);
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *segment = LIST_FIRST(&memory->mappings);
    if (!segment || segment->origin != POOL) continue;
    struct range range = segment->range;
    if (!(span = find_range(&used_spans, range.address, range.size)))
      LIST_FOREACH(span, &pool->free_spans, link)
        if (span->range.address == range.address) break;
    if (span && span->pool == pool && !cu.cuMemSetAccess(range.address, range.size, changes, count))
      access_change(&segment->access, changes, count);
  }
}

POOL_HOOK(cuMemPoolDestroy, (void *handle), (handle), destroy(pool))
POOL_HOOK(cuMemPoolTrimTo, (void *handle, size_t kept), (handle, kept), trim(pool, kept))
POOL_HOOK(cuMemPoolSetAttribute, (void *handle, int attribute, void *value),
          (handle, attribute, value), set_attribute(pool, attribute, value))
POOL_HOOK(cuMemPoolGetAttribute, (void *handle, int attribute, void *value),
          (handle, attribute, value), add_to_attribute(pool, attribute, value))
POOL_HOOK(cuMemPoolSetAccess, (void *handle, const struct cu_access *changes, size_t count),
          (handle, changes, count), set_access(pool, changes, count))
