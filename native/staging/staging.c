/* A preloaded library that makes the driver's checkpoint faster.
 *
 * The driver copies GPU memory into a "staging" buffer: one large anonymous MAP_POPULATE mapping.
 * Most of its time goes into faulting that in, 4 KiB at a time on one thread. We give such mappings
 * huge pages, and fault them in on many threads. CRIU keeps the request for huge pages, too.
 *
 * With RAY_CKPT_KEEP_STAGING set, the driver's buffer is kept for its next checkpoint. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "driver.h"

#define LARGE ((size_t)32 << 20)
#define STRIDE ((size_t)16 << 20)
#define MAX_THREADS 16
#define POPULATE_WRITE 23 /* MADV_POPULATE_WRITE, Linux 5.14 */

struct span {
  char *start;
  size_t size;
};

struct work {
  struct span span;
  size_t next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct span lent, spare; /* the buffer in use by the driver, and the one kept for reuse */

static size_t whole_pages(size_t size) { return (size + 4095) & ~(size_t)4095; }

/* One thread's work: take the next STRIDE bytes of the span and fault them in, until none is left.
 * A kernel that lacks POPULATE_WRITE gives EINVAL, and we then touch each page. */
static void *fault(void *data) {
  struct work *work = data;
  uintptr_t start = (uintptr_t)work->span.start, end = start + work->span.size;
  for (;;) {
    uintptr_t at = (start & -STRIDE) + __atomic_fetch_add(&work->next, STRIDE, __ATOMIC_RELAXED);
    if (at >= end) return NULL;
    uintptr_t from = at < start ? start : at, to = at + STRIDE < end ? at + STRIDE : end;
    if (madvise((void *)from, to - from, POPULATE_WRITE) && errno == EINVAL)
      for (; from < to; from += 4096) *(volatile char *)from = 0;
  }
}

static void populate(struct span span) {
  struct work work = {span, 0};
  pthread_t threads[MAX_THREADS];
  cpu_set_t cpus;
  sigset_t all, before;
  int started = 0, wanted = sched_getaffinity(0, sizeof cpus, &cpus) ? 4 : CPU_COUNT(&cpus);
  madvise(span.start, span.size, MADV_HUGEPAGE);
  sigfillset(&all); /* keep the program's signals off these threads */
  pthread_sigmask(SIG_SETMASK, &all, &before);
  while (started + 1 < wanted && started + 1 < MAX_THREADS &&
         !pthread_create(&threads[started], NULL, fault, &work))
    started++;
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  fault(&work);
  while (started) pthread_join(threads[--started], NULL);
}

/* Reuse buffers only for the driver: other callers of mmap expect zeroed memory. */
static bool may_keep(const void *caller) {
  Dl_info object;
  return getenv("RAY_CKPT_KEEP_STAGING") && dladdr(caller, &object) && object.dli_fname &&
         strstr(object.dli_fname, "libcuda.so");
}

/* Return the spare buffer, resized to `size`, or MAP_FAILED if there is none. */
static char *reuse(size_t size) {
  pthread_mutex_lock(&lock);
  struct span kept = spare;
  spare = (struct span){0};
  pthread_mutex_unlock(&lock);
  if (!kept.start) return MAP_FAILED;
  char *start = mremap(kept.start, kept.size, size, MREMAP_MAYMOVE);
  if (start == MAP_FAILED) syscall(SYS_munmap, kept.start, kept.size);
  return start;
}

EXPORT void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
  const int staging = MAP_ANONYMOUS | MAP_POPULATE;
  if (size < LARGE || (flags & staging) != staging || flags & MAP_HUGETLB ||
      protection != (PROT_READ | PROT_WRITE))
    return (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
  int saved = errno;
  bool keep = !at && (flags & MAP_TYPE) == MAP_PRIVATE && may_keep(__builtin_return_address(0));
  struct span span = {keep ? reuse(size) : MAP_FAILED, whole_pages(size)};
  if (span.start == MAP_FAILED)
    span.start = (char *)syscall(SYS_mmap, at, size, protection, flags & ~MAP_POPULATE, fd, offset);
  if (span.start == MAP_FAILED) return MAP_FAILED;
  populate(span);
  if (keep) {
    pthread_mutex_lock(&lock);
    if (span.size >= lent.size) lent = span;
    pthread_mutex_unlock(&lock);
    madvise(span.start, span.size, MADV_DONTFORK);
  }
  errno = saved;
  return span.start;
}

EXPORT void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* When the driver unmaps its whole buffer, keep that as the spare one. */
EXPORT int munmap(void *at, size_t size) {
  char *start = at;
  if (!lent.start || start >= lent.start + lent.size || start + size <= lent.start)
    return syscall(SYS_munmap, at, size);
  pthread_mutex_lock(&lock);
  /* MADV_FREE leaves the pages in place until the host runs short of memory. */
  bool keep = start == lent.start && whole_pages(size) == lent.size && !spare.start &&
              !madvise(at, size, MADV_FREE);
  if (keep) spare = lent;
  lent = (struct span){0};
  pthread_mutex_unlock(&lock);
  return keep ? 0 : syscall(SYS_munmap, at, size);
}

static void forget_parent(void) {
  pthread_mutex_init(&lock, NULL);
  lent = spare = (struct span){0};
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }
