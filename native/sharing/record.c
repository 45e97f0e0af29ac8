/* The communicators of this process, in the order of their creation. */
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>

#include "driver.h"
#include "marker.h"
#include "sharing.h"

#define MAX_COMMUNICATORS 4096

struct communicator {
  void *handle;     /* NULL until NCCL has written it to `out` */
  void *const *out; /* the caller's variable */
  const void *maker;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct communicator communicators[MAX_COMMUNICATORS];
static size_t count;
static size_t unfinished; /* how many of them have no handle yet */
static int kinds;

/* The child of a fork can use neither its parent's communicators nor its GPU memory. */
static void forget_parent(void) {
  pthread_mutex_init(&lock, NULL);
  count = unfinished = kinds = 0;
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

/* The allocator library calls this too. The marker is for ray_ckpt/gpu/preloads.py. */
EXPORT void rc_sharing_record(enum kind kind) {
  if (__atomic_fetch_or(&kinds, kind, __ATOMIC_RELAXED) & kind) return;
  char name[64];
  snprintf(name, sizeof name, "sharing-%d-%d", getpid(), kind);
  leave_marker(name);
}

/* The caller holds the lock. */
static void remove_at(size_t index) {
  unfinished -= !communicators[index].handle;
  count--;
  memmove(&communicators[index], &communicators[index + 1], (count - index) * sizeof *communicators);
}

void record_communicator(void *const *out, const void *maker) {
  void *handle = __atomic_load_n(out, __ATOMIC_ACQUIRE);
  if (handle) record_forget(handle); /* NCCL's own calls of its functions may come here too */
  pthread_mutex_lock(&lock);
  bool fits = count < MAX_COMMUNICATORS;
  if (fits) {
    communicators[count++] = (struct communicator){handle, out, maker};
    unfinished += !handle;
  }
  pthread_mutex_unlock(&lock);
  if (!fits) rc_sharing_record(UNLISTED);
}

/* After a failure, the caller's variable may be gone without ever being set. So we stop reading. */
void record_settle(bool failed) {
  if (!__atomic_load_n(&unfinished, __ATOMIC_RELAXED)) return;
  bool lost = false;
  pthread_mutex_lock(&lock);
  for (size_t i = count; i--;) {
    struct communicator *it = &communicators[i];
    if (it->handle) continue;
    it->handle = __atomic_load_n(it->out, __ATOMIC_ACQUIRE);
    if (it->handle) {
      unfinished--;
    } else if (failed) {
      remove_at(i);
      lost = true;
    }
  }
  pthread_mutex_unlock(&lock);
  if (lost) rc_sharing_record(UNLISTED);
}

void record_forget(const void *communicator) {
  pthread_mutex_lock(&lock);
  for (size_t i = count; communicator && i--;)
    if (communicators[i].handle == communicator) remove_at(i);
  pthread_mutex_unlock(&lock);
}

/* The functions below are called by ray_ckpt/gpu/inside/sharing.py. */

EXPORT int rc_sharing_kinds(void) {
  bool is_making_one = __atomic_load_n(&unfinished, __ATOMIC_RELAXED);
  return __atomic_load_n(&kinds, __ATOMIC_RELAXED) | (is_making_one ? UNLISTED : 0);
}

/* Write the handle and the maker of up to `room` communicators to `rows`, and return how many. */
EXPORT size_t rc_sharing_list(const void *(*rows)[2], size_t room) {
  size_t listed = 0;
  pthread_mutex_lock(&lock);
  for (size_t i = 0; i < count && listed < room; i++) {
    if (!communicators[i].handle) continue;
    rows[listed][0] = communicators[i].handle;
    rows[listed++][1] = communicators[i].maker;
  }
  pthread_mutex_unlock(&lock);
  return listed;
}
