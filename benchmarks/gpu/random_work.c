/* random_work THREADS: each thread allocates, frees, launches and replays CUDA graphs at random, and
 * checks what its buffers contain. It knows nothing of ray-ckpt, and needs only the driver.
 *
 * For each line of input, it waits until every thread has checked all its buffers again, and prints
 * how many steps they have taken. Any error or wrong value ends it with status 1. */
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef uint64_t word;

#define MIB ((size_t)1 << 20)
#define BLOCK 4096 /* the bytes that one block of the kernel changes */
#define BUFFERS 6
#define MOST_THREADS 16

static const char KERNEL[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry add_to_words(.param .u64 words, .param .u64 number) {\n"
    "  .reg .u32 block, thread, index;\n"
    "  .reg .u64 address, added, value;\n"
    "  ld.param.u64 address, [words];\n"
    "  ld.param.u64 added, [number];\n"
    "  mov.u32 block, %ctaid.x;\n"
    "  mov.u32 thread, %tid.x;\n"
    "  mad.lo.u32 index, block, 512, thread;\n"
    "  mad.wide.u32 address, index, 8, address;\n"
    "  ld.u64 value, [address];\n"
    "  add.u64 value, value, added;\n"
    "  st.u64 [address], value;\n"
    "  ret;\n"
    "}\n";

/* Calls one of the driver's functions, all of whose arguments are words here. */
#define CALL(name, ...)                                   \
  do {                                                    \
    int name();                                           \
    int status = name(__VA_ARGS__);                       \
    if (status) {                                         \
      fprintf(stderr, #name " failed with %d\n", status); \
      _exit(1);                                           \
    }                                                     \
  } while (0)

enum kind { SMALL, PLAIN, STREAM_ORDERED, VIRTUAL, MAPPED_TWICE, KINDS };

struct buffer {
  enum kind kind;
  word address, handle;
  size_t size;
  word value; /* of each of its words, once the stream is idle */
  void *graph;
  word added_by_graph;
};

static struct worker {
  unsigned seed;
  void *stream, *other_stream, *event;
  word *pinned;
  struct buffer buffers[BUFFERS];
  _Atomic long steps, checks;
} workers[MOST_THREADS];

static void *context, *kernel;

static unsigned below(struct worker *worker, unsigned limit) { return rand_r(&worker->seed) % limit; }

static void add(void *stream, word address, size_t size, word number) {
  void *arguments[] = {&address, &number};
  CALL(cuLaunchKernel, kernel, size / BLOCK, 1l, 1l, 512l, 1l, 1l, 0l, stream, arguments, NULL);
}

static void map(struct buffer *buffer, word address) {
  const int access[] = {1, 0, 3}; /* device 0 may read and write */
  CALL(cuMemMap, address, buffer->size, 0l, buffer->handle, 0l);
  CALL(cuMemSetAccess, address, buffer->size, access, 1l);
}

static void allocate(struct worker *worker, struct buffer *buffer) {
  const int properties[8] = {1, 0, 1, 0}; /* pinned memory on device 0 */
  enum kind kind = below(worker, KINDS);
  size_t size = kind == SMALL ? 16 * BLOCK : (1 + below(worker, 2)) * 2 * MIB;
  if (kind == PLAIN || kind == STREAM_ORDERED) size += below(worker, 64) * BLOCK;
  *buffer = (struct buffer){kind, .size = size};
  if (kind == SMALL || kind == PLAIN) CALL(cuMemAlloc_v2, &buffer->address, size);
  if (kind == STREAM_ORDERED) CALL(cuMemAllocAsync, &buffer->address, size, worker->stream);
  if (kind >= VIRTUAL) {
    CALL(cuMemCreate, &buffer->handle, size, properties, 0l);
    CALL(cuMemAddressReserve, &buffer->address, 2 * size, 0l, 0l, 0l);
    map(buffer, buffer->address);
  }
  if (kind == MAPPED_TWICE) {
    map(buffer, buffer->address + size);
    CALL(cuMemRelease, buffer->handle);
  }
  word half = rand_r(&worker->seed);
  CALL(cuMemsetD32Async, buffer->address, half, size / 4, worker->stream);
  buffer->value = half << 32 | half;
}

/* The other stream still writes to stream-ordered memory when that is freed, which would show in
 * any buffer that got the memory too early. */
static void release(struct worker *worker, struct buffer *buffer) {
  if (buffer->graph) CALL(cuGraphExecDestroy, buffer->graph);
  if (buffer->kind == STREAM_ORDERED) {
    void *stream = below(worker, 2) ? worker->stream : worker->other_stream;
    CALL(cuEventRecord, worker->event, worker->stream);
    CALL(cuStreamWaitEvent, stream, worker->event, 0l);
    add(stream, buffer->address, buffer->size, 1);
    CALL(cuMemFreeAsync, buffer->address, stream);
    return;
  }
  if (buffer->kind < VIRTUAL) {
    CALL(cuMemFree_v2, buffer->address);
    return;
  }
  CALL(cuStreamSynchronize, worker->stream);
  CALL(cuMemUnmap, buffer->address, buffer->size * (buffer->kind == MAPPED_TWICE ? 2 : 1));
  CALL(cuMemAddressFree, buffer->address, 2 * buffer->size);
  if (buffer->kind == VIRTUAL) CALL(cuMemRelease, buffer->handle);
}

/* The graph adds a number on the way through memory that it allocates itself, or in place. */
static void capture(struct worker *worker, struct buffer *buffer) {
  void *graph, *stream = worker->stream;
  word scratch;
  buffer->added_by_graph = 1 + below(worker, 1000);
  CALL(cuStreamBeginCapture_v2, stream, 2l); /* relaxed, since other threads go on allocating */
  if (buffer->kind == SMALL) {
    CALL(cuMemAllocAsync, &scratch, buffer->size, stream);
    CALL(cuMemcpyDtoDAsync_v2, scratch, buffer->address, buffer->size, stream);
    add(stream, scratch, buffer->size, buffer->added_by_graph);
    CALL(cuMemcpyDtoDAsync_v2, buffer->address, scratch, buffer->size, stream);
    CALL(cuMemFreeAsync, scratch, stream);
  } else {
    add(stream, buffer->address, buffer->size, buffer->added_by_graph);
    CALL(cuMemcpyDtoDAsync_v2, buffer->address, buffer->address + BLOCK, (word)BLOCK, stream);
  }
  CALL(cuStreamEndCapture, stream, &graph);
  CALL(cuGraphInstantiateWithFlags, &buffer->graph, graph, 0l);
  CALL(cuGraphDestroy, graph);
}

/* For a moment, the program has nothing of this memory but its handle. */
static void map_again(struct worker *worker, struct buffer *buffer) {
  if (buffer->graph) CALL(cuGraphExecDestroy, buffer->graph);
  buffer->graph = NULL;
  CALL(cuStreamSynchronize, worker->stream);
  CALL(cuMemUnmap, buffer->address, buffer->size);
  usleep(200);
  map(buffer, buffer->address);
}

/* Read one block of each MiB. Memory that is mapped twice is read through its second address. */
static void check(struct worker *worker, const struct buffer *buffer) {
  word start = buffer->address + (buffer->kind == MAPPED_TWICE ? buffer->size : 0);
  for (size_t at = below(worker, 16) * BLOCK; at < buffer->size; at += MIB) {
    CALL(cuMemcpyDtoHAsync_v2, worker->pinned, start + at, (word)BLOCK, worker->stream);
    CALL(cuStreamSynchronize, worker->stream);
    for (size_t i = 0; i < BLOCK / sizeof(word); i++) {
      if (worker->pinned[i] == buffer->value) continue;
      fprintf(stderr, "A buffer of kind %d has %lx in place of %lx\n", buffer->kind,
              worker->pinned[i], buffer->value);
      _exit(1);
    }
  }
}

static void step(struct worker *worker) {
  struct buffer *buffer = &worker->buffers[below(worker, BUFFERS)];
  unsigned action = below(worker, 16);
  if (action < 3) {
    release(worker, buffer);
    allocate(worker, buffer);
  } else if (action < 9) {
    add(worker->stream, buffer->address, buffer->size, action);
    buffer->value += action;
  } else if (action < 14) {
    if (!buffer->graph) capture(worker, buffer);
    CALL(cuGraphLaunch, buffer->graph, worker->stream);
    buffer->value += buffer->added_by_graph;
  } else if (action == 14 && buffer->kind == VIRTUAL) {
    map_again(worker, buffer);
  } else {
    for (int i = 0; i < BUFFERS; i++) check(worker, &worker->buffers[i]);
    CALL(cuStreamSynchronize, worker->other_stream);
    worker->checks++;
  }
}

static void *work(void *data) {
  struct worker *worker = data;
  CALL(cuCtxSetCurrent, context);
  CALL(cuStreamCreate, &worker->stream, 1l);
  CALL(cuStreamCreate, &worker->other_stream, 1l);
  CALL(cuEventCreate, &worker->event, 2l);
  CALL(cuMemAllocHost_v2, &worker->pinned, (word)BLOCK);
  for (int i = 0; i < BUFFERS; i++) allocate(worker, &worker->buffers[i]);
  for (;; worker->steps++) step(worker);
  return NULL;
}

int main(int count, char **words) {
  int threads = count == 2 ? atoi(words[1]) : 0;
  void *module;
  pthread_t thread;
  char line[80];
  if (threads < 1 || threads > MOST_THREADS) return 2;
  CALL(cuInit, 0l);
  CALL(cuDevicePrimaryCtxRetain, &context, 0l);
  CALL(cuCtxSetCurrent, context);
  CALL(cuModuleLoadData, &module, KERNEL);
  CALL(cuModuleGetFunction, &kernel, module, "add_to_words");
  for (int i = 0; i < threads; i++) {
    workers[i].seed = i + 1;
    pthread_create(&thread, NULL, work, &workers[i]);
  }
  while (fgets(line, sizeof line, stdin)) {
    long steps = 0;
    for (struct worker *worker = workers; worker < workers + threads; worker++) {
      for (long before = worker->checks; worker->checks < before + 2;) usleep(200);
      steps += worker->steps;
    }
    printf("%ld\n", steps);
    fflush(stdout);
  }
  _exit(0);
}
