/* Pinned memory, copies and the one kernel. Work is done only when someone waits for it, so code
 * that reuses a buffer too early, or forgets to wait, gets the wrong bytes. */
#include "simulated.h"

#include "checksum.h"

#define MACHINE_CODE "simulated machine code for rc_scan"

struct operation {
  struct operation *next;
  enum { UPLOAD, DOWNLOAD, SET, SCAN } kind;
  uint64_t device;
  size_t size;
  char *host, *flags;
  unsigned value;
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

static bool pinned(const char *start, size_t size, bool for_kernel) {
  struct pin *pin = pins;
  while (pin && (start < pin->start || start + size > pin->start + pin->size)) pin = pin->next;
  return pin && (pin->mapped || !for_kernel);
}

static void perform(const struct operation *op) {
  static const char zeros[HUGE_PAGE];
  if (op->kind < SET) return transfer(op->kind == UPLOAD, op->device, op->host, op->size);
  unsigned *chunk = malloc(HUGE_PAGE);
  for (size_t at = 0, i = 0; at < op->size; at += HUGE_PAGE, i++) {
    size_t size = op->size - at < HUGE_PAGE ? op->size - at : HUGE_PAGE;
    for (size_t word = 0; op->kind == SET && word < size / 4; word++) chunk[word] = op->value;
    transfer(op->kind == SET, op->device + at, chunk, size);
    if (op->kind == SET) continue;
    ((uint64_t *)op->host)[i] = rc_sum(chunk, HUGE_PAGE);
    op->flags[i] = memcmp(chunk, zeros, HUGE_PAGE) != 0;
  }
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
  REQUIRE(accessible(to, size) && pinned(from, size, false), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = UPLOAD, to, size, from});
}

EXPORT int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t size, struct stream *stream) {
  ENTER(true);
  REQUIRE(accessible(from, size) && pinned(to, size, false), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = DOWNLOAD, from, size, to});
}

EXPORT int cuMemsetD32Async(uint64_t to, unsigned value, size_t count, struct stream *stream) {
  ENTER(true);
  REQUIRE(accessible(to, 4 * count), INVALID_VALUE);
  return enqueue(stream, (struct operation){.kind = SET, to, 4 * count, .value = value});
}

static int copy(bool to_device, uint64_t device, const void *host, size_t size) {
  ENTER(true);
  REQUIRE(accessible(device, size), INVALID_VALUE);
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

EXPORT int cuLinkCreate_v2(unsigned options, int *names, void **values, bool **link) {
  ENTER(true);
  REQUIRE(!options && !names && !values, INVALID_VALUE);
  *link = calloc(1, sizeof **link);
  return 0;
}

EXPORT int cuLinkAddData_v2(bool *link, int type, const char *data, size_t size) {
  ENTER(true);
  REQUIRE(type == 1 && size && !data[size - 1] && strstr(data, ".entry rc_scan("), INVALID_IMAGE);
  *link = true;
  return 0;
}

EXPORT int cuLinkComplete(bool *link, const void **code, size_t *size) {
  ENTER(true);
  *code = MACHINE_CODE, *size = sizeof MACHINE_CODE;
  return *link ? 0 : INVALID_IMAGE;
}

EXPORT int cuLinkDestroy(bool *link) {
  free(link);
  return 0;
}

EXPORT int cuModuleLoadData(struct context **module, const char *image) {
  ENTER(true);
  *module = current;
  return strcmp(image, MACHINE_CODE) ? INVALID_IMAGE : 0;
}

EXPORT int cuModuleUnload(struct context *module) {
  ENTER(true);
  return module == current ? 0 : INVALID_VALUE;
}

EXPORT int cuModuleGetFunction(struct context **function, struct context *module, char *name) {
  ENTER(true);
  *function = module;
  return strcmp(name, "rc_scan") ? NOT_FOUND : 0;
}

EXPORT int cuLaunchKernel(struct context *function, unsigned blocks, unsigned grid_y,
                          unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                          unsigned shared, struct stream *stream, char ***arguments, void **extra) {
  ENTER(true);
  REQUIRE(function == current && blocks && threads == 512 && !shared && !extra, INVALID_VALUE);
  REQUIRE(grid_y * grid_z * block_y * block_z == 1, INVALID_VALUE);
  uint64_t memory = (uint64_t)*arguments[0];
  char *sums = *arguments[1], *used = *arguments[2];
  REQUIRE(accessible(memory, blocks * HUGE_PAGE), ILLEGAL_ADDRESS);
  REQUIRE(pinned(sums, 8 * blocks, true) && pinned(used, blocks, true), ILLEGAL_ADDRESS);
  return enqueue(stream, (struct operation){.kind = SCAN, memory, blocks * HUGE_PAGE, sums, used});
}
