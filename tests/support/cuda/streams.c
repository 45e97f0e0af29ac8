/* Pinned memory, copies and streams. Work is done only when someone waits for it, so code
 * that reuses a buffer too early, or forgets to wait, gets the wrong bytes. */
#include "simulated.h"

struct operation {
  struct operation *next;
  enum { UPLOAD, DOWNLOAD, SET, KERNEL, COPY, WAIT, COLLECTIVE } kind;
  uint64_t device;
  size_t size;
  char *host;
  unsigned value;
  struct launch launch;
  struct collective collective; /* only a graph has these */
  uint64_t source;
  struct event {
    struct stream *stream;
    uint64_t position;
  } event;
};

static struct stream {
  struct stream *next;
  struct operation *first, *last;
  uint64_t queued, done;
  struct stream *graph; /* while it is being captured, its operations go there */
  bool is_broken;       /* its capture was invalidated */
} legacy, *streams = &legacy;

static struct stream *new_stream(void) {
  struct stream *stream = calloc(1, sizeof *stream);
  stream->next = streams;
  return streams = stream;
}

/* NULL and 1 are the legacy stream, and 2 is the thread's own. */
static struct stream *named(struct stream *stream) {
  static __thread struct stream *own;
  if ((uintptr_t)stream == 2) return own ?: (own = new_stream());
  return (uintptr_t)stream < 2 ? &legacy : stream;
}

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

static void run(struct stream *stream, uint64_t until);

static void perform(const struct operation *op) {
  if (op->kind == WAIT) return run(op->event.stream, op->event.position);
  if (op->kind == COPY) {
    void *data = malloc(op->size);
    transfer(false, op->source, data, op->size), transfer(true, op->device, data, op->size);
    return free(data);
  }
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
  op->next = NULL;
  stream = named(stream)->graph ?: named(stream);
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
  *out = new_stream();
  return 0;
}

EXPORT int cuStreamSynchronize(struct stream *stream) {
  ENTER(true);
  stream = named(stream);
  REQUIRE(!stream->graph, (stream->is_broken = true, CAPTURE_UNSUPPORTED));
  run(stream, stream->queued);
  return 0;
}

EXPORT int cuStreamQuery(struct stream *stream) {
  if (process.state == CHECKPOINTED) abort(); /* the real driver's lock does not stop this call */
  ENTER(true);
  REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED);
  return named(stream)->done < named(stream)->queued ? NOT_READY : 0;
}

EXPORT int cuStreamGetId(struct stream *stream, uint64_t *id) {
  ENTER(true);
  return *id = (uintptr_t)named(stream), 0;
}

/* A stream here belongs to whichever context is current. */
EXPORT int cuStreamGetCtx(struct stream *stream, struct context **context) {
  ENTER(true);
  return *context = current, 0;
}

EXPORT int cuStreamGetDevice(struct stream *stream, int *ordinal) {
  ENTER(true);
  return *ordinal = current - process.contexts, 0;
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
  REQUIRE(!named(stream)->graph, NOT_SUPPORTED);
  event->stream = named(stream), event->position = event->stream->queued;
  return 0;
}

EXPORT int cuEventSynchronize(struct event *event) {
  ENTER(false);
  if (event->stream) run(event->stream, event->position);
  return 0;
}

EXPORT int cuEventQuery(struct event *event) {
  ENTER(false);
  REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED);
  return event->stream && event->stream->done < event->position ? NOT_READY : 0;
}

EXPORT int cuStreamWaitEvent(struct stream *stream, struct event *event, unsigned flags) {
  ENTER(true);
  return event->stream ? enqueue(stream, (struct operation){.kind = WAIT, .event = *event}) : 0;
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

EXPORT int cuMemcpyHtoD_v99(uint64_t to, const void *from, size_t size) {
  return copy(true, to, from, size);
}

EXPORT int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t size) {
  return copy(false, from, to, size);
}

int enqueue_kernel(struct stream *stream, struct launch launch) {
  return enqueue(stream, (struct operation){.kind = KERNEL, .launch = launch});
}

int enqueue_copy(struct stream *stream, uint64_t to, uint64_t from, size_t size) {
  return enqueue(stream, (struct operation){.kind = COPY, to, size, .source = from});
}

/* A CUDA graph is a stream that never runs. Launching it copies its operations to another. */

bool is_captured(struct stream *stream) { return named(stream)->graph; }

/* For a call that no capture survives. Returns whether there was one. */
bool break_captures(void) {
  for (struct stream *it = streams; it && process.captures; it = it->next) it->is_broken = it->graph;
  return process.captures;
}

EXPORT int cuStreamBeginCapture_v2(struct stream *stream, int mode) {
  ENTER(true);
  REQUIRE(named(stream) != &legacy && !is_captured(stream), CAPTURE_UNSUPPORTED);
  named(stream)->graph = calloc(1, sizeof *stream);
  named(stream)->is_broken = false;
  process.captures++;
  return 0;
}

EXPORT int cuStreamEndCapture(struct stream *stream, struct stream **graph) {
  ENTER(true);
  REQUIRE(*graph = named(stream)->graph, ILLEGAL_STATE);
  named(stream)->graph = NULL;
  process.captures--;
  return named(stream)->is_broken ? CAPTURE_INVALIDATED : 0;
}

EXPORT int cuStreamIsCapturing(struct stream *stream, int *status) {
  ENTER(true);
  return *status = is_captured(stream), 0;
}

EXPORT int cuGraphInstantiateWithFlags(struct stream **out, struct stream *graph, uint64_t flags) {
  ENTER(true);
  return *out = graph, 0;
}

int capture_collective(struct stream *stream, struct collective collective) {
  ENTER(true);
  return enqueue(stream, (struct operation){.kind = COLLECTIVE, .collective = collective});
}

static int replay(const struct operation *op, struct stream *stream) {
  if (op->kind == COLLECTIVE) return run_collective(stream, &op->collective);
  ENTER(true);
  return enqueue(stream, *op);
}

EXPORT int cuGraphLaunch(struct stream *graph, struct stream *stream) {
  int status = 0;
  for (struct operation *op = graph->first; op && !status; op = op->next) status = replay(op, stream);
  return status;
}

EXPORT int cuGraphDestroy(struct stream *graph) { return 0; }

EXPORT int cuGraphExecDestroy(struct stream *graph) { return 0; }
