/* Copies from files to the GPU, through one ring of slots that all worker threads fill together.
 *
 * Each copy leaves the PCIe link idle for a few microseconds, so slots are large. The ring must
 * fit in the CPU cache, so there are fewer slots than workers, and several workers fill each. */
#include "transfer.h"

#include <sched.h>

/* A range of a file, and the runs to copy it to. It lives on the stack of rc_ring_load. */
struct job {
  struct job *next;
  int fd;
  const char *mapped;
  uint64_t offset, at; /* the first byte that has no slot yet: in the file, and within `run` */
  const struct run *run, *end;
  unsigned open_slots; /* how many slots are being filled for this job */
  int outcome, error;
  const char *failed_call;
  pthread_cond_t over;
};

struct slot {
  struct slot *next;
  struct job *job;
  uint64_t offset, address;
  size_t size, claimed, filled; /* bytes: in all, that workers have begun, and have finished */
  bool writable; /* its previous copy to the GPU has finished */
};

struct ring {
  struct slots pinned;
  size_t part;
  pthread_mutex_t lock;
  pthread_cond_t has_work;
  struct job *jobs;
  struct slot slots[MAX_SLOTS];
  struct slot *sent;    /* those handed to the GPU. The oldest is first, and is free first */
  struct slot *filling; /* the one with parts that no worker has begun, if any */
};

#define APPEND(list, item)                 \
  do {                                     \
    __typeof__(item) *end = &(list);       \
    while (*end) end = &(*end)->next;      \
    (*end = (item))->next = NULL;          \
  } while (0)

/* A ring lasts as long as its process. A worker copies or reads `part` bytes at a time. */
EXPORT int rc_ring_open(struct ring **out, char *memory, size_t size, unsigned count, size_t part) {
  if (!part || part % 4096) return errno = EINVAL, SEE_ERRNO;
  struct ring *ring = *out = calloc(1, sizeof *ring);
  if (!ring) return SEE_ERRNO;
  int outcome = open_slots(&ring->pinned, memory, size, count);
  if (outcome) return outcome;
  ring->part = part;
  ring->lock = (pthread_mutex_t)PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
  pthread_cond_init(&ring->has_work, NULL);
  for (unsigned i = 0; i < count; i++) APPEND(ring->sent, &ring->slots[i]);
  return OK;
}

EXPORT void *rc_ring_stream(struct ring *ring) { return ring->pinned.stream; }

/* Give the oldest slot the next range of the first job. The caller holds the lock. */
static struct slot *assign(struct ring *ring) {
  struct slot *slot = ring->sent;
  struct job *job = ring->jobs;
  ring->sent = slot->next;
  size_t size = smaller(ring->pinned.size, job->run->size - job->at);
  *slot = (struct slot){
      .job = job, .offset = job->offset, .address = job->run->address + job->at, .size = size};
  job->open_slots++, job->offset += size;
  if ((job->at += size) == job->run->size) job->run++, job->at = 0;
  if (job->run == job->end) ring->jobs = job->next;
  return slot;
}

static int wait_for_copy(struct ring *ring, struct slot *slot) {
  TRY(cuEventSynchronize, ring->pinned.done[slot - ring->slots]);
  return OK;
}

static char *memory_of(struct ring *ring, struct slot *slot) {
  return ring->pinned.memory + (slot - ring->slots) * ring->pinned.size;
}

/* Fill one part of a slot, once the GPU has finished reading the slot's previous content.
 *
 * The worker that has the first part waits for the slot's CUDA event. The others spin on
 * `writable` and do not sleep, since waking a core takes about as long as the whole wait. */
static int fill(struct ring *ring, struct slot *slot, size_t at, size_t size) {
  if (at == 0) {
    int outcome = wait_for_copy(ring, slot);
    __atomic_store_n(&slot->writable, true, __ATOMIC_RELEASE);
    if (outcome) return outcome;
  }
  while (!__atomic_load_n(&slot->writable, __ATOMIC_ACQUIRE)) sched_yield();
  char *to = memory_of(ring, slot) + at;
  if (!slot->job->mapped) return move_all(false, slot->job->fd, to, size, slot->offset + at);
  copy_to_slot(to, slot->job->mapped + slot->offset + at, size);
  return OK;
}

static int send(struct ring *ring, struct slot *slot) {
  TRY(cuMemcpyHtoDAsync_v2, slot->address, memory_of(ring, slot), slot->size, ring->pinned.stream);
  TRY(cuEventRecord, ring->pinned.done[slot - ring->slots], ring->pinned.stream);
  return OK;
}

/* Take the lock again after a step that ran without it, and keep the job's first error. */
static void lock_after(struct ring *ring, struct job *job, int outcome) {
  int error = errno;
  pthread_mutex_lock(&ring->lock);
  if (outcome && !job->outcome)
    job->outcome = outcome, job->error = error, job->failed_call = failed_call;
}

/* The loop of a worker thread, which must have a current context. It never returns. */
EXPORT void rc_ring_work(struct ring *ring) {
  for (pthread_mutex_lock(&ring->lock);;) {
    while (!ring->filling && !(ring->jobs && ring->sent))
      pthread_cond_wait(&ring->has_work, &ring->lock);
    struct slot *slot = ring->filling ? ring->filling : assign(ring);
    struct job *job = slot->job;
    size_t at = slot->claimed, size = smaller(ring->part, slot->size - at);
    ring->filling = (slot->claimed += size) < slot->size ? slot : NULL;
    pthread_mutex_unlock(&ring->lock);
    lock_after(ring, job, fill(ring, slot, at, size));
    if ((slot->filled += size) < slot->size) continue;

    if (!job->outcome) {
      pthread_mutex_unlock(&ring->lock);
      lock_after(ring, job, send(ring, slot));
    }
    if (!ring->sent) pthread_cond_broadcast(&ring->has_work);
    APPEND(ring->sent, slot);
    if (!--job->open_slots && job->run == job->end) pthread_cond_signal(&job->over);
  }
}

/* Copy from `offset` in the file, or its mapping, to the runs. The last copies may still be in
 * flight on return. */
EXPORT int rc_ring_load(struct ring *ring, int fd, const char *mapped, uint64_t offset,
                        const struct run *runs, size_t count) {
  struct job job = {.fd = fd, .mapped = mapped, .offset = offset, .run = runs, .end = runs + count};
  if (!count) return OK;
  pthread_cond_init(&job.over, NULL);
  pthread_mutex_lock(&ring->lock);
  APPEND(ring->jobs, &job);
  pthread_cond_broadcast(&ring->has_work);
  while (job.open_slots || job.run != job.end) pthread_cond_wait(&job.over, &ring->lock);
  pthread_mutex_unlock(&ring->lock);
  pthread_cond_destroy(&job.over);
  failed_call = job.failed_call, errno = job.error;
  return job.outcome;
}
