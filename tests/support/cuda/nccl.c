/* A simulated libnccl.so.2 on top of the simulated driver, with NCCL's C interface.
 *
 * The ranks of a communicator meet in a deleted file in /dev/shm. Each also has the kinds of socket
 * that NCCL keeps open. As with NCCL, a rank waits for ever for one that has died, unless it is
 * aborted, and a collective on a suspended communicator is accepted and then faults.
 * VERSION is the number that ncclGetVersion gives. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "communicator.h"
#include "driver.h"
#include "nccl_sockets.h"

int cuInit(unsigned), cuCtxGetDevice(int *), cuCtxSetCurrent(void *), cuCtxSynchronize(void);
int cuDevicePrimaryCtxRetain(void **, int), cuDeviceGetUuid_v2(char *, int);
int cuDeviceGetAttribute(int *, int, int), cuMulticastCreate(void **, const unsigned *);
int cuMemAlloc_v2(uint64_t *, size_t), cuMemFree_v2(uint64_t), cuMemRelease(void *);
int cuMemcpyHtoD_v2(uint64_t, const void *, size_t), cuMemcpyDtoH_v2(void *, uint64_t, size_t);

enum { CUDA_ERROR = 1, SYSTEM_ERROR, INVALID_ARGUMENT = 4, INVALID_USAGE, IN_PROGRESS = 7 };
enum { SUM = 0, FLOAT32 = 7, NO_COLOUR = -1, SUSPEND_MEMORY = 1 };
enum { MULTICAST_SUPPORTED = 132, ILLEGAL_ADDRESS = 700 }; /* of the driver */

#define COMMUNICATOR_MAGIC 0x0280028002800280
#define CONFIG_MAGIC 0xcafebeef
#define PIECE 16384 /* how many numbers the ranks exchange at a time */
#define REQUIRE(condition, error) \
  if (!(condition)) return error
#define CHECK(comm) REQUIRE(comm && comm->magic == COMMUNICATOR_MAGIC, INVALID_ARGUMENT)

struct unique_id {
  char name[128];
};

struct config { /* the start of ncclConfig_t */
  size_t size;
  unsigned magic, version;
  int blocking, cluster_size, min_blocks, max_blocks;
  const char *network;
  int split_share;
};

struct shared {
  _Atomic unsigned arrived, round; /* of the barrier */
  _Atomic int states[MAX_RANKS];
  char uuids[MAX_RANKS][16];
  int colours[MAX_RANKS], keys[MAX_RANKS];
  struct ports ports;
  float pieces[MAX_RANKS][PIECE];
};

struct communicator {
  uint64_t magic;
  struct membership member;
  struct unique_id id;
  struct shared *shared;
  struct sockets sockets;
  int device, splits;
  uint64_t buffer; /* on the GPU */
  void *multicast;
  bool blocking, split_share, shares_resources, can_unmap, suspended, lacks_peer;
  _Atomic bool aborted;
  _Atomic int async_status;
};

static const char *last_warning = "";

static int parameter(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value && *value ? atoi(value) : otherwise;
}

/* NCCL has a CUDA runtime linked in. These two act like its cudaGetDevice and cudaSetDevice. */
static int get_device(void) {
  int device;
  return cuCtxGetDevice(&device) ? 0 : device;
}

static int set_device(int device) {
  static void *contexts[MAX_RANKS];
  REQUIRE(!cuInit(0), CUDA_ERROR);
  REQUIRE(contexts[device] || !cuDevicePrimaryCtxRetain(&contexts[device], device), CUDA_ERROR);
  return cuCtxSetCurrent(contexts[device]) ? CUDA_ERROR : 0;
}

/* Returns false if the communicator was aborted. */
static bool barrier(struct communicator *comm) {
  struct shared *shared = comm->shared;
  unsigned round = shared->round;
  if (++shared->arrived == (unsigned)comm->member.count) {
    shared->arrived = 0;
    shared->round++;
    syscall(SYS_futex, &shared->round, FUTEX_WAKE, INT_MAX);
  }
  while (shared->round == round && !comm->aborted)
    syscall(SYS_futex, &shared->round, FUTEX_WAIT, round, &(struct timespec){0, 100000000});
  return !comm->aborted;
}

static int meet(struct communicator *comm) {
  int fd = open(comm->id.name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  REQUIRE(fd >= 0 && !ftruncate(fd, sizeof *comm->shared), SYSTEM_ERROR);
  comm->shared = mmap(NULL, sizeof *comm->shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  REQUIRE(!close(fd) && comm->shared != MAP_FAILED, SYSTEM_ERROR);
  comm->member.states = comm->shared->states;
  REQUIRE(!cuDeviceGetUuid_v2(comm->shared->uuids[comm->member.rank], comm->device), CUDA_ERROR);
  comm->sockets = (struct sockets){&comm->shared->ports, comm->member.rank, comm->member.count};
  REQUIRE(listen_for_ranks(&comm->sockets), SYSTEM_ERROR);
  barrier(comm);
  REQUIRE(connect_to_ranks(&comm->sockets), SYSTEM_ERROR);
  if (!comm->member.rank) unlink(comm->id.name);
  for (int one = 0; one < comm->member.count; one++)
    for (int other = 0; other < one; other++)
      comm->member.shares_gpu |= !memcmp(comm->shared->uuids[one], comm->shared->uuids[other], 16);
  return 0;
}

static int connect_ranks(struct communicator *comm) {
  unsigned count = comm->member.count;
  int has_multicast;
  REQUIRE(!comm->member.shares_gpu || parameter("NCCL_MULTI_RANK_GPU_ENABLE", 0), INVALID_USAGE);
  REQUIRE(!cuDeviceGetAttribute(&has_multicast, MULTICAST_SUPPORTED, comm->device), CUDA_ERROR);
  if (has_multicast && count > 1 && !comm->member.shares_gpu && parameter("NCCL_NVLS_ENABLE", 2))
    REQUIRE(!cuMulticastCreate(&comm->multicast, &count), CUDA_ERROR);
  REQUIRE(!cuMemAlloc_v2(&comm->buffer, HUGE_PAGE), CUDA_ERROR);
  comm->can_unmap = parameter("NCCL_CUMEM_ENABLE", 1);
  comm->member.maps_peers = count > 1;
  return simulated_join(&comm->member) ? CUDA_ERROR : 0;
}

/* Our exported functions call this and not each other, so a preloaded library sees each once. */
static int create(struct communicator **out, int count, struct unique_id id, int rank,
                  const struct config *config) {
  REQUIRE(out && rank >= 0 && rank < count && count <= MAX_RANKS, INVALID_ARGUMENT);
  REQUIRE(!strncmp(id.name, "/dev/shm/nccl-", 14), INVALID_ARGUMENT);
  REQUIRE(!config || config->magic == CONFIG_MAGIC, INVALID_ARGUMENT);
  struct communicator *comm = malloc(sizeof *comm);
  *comm = (struct communicator){COMMUNICATOR_MAGIC, {.rank = rank, .count = count}, id};
  comm->device = get_device();
  comm->blocking = parameter("NCCL_COMM_BLOCKING", !config || config->blocking);
  comm->split_share = config && config->split_share == 1;
  int status = set_device(comm->device) ?: meet(comm) ?: connect_ranks(comm);
  *out = status ? NULL : comm;
  return status;
}

/* Do `work` on the communicator's GPU, and go back to the caller's. As with NCCL, a thread that
 * had no current context is left with one on GPU 0. */
static int on_its_gpu(struct communicator *comm, int (*work)(struct communicator *)) {
  int before = get_device();
  int status = set_device(comm->device) ?: work(comm);
  return set_device(before) ?: status;
}

EXPORT int ncclGetVersion(int *version) {
  REQUIRE(version, INVALID_ARGUMENT);
  *version = VERSION;
  return 0;
}

EXPORT const char *ncclGetErrorString(int status) {
  static const char *texts[] = {"no error",        "unhandled cuda error", "unhandled system error",
                                "internal error",  "invalid argument",     "invalid usage",
                                "remote process exited", "NCCL operation in progress"};
  return status >= 0 && status <= IN_PROGRESS ? texts[status] : "unknown result code";
}

EXPORT const char *ncclGetLastError(struct communicator *comm) { return last_warning; }

EXPORT int ncclGetUniqueId(struct unique_id *id) {
  uint64_t unique;
  REQUIRE(id, INVALID_ARGUMENT);
  REQUIRE(getrandom(&unique, sizeof unique, 0) == sizeof unique, SYSTEM_ERROR);
  *id = (struct unique_id){0};
  sprintf(id->name, "/dev/shm/nccl-%lx", unique);
  return 0;
}

EXPORT int ncclCommInitRank(struct communicator **out, int count, struct unique_id id, int rank) {
  return create(out, count, id, rank, NULL);
}

EXPORT int ncclCommInitRankConfig(struct communicator **out, int count, struct unique_id id,
                                  int rank, const struct config *config) {
  return create(out, count, id, rank, config);
}

EXPORT int ncclCommSplit(struct communicator *comm, int colour, int key, struct communicator **out,
                         const struct config *config) {
  CHECK(comm);
  struct shared *shared = comm->shared;
  struct unique_id id;
  int count = 0, rank = 0, before = get_device();
  shared->colours[comm->member.rank] = colour;
  shared->keys[comm->member.rank] = key;
  REQUIRE(barrier(comm), SYSTEM_ERROR);
  for (int other = 0; other < comm->member.count; other++) {
    if (shared->colours[other] != colour) continue;
    count++;
    rank += shared->keys[other] < key || (shared->keys[other] == key && other < comm->member.rank);
  }
  REQUIRE(barrier(comm), SYSTEM_ERROR);
  snprintf(id.name, sizeof id.name, "%.96s-%d.%d", comm->id.name, comm->splits++, colour);
  *out = NULL;
  if (colour == NO_COLOUR) return 0;
  int status = set_device(comm->device) ?: create(out, count, id, rank, config);
  if (!status && comm->split_share) comm->shares_resources = (*out)->shares_resources = true;
  return set_device(before) ?: status;
}

#define GETTER(name, value)                               \
  EXPORT int name(struct communicator *comm, int *out) { \
    CHECK(comm);                                          \
    REQUIRE(out, INVALID_ARGUMENT);                       \
    *out = value;                                         \
    return 0;                                             \
  }

GETTER(ncclCommCount, comm->member.count)
GETTER(ncclCommUserRank, comm->member.rank)
GETTER(ncclCommCuDevice, comm->device)
GETTER(ncclCommGetAsyncError, comm->async_status)

static int sum(const struct collective *kernel) {
  struct communicator *comm = (void *)kernel->member - offsetof(struct communicator, member);
  static __thread float total[PIECE];
  REQUIRE(comm->magic == COMMUNICATOR_MAGIC, ILLEGAL_ADDRESS);
  REQUIRE(!comm->suspended && !comm->lacks_peer, ILLEGAL_ADDRESS);
  int summed = comm->member.count - simulated_flag_after_restore("wrong-sums");
  for (size_t at = 0; at < kernel->count; at += PIECE) {
    size_t count = kernel->count - at < PIECE ? kernel->count - at : PIECE;
    float *ours = comm->shared->pieces[comm->member.rank];
    REQUIRE(!cuMemcpyDtoH_v2(ours, kernel->from + 4 * at, 4 * count), ILLEGAL_ADDRESS);
    REQUIRE(barrier(comm), ILLEGAL_ADDRESS);
    memset(total, 0, 4 * count);
    for (int rank = 0; rank < summed; rank++)
      for (size_t index = 0; index < count; index++)
        total[index] += comm->shared->pieces[rank][index];
    REQUIRE(barrier(comm), ILLEGAL_ADDRESS);
    REQUIRE(!cuMemcpyHtoD_v2(kernel->to + 4 * at, total, 4 * count), ILLEGAL_ADDRESS);
  }
  return 0;
}

EXPORT int ncclAllReduce(uint64_t from, uint64_t to, size_t count, int type, int operation,
                         struct communicator *comm, void *stream) {
  CHECK(comm);
  REQUIRE(type == FLOAT32 && operation == SUM, INVALID_ARGUMENT);
  REQUIRE(comm->async_status != IN_PROGRESS, INVALID_ARGUMENT);
  int before = get_device();
  REQUIRE(!set_device(comm->device), CUDA_ERROR);
  int status = simulated_launch(stream, (struct collective){sum, &comm->member, from, to, count});
  return set_device(before) || status ? CUDA_ERROR : 0;
}

/* The struct and the shared memory stay, because a graph or an aborted call may still use them. */
static int destroy(struct communicator *comm) {
  comm->magic = 0;
  close_sockets(&comm->sockets);
  REQUIRE(!comm->multicast || !cuMemRelease(comm->multicast), CUDA_ERROR);
  REQUIRE(!comm->buffer || !cuMemFree_v2(comm->buffer), CUDA_ERROR);
  return simulated_leave(&comm->member) ? CUDA_ERROR : 0;
}

EXPORT int ncclCommFinalize(struct communicator *comm) {
  CHECK(comm);
  return 0;
}

EXPORT int ncclCommDestroy(struct communicator *comm) {
  if (!comm) return 0;
  CHECK(comm);
  return on_its_gpu(comm, destroy);
}

EXPORT int ncclCommAbort(struct communicator *comm) {
  if (!comm) return 0;
  CHECK(comm);
  comm->aborted = true;
  return on_its_gpu(comm, destroy);
}

#if VERSION >= 22907

/* With NCCL_CUMEM_ENABLE=0 this succeeds and releases nothing. Multicast objects always stay. */
static int suspend(struct communicator *comm) {
  REQUIRE(!cuCtxSynchronize(), CUDA_ERROR);
  REQUIRE(barrier(comm), SYSTEM_ERROR);
  comm->suspended = true;
  if (!comm->can_unmap) return 0;
  REQUIRE(!cuMemFree_v2(comm->buffer), CUDA_ERROR);
  comm->buffer = 0;
  comm->member.maps_peers = false;
  return 0;
}

static int resume(struct communicator *comm) {
  REQUIRE(comm->buffer || !cuMemAlloc_v2(&comm->buffer, HUGE_PAGE), CUDA_ERROR);
  while (simulated_flag_after_restore("resume-hangs")) usleep(10000);
  comm->lacks_peer = simulated_flag_after_restore("resume-skips-peer");
  if (comm->lacks_peer) last_warning = "MemManager: cannot import the buffer of another rank";
  REQUIRE(barrier(comm) && use_sockets(&comm->sockets), SYSTEM_ERROR);
  comm->member.maps_peers = comm->member.count > 1;
  comm->suspended = false;
  return 0;
}

static void *change_in_background(void *data) {
  struct communicator *comm = data;
  comm->async_status = set_device(comm->device) ?: comm->suspended ? resume(comm) : suspend(comm);
  return NULL;
}

/* A communicator that is not blocking reports the result through ncclCommGetAsyncError. */
static int change(struct communicator *comm, bool to_suspended) {
  pthread_t thread;
  CHECK(comm);
  REQUIRE(comm->async_status != IN_PROGRESS, INVALID_ARGUMENT);
  REQUIRE(!comm->shares_resources && comm->suspended != to_suspended, INVALID_USAGE);
  if (comm->blocking) return on_its_gpu(comm, to_suspended ? suspend : resume);
  comm->async_status = IN_PROGRESS;
  REQUIRE(!pthread_create(&thread, NULL, change_in_background, comm), SYSTEM_ERROR);
  pthread_detach(thread);
  return IN_PROGRESS;
}

EXPORT int ncclCommSuspend(struct communicator *comm, int flags) {
  CHECK(comm);
  return flags & SUSPEND_MEMORY ? change(comm, true) : 0;
}

EXPORT int ncclCommResume(struct communicator *comm) { return change(comm, false); }

EXPORT int ncclCommMemStats(struct communicator *comm, int statistic, uint64_t *value) {
  CHECK(comm);
  uint64_t releasable = comm->can_unmap ? HUGE_PAGE : 0;
  uint64_t values[] = {releasable, comm->suspended, HUGE_PAGE - releasable, HUGE_PAGE};
  REQUIRE(value && statistic >= 0 && statistic < 4, INVALID_ARGUMENT);
  *value = values[statistic];
  return 0;
}

#endif
