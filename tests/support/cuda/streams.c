/* Pinned memory, copies and streams. Work is done only when someone waits for it, so code
 * that reuses a buffer too early, or forgets to wait, gets the wrong bytes. */
#include "simulated.h"

struct operation {
  struct operation *next;
  enum { UPLOAD, DOWNLOAD, SET, KERNEL } kind;
  uint64_t device;
  size_t size;
  char *host;
  unsigned value;
  struct launch launch;
};

static struct stream {
  struct stream *next;
  struct operation *first, *last;
  uint64_t queued, done;
} legacy, *streams = &legacy;

struct event {
  struct stream *stream;
  uint64_t position;
};

static struct pin {
  struct pin *next;
  char *start;
  size_t size;
  bool mapped; /* kernels may use the host's address */
} *pins;

bool pinned(const char *start, size_t size, bool for_kernel) {
  struct pin *pin = pins;
  while (pin && (start < pin->start || start + size > pin->start + pin->size)) pin = pin->next;
  return pin && (pin->mapped || !for_kernel);
}

static void perform(const struct operation *op) {
  if (op->kind == KERNEL) return op->launch.run(&op->launch);
  if (op->kind != SET) return transfer(op->kind == UPLOAD, op->device, op->host, op->size);
  unsigned *chunk = malloc(HUGE_PAGE);
  for (size_t word = 0; word < HUGE_PAGE / 4; word++) chunk[word] = op->value;
  for (size_t at = 0; at < op->size; at += HUGE_PAGE)
    transfer(true, op->device + at, chunk, op->size - at < HUGE_PAGE ? op->size - at : HUGE_PAGE);
  free(chunk);
}

static void run(struct stream *stream, uint64_t until) {
  for (struct operation *op; stream->done < until; stream->done++) {
    perform(op = stream->first);
    stream->first = op->next;
    free(op);
  }
}

void run_all_streams(void) {
  for (struct stream *stream = streams; stream; stream = stream->next) run(stream, stream->queued);
}

static int enqueue(struct stream *stream, struct operation operation) {
  struct operation *op = malloc(sizeof *op);
  *op = operation;
  if (!stream) stream = &legacy;
  if (stream->first) stream->last->next = op;
  else stream->first = op;
  stream->last = op, stream->queued++;
  return 0;
}

static int pin(char *start, size_t size, bool mapped) {
  REQUIRE(size && !pinned(start, 1, false), INVALID_VALUE);
  struct pin *new = malloc(sizeof *new);
  *new = (struct pin){pins, start, size, mapped};
  pins = new;
  return 0;
}

static int unpin(char *start) {
  struct pin **link = &pins, *found;
  while ((found = *link) && found->start != start) link = &found->next;
  REQUIRE(found, INVALID_VALUE);
  *link = found->next;
  free(found);
  return 0;
}

EXPORT int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) {
  ENTER(true);
  return flags > 3 ? INVALID_VALUE : pin(start, size, false);
}

EXPORT int cuMemHostUnregister(void *start) {
  ENTER(true);
  return unpin(start);
}

EXPORT int cuMemAllocHost_v2(void **start, size_t size) {
  ENTER(true);
  return pin(*start = memset(malloc(size), 0xA5, size), size, true);
}

EXPORT int cuMemFreeHost(void *start) {
  ENTER(true);
  REQUIRE(!unpin(start), INVALID_VALUE);
  free(start);
  return 0;
}

EXPORT int cuStreamCreate(struct stream **out, unsigned flags) {
  ENTER(true);
  REQUIRE(flags <= 1, INVALID_VALUE);
  *out = calloc(1, sizeof **out);
  (*out)->next = streams, streams = *out;
  return 0;
}

EXPORT int cuStreamSynchronize(struct stream *stream) {
  ENTER(true);
  if (!stream) stream = &legacy;
  run(stream, stream->queued);
  return 0;
}

EXPORT int cuStreamDestroy_v2(struct stream *stream) {
  ENTER(true);
  return stream ? 0 : INVALID_VALUE; /* as in CUDA, work that is under way goes on */
}

EXPORT int cuEventCreate(struct event **out, unsigned flags) {
  ENTER(true);
  REQUIRE(flags <= 3, INVALID_VALUE);
  *out = calloc(1, sizeof **out);
  return 0;
}

EXPORT int cuEventRecord(struct event *event, struct stream *stream) {
  ENTER(true);
  event->stream = stream ? stream : &legacy, event->position = event->stream->queued;
  return 0;
}

EXPORT int cuEventSynchronize(struct event *event) {
  ENTER(true);
  if (event->stream) run(event->stream, event->position);
  return 0;
}

EXPORT int cuEventDestroy_v2(struct event *event) {
  ENTER(true);
  free(event);
  return 0;
}

EXPORT int cuMemcpyHtoDAsync_v2(uint64_t to, void *from, size_t size, struct stream *stream) {
  ENTER(true);
  REQUIRE(writable(to, size) && pinned(from, size, false), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = UPLOAD, to, size, from});
}

EXPORT int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, struct stream *stream) {
  ENTER(true);
  REQUIRE(accessible(from, size) && pinned(to, size, false), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = DOWNLOAD, from, size, to});
}

EXPORT int cuMemsetD32Async(uint64_t to, unsigned value, size_t count, struct stream *stream) {
  ENTER(true);
  REQUIRE(writable(to, 4 * count), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = SET, to, 4 * count, .value = value});
}

static int copy(bool to_device, uint64_t device, const void *host, size_t size) {
  ENTER(true);
  REQUIRE((to_device ? writable : accessible)(device, size), INVALID_VALUE);
  run(&legacy, legacy.queued);
  transfer(to_device, device, (void *)host, size);
  return 0;
}

EXPORT int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
  return copy(true, to, from, size);
}

EXPORT int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
  return copy(false, from, to, size);
}

int enqueue_kernel(struct stream *stream, struct launch launch) {
  return enqueue(stream, (struct operation){.kind = KERNEL, .launch = launch});
}
