/* A simulated CUDA driver and NVML, strict where the real ones are. See __init__.py.
 *
 * Device memory is files in $SIMULATED_GPUS/memory. A file is in use
 * while someone holds its flock, which lasts as long as any descriptor or mapping of it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "communicator.h"
#include "driver.h"

#define MAX_GPUS 8
#define CONTEXT_SIZE (4 * HUGE_PAGE)

enum {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
};

enum { RUNNING, LOCKED, CHECKPOINTED, FAILED, NOT_A_RANK };
enum { NVSWITCH, BRIDGES, PCIE }; /* how the GPUs are linked; see LINKS in __init__.py */

/* A GPU is a number from 1 to 255, and its UUID is that byte 16 times. */
struct host {
  char version[32];
  uint64_t capacity;
  int links, count, gpus[MAX_GPUS];
};

struct memory {
  char name[48];
  int gpu, references;
  size_t size;
  bool exportable, exported, imported, multicast;
  void *anchor; /* a mapping that keeps the file in use */
};

struct mapping {
  struct mapping *next;
  uint64_t address;
  size_t size;
  struct memory *memory;
  unsigned readers; /* a bit for each ordinal with access */
  bool read_only;
  void *pool;
  bool plain, managed; /* from cuMemAlloc, from cuMemAllocManaged */
};

struct context {
  int references;
  uint64_t memory, stack;
};

extern struct process {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int state, count, gpus[MAX_GPUS], control, captures, multicast_objects;
  _Atomic int waiting_kernels; /* collectives that have begun and not ended */
  bool initialised, forked, was_restored;
  struct host host;
  struct context contexts[MAX_GPUS];
  struct mapping *mappings;
} process;

extern __thread struct context *current;

struct stream;
struct launch {
  void (*run)(const struct launch *);
  unsigned blocks;
  uint64_t pointers[3]; /* or numbers */
};

/* host.c */
bool read_host(struct host *);
bool flag(const char *name);
void note(const char *event);
void open_control(void);
int back_memory(struct memory *);
void *map_memory(const struct memory *, uint64_t address, size_t size);
int open_memory(const struct memory *);
int adopt_memory(struct memory *, int fd);

/* ranks.c */
bool maps_peers(void);
bool another_rank_is(int state);
void tell_ranks_our_state(void);
int run_collective(void *stream, const struct collective *);

/* Elsewhere */
int cuStreamSynchronize(struct stream *);
bool is_captured(struct stream *);
bool break_captures(void);
int capture_collective(struct stream *, struct collective);
int enter(bool needs_context);
void leave(int *);
int ordinal_of(int gpu);
int allocate(int ordinal, size_t size, uint64_t *address);
int release(uint64_t address);
struct mapping *overlapping(uint64_t address, size_t size);
int enqueue_copy(struct stream *, uint64_t to, uint64_t from, size_t size);
bool accessible(uint64_t address, size_t size);
bool writable(uint64_t address, size_t size);
void transfer(bool to_device, uint64_t address, void *data, size_t size);
void run_all_streams(void);
bool pinned(const char *start, size_t size, bool for_kernel);
int enqueue_kernel(struct stream *, struct launch);
int listen_for_checkpoints(void);

/* Holds the process's lock until the function returns, and waits while it is checkpointed. */
#define ENTER(needs_context)                                           \
  __attribute__((cleanup(leave))) int entered = enter(needs_context); \
  if (entered) return entered
#define REQUIRE(condition, error) \
  if (!(condition)) return error
