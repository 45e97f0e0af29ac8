/* Device memory from CUDA's virtual memory calls. An address stays reserved while its physical
 * pages are dropped and replaced, so pointers and CUDA graphs stay valid. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>

#include "alloc.h"

#define CALLS(X)                                                                    \
  X(cuCtxGetCurrent, void **)                                                       \
  X(cuDeviceGetAttribute, int *, int, int)                                          \
  X(cuCtxGetDevice, int *)                                                          \
  X(cuCtxPushCurrent_v2, void *)                                                    \
  X(cuCtxPopCurrent_v2, void **)                                                    \
  X(cuCtxSynchronize, void)                                                         \
  X(cuMemCreate, uint64_t *, size_t, const struct cu_properties *, uint64_t)        \
  X(cuMemRelease, uint64_t)                                                         \
  X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)            \
  X(cuMemAddressFree, uint64_t, size_t)                                             \
  X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                         \
  X(cuMemUnmap, uint64_t, size_t)                                                   \
  X(cuMemSetAccess, uint64_t, size_t, const struct cu_access *, size_t)
CALLS(CU_DECLARE)

#define MAX_DEVICES 64
enum { INVALID_VALUE = 1, CHANGED = -1 };

/* One allocation. Managed memory is listed only so that a snapshot can be refused while it lives. */
struct block {
  uint64_t address, size;
  void *context;
  int device;
  bool managed, mapped, freed; /* freed: cudaFree was called, and the unmap is deferred */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static size_t count, capacity;
static uint64_t generation;           /* changes with every allocation and free */
static uint64_t readers[MAX_DEVICES]; /* for each device, a bit for each peer with access */
static int captures;                  /* streams that are being captured into graphs */
static bool deferring, ready;

/* The child of a fork cannot use its parent's GPU memory, so it starts with an empty table. */
static void forget_parent(void) {
  pthread_mutex_init(&lock, NULL);
  blocks = NULL;
  count = capacity = captures = deferring = 0;
}

static void find_driver(void) {
  CU_FIND_ALL(CALLS, ready);
  pthread_atfork(NULL, NULL, forget_parent);
}

static int current_device(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  int device;
  pthread_once(&once, find_driver);
  return ready && !cuCtxGetDevice(&device) && device < MAX_DEVICES ? device : -1;
}

bool memory_has_context(void) { return current_device() >= 0; }

static struct block *find(uint64_t address) {
  for (size_t i = count; i--;)
    if (blocks[i].address == address) return &blocks[i];
  return NULL;
}

static bool add(struct block block) {
  if (count == capacity) {
    struct block *grown = realloc(blocks, (2 * capacity + 256) * sizeof *blocks);
    if (!grown) return false;
    blocks = grown, capacity = 2 * capacity + 256;
  }
  blocks[count++] = block;
  generation++;
  return true;
}

/* Make a mapped block accessible to its own device, and to each peer that has asked for access. */
static int grant(const struct block *block) {
  struct cu_access access[MAX_DEVICES];
  size_t n = 0;
  for (int device = 0; device < MAX_DEVICES; device++)
    if (device == block->device || readers[block->device] >> device & 1)
      access[n++] = (struct cu_access){CU_ON_DEVICE, device, CU_READ_WRITE};
  return cuMemSetAccess(block->address, block->size, access, n);
}

static int map(struct block *block, uint64_t handle) {
  int status = cuMemMap(block->address, block->size, 0, handle, 0);
  if (!status && (status = grant(block))) cuMemUnmap(block->address, block->size);
  block->mapped = !status;
  return status;
}

/* Free a block taken from the table. Synchronise first: cuMemUnmap does not wait for kernels. */
static int release(struct block block) {
  bool pushed = !cuCtxPushCurrent_v2(block.context);
  int status = pushed ? cuCtxSynchronize() : 0;
  if (block.mapped) cuMemUnmap(block.address, block.size);
  cuMemAddressFree(block.address, block.size);
  if (pushed) cuCtxPopCurrent_v2(&block.context);
  return status;
}

/* Remove a block from the table, and return it. The caller holds the lock. */
static struct block take(struct block *block) {
  struct block taken = *block;
  *block = blocks[--count];
  return taken;
}

/* Run the deferred frees, unless a snapshot or a graph capture is in progress, and unlock. */
static void settle_and_unlock(void) {
  for (size_t i = 0; i < count && !deferring && !captures;) {
    if (!blocks[i++].freed) continue;
    struct block block = take(&blocks[i - 1]);
    pthread_mutex_unlock(&lock);
    release(block);
    pthread_mutex_lock(&lock);
    i = 0;
  }
  pthread_mutex_unlock(&lock);
}

bool memory_allocate(void **out, size_t size) {
  struct block block = {.size = (size + HUGE_PAGE - 1) & -HUGE_PAGE, .device = current_device()};
  struct cu_properties properties = {CU_PINNED, 0, CU_ON_DEVICE, block.device, NULL, {0}};
  uint64_t handle;
  if (block.device < 0 || block.size < size || cuCtxGetCurrent(&block.context)) return false;
  /* NCCL registers cudaMalloc's memory for RDMA. Virtual memory allows that only with this flag. */
  int rdma = 0;
  if (!cuDeviceGetAttribute(&rdma, CU_VIRTUAL_RDMA, block.device)) properties.flags[1] = rdma;
  if (cuMemCreate(&handle, block.size, &properties, 0)) return false;
  bool done = false;
  if (!cuMemAddressReserve(&block.address, block.size, 0, 0, 0)) {
    pthread_mutex_lock(&lock);
    done = !map(&block, handle) && add(block);
    pthread_mutex_unlock(&lock);
    if (!done && block.mapped) cuMemUnmap(block.address, block.size);
    if (!done) cuMemAddressFree(block.address, block.size);
  }
  cuMemRelease(handle); /* from here on the mapping alone keeps the pages */
  if (done) *out = (void *)block.address;
  return done;
}

bool memory_free(void *pointer, int *status) {
  pthread_mutex_lock(&lock);
  struct block *block = find((uint64_t)pointer), taken = {0};
  bool ours = block && !block->managed;
  *status = ours && block->freed ? INVALID_VALUE : 0;
  if (block) generation++;
  /* Defer the free: synchronising breaks a graph capture, and a snapshot may be reading it. */
  if (ours && (deferring || captures || block->freed)) block->freed = true;
  else if (block) taken = take(block);
  pthread_mutex_unlock(&lock);
  if (ours && taken.address) *status = release(taken);
  return ours;
}

/* Called by native/sharing. */
EXPORT bool rc_alloc_contains(const void *pointer) {
  bool found = false;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < count; i++)
    found |= (uint64_t)pointer - blocks[i].address < blocks[i].size;
  pthread_mutex_unlock(&lock);
  return found;
}

void memory_note_managed(void *pointer) {
  int device = current_device();
  pthread_mutex_lock(&lock);
  add((struct block){.address = (uint64_t)pointer, .device = device, .managed = true});
  pthread_mutex_unlock(&lock);
}

/* cudaDeviceEnablePeerAccess does not cover virtual memory, so grant access to each range. */
void memory_allow_peer(int owner) {
  int reader = current_device();
  if (reader < 0 || owner < 0 || owner >= MAX_DEVICES) return;
  pthread_mutex_lock(&lock);
  bool known = readers[owner] >> reader & 1;
  readers[owner] |= 1ull << reader;
  for (size_t i = 0; i < count && !known; i++)
    if (blocks[i].device == owner && blocks[i].mapped) grant(&blocks[i]);
  pthread_mutex_unlock(&lock);
}

/* Virtual memory belongs to no context, so a device reset would leave it behind. */
void memory_forget_device(void) {
  int device = current_device();
  if (device < 0) return;
  pthread_mutex_lock(&lock);
  for (size_t i = count; i--;) {
    if (blocks[i].device != device) continue;
    if (blocks[i].managed) take(&blocks[i]);
    else blocks[i].freed = true;
  }
  for (int owner = 0; owner < MAX_DEVICES; owner++) readers[owner] &= ~(1ull << device);
  generation++;
  settle_and_unlock();
}

void memory_count_capture(int change) {
  pthread_mutex_lock(&lock);
  if (captures + change >= 0) captures += change;
  settle_and_unlock();
}

bool memory_is_capturing(void) { return __atomic_load_n(&captures, __ATOMIC_RELAXED); }

/* The functions below are called by ray_ckpt/gpu/inside/allocator.py. */

struct summary {
  uint64_t generation, blocks, managed;
};

/* Fill in `summary`, and write the address, size and device of up to `room` blocks to `rows`. */
EXPORT void rc_alloc_list(struct summary *summary, uint64_t (*rows)[3], size_t room) {
  pthread_mutex_lock(&lock);
  *summary = (struct summary){generation, 0, 0};
  for (const struct block *block = blocks; block < blocks + count; block++) {
    if (block->managed) summary->managed++;
    else if (summary->blocks++ < room) {
      uint64_t *row = rows[summary->blocks - 1];
      row[0] = block->address, row[1] = block->size, row[2] = block->device;
    }
  }
  pthread_mutex_unlock(&lock);
}

/* While `defer` is set, frees are deferred, so every block keeps its address. */
EXPORT void rc_alloc_defer_frees(int defer) {
  pthread_mutex_lock(&lock);
  deferring = defer;
  settle_and_unlock();
}

/* Drop the physical pages of the blocks that begin at any of `addresses`, unless `generation` is
 * no longer the `expected` one. */
EXPORT int rc_alloc_unmap(uint64_t expected, const uint64_t *addresses, size_t wanted) {
  pthread_mutex_lock(&lock);
  int status = expected == generation ? 0 : CHANGED;
  for (size_t i = 0; i < wanted && !status; i++) {
    struct block *block = find(addresses[i]);
    if (block && block->mapped && !(status = cuMemUnmap(block->address, block->size)))
      block->mapped = false;
  }
  pthread_mutex_unlock(&lock);
  return status;
}

/* Map new physical memory at a block's address, replacing any from a failed attempt. */
EXPORT int rc_alloc_map(uint64_t address, uint64_t handle) {
  pthread_mutex_lock(&lock);
  struct block *block = find(address);
  int status = block ? 0 : INVALID_VALUE;
  if (block && block->mapped) status = cuMemUnmap(block->address, block->size);
  if (!status) status = map(block, handle);
  pthread_mutex_unlock(&lock);
  return status;
}
