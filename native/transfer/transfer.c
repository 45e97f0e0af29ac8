/* The transfer engine's inner loops. A lane is one thread's ring of pinned slots: while the copy
 * engine moves one slot, the thread reads or writes the next. Calls last for many slots, so the
 * threads do not meet at Python's lock. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "driver.h"

#define CALLS(X)                                                  \
  X(cuStreamCreate, void **, unsigned)                            \
  X(cuStreamSynchronize, void *)                                  \
  X(cuStreamDestroy_v2, void *)                                   \
  X(cuEventCreate, void **, unsigned)                             \
  X(cuEventRecord, void *, void *)                                \
  X(cuEventSynchronize, void *)                                   \
  X(cuEventDestroy_v2, void *)                                    \
  X(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *) \
  X(cuMemcpyDtoHAsync_v2, void *, uint64_t, size_t, void *)
CALLS(CU_DECLARE)

#define MAX_SLOTS 8
enum { NON_BLOCKING = 1, BLOCKING_SYNC = 1, DISABLE_TIMING = 2 };

/* Positive results are the driver's, from the call that rc_failed_call names. */
enum { OK = 0, SEE_ERRNO = -1, SHORT = -2 };

struct run {
  uint64_t address, size;
};

struct lane {
  char *ring;
  size_t slot_size;
  unsigned slots, turn;
  void *stream, *done[MAX_SLOTS];
};

static __thread const char *failed_call;
static bool ready;

#define TRY(name, ...)                              \
  do {                                              \
    int status = name(__VA_ARGS__);                 \
    if (status) return failed_call = #name, status; \
  } while (0)

EXPORT const char *rc_failed_call(void) { return failed_call; }

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static void find_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  bool found = library;
  if (library) {
    CALLS(CU_FIND)
  }
  ready = found;
}

/* `ring` is pinned, and the thread's context is current. Close the lane after a failure too. */
EXPORT int rc_lane_open(struct lane **out, char *ring, size_t slot_size, unsigned slots,
                        int sleep) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_driver);
  *out = NULL;
  if (!ready) return errno = ELIBACC, SEE_ERRNO;
  if (!slot_size || slot_size % 4096 || slots < 2 || slots > MAX_SLOTS)
    return errno = EINVAL, SEE_ERRNO;
  struct lane *lane = *out = calloc(1, sizeof *lane);
  if (!lane) return SEE_ERRNO;
  *lane = (struct lane){.ring = ring, .slot_size = slot_size, .slots = slots};
  TRY(cuStreamCreate, &lane->stream, NON_BLOCKING);
  for (unsigned i = 0; i < slots; i++)
    TRY(cuEventCreate, &lane->done[i], DISABLE_TIMING | (sleep ? BLOCKING_SYNC : 0));
  return OK;
}

EXPORT int rc_lane_drain(struct lane *lane) {
  TRY(cuStreamSynchronize, lane->stream);
  return OK;
}

EXPORT void rc_lane_close(struct lane *lane) {
  if (!lane) return;
  if (lane->stream) cuStreamSynchronize(lane->stream);
  for (unsigned i = 0; i < lane->slots; i++)
    if (lane->done[i]) cuEventDestroy_v2(lane->done[i]);
  if (lane->stream) cuStreamDestroy_v2(lane->stream);
  free(lane);
}

static int move_all(bool writing, int fd, char *data, size_t size, uint64_t offset) {
  while (size) {
    ssize_t moved = writing ? pwrite(fd, data, size, offset) : pread(fd, data, size, offset);
    if (moved == 0) return SHORT;
    if (moved < 0 && errno != EINTR) return SEE_ERRNO;
    if (moved > 0) data += moved, size -= moved, offset += moved;
  }
  return OK;
}

/* From the file or its mapping, at `offset` and on, to the runs. The last copies are still under
 * way on return. */
EXPORT int rc_lane_load(struct lane *lane, int fd, const char *mapped, uint64_t offset,
                        const struct run *runs, size_t count) {
  for (const struct run *run = runs; run < runs + count; run++)
    for (uint64_t at = 0, size; at < run->size; at += size, offset += size) {
      unsigned slot = lane->turn++ % lane->slots;
      char *data = lane->ring + slot * lane->slot_size;
      size = smaller(lane->slot_size, run->size - at);
      TRY(cuEventSynchronize, lane->done[slot]);
      if (mapped) memcpy(data, mapped + offset, size);
      int outcome = mapped ? OK : move_all(false, fd, data, size, offset);
      if (outcome) return outcome;
      TRY(cuMemcpyHtoDAsync_v2, run->address + at, data, size, lane->stream);
      TRY(cuEventRecord, lane->done[slot], lane->stream);
    }
  return OK;
}

/* From the runs to the file, at `offset` and on. */
EXPORT int rc_lane_save(struct lane *lane, int fd, uint64_t offset, const struct run *runs,
                        size_t count) {
  const struct run *run = runs, *end = runs + count;
  size_t sizes[MAX_SLOTS];
  for (uint64_t asked = 0, written = 0, at = 0; run < end || written < asked;) {
    bool ask = run < end && asked - written < lane->slots;
    unsigned slot = (ask ? asked++ : written++) % lane->slots;
    char *data = lane->ring + slot * lane->slot_size;
    if (ask) {
      sizes[slot] = smaller(lane->slot_size, run->size - at);
      TRY(cuMemcpyDtoHAsync_v2, data, run->address + at, sizes[slot], lane->stream);
      TRY(cuEventRecord, lane->done[slot], lane->stream);
      if ((at += sizes[slot]) == run->size) run++, at = 0;
    } else {
      TRY(cuEventSynchronize, lane->done[slot]);
      int outcome = move_all(true, fd, data, sizes[slot], offset);
      if (outcome) return outcome;
      offset += sizes[slot];
    }
  }
  return OK;
}

/* Direct reads hurt on FUSE and network file systems, which depend on read-ahead. */
static bool on_local_disk(int fd) {
  struct statfs where;
  if (fstatfs(fd, &where)) return false;
  unsigned type = where.f_type;
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == BTRFS_SUPER_MAGIC ||
         type == F2FS_SUPER_MAGIC || type == OVERLAYFS_SUPER_MAGIC;
}

static bool mostly_cached(int fd, size_t size) {
  enum { SAMPLES = 16 };
  char *file = mmap(NULL, size, PROT_READ, MAP_SHARED, fd, 0);
  if (file == MAP_FAILED) return true;
  int cached = 0;
  for (size_t i = 0; i < SAMPLES; i++) {
    unsigned char present = 1;
    mincore(file + (size / SAMPLES * i & ~(size_t)4095), 1, &present);
    cached += present & 1;
  }
  munmap(file, size);
  return cached > SAMPLES / 2;
}

/* A second descriptor that reads past the page cache, where that is faster; otherwise -1. */
EXPORT int rc_open_direct(int fd, size_t size) {
  char path[32];
  if (!on_local_disk(fd) || mostly_cached(fd, size)) return -1;
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  return open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
}

static long faults(void) {
  struct rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

/* A mapping of a file in RAM that is on huge pages, or NULL. On small pages, reading is faster.
 * A file that is too short is left to the reads, which report it where a mapping would crash. */
EXPORT char *rc_map_huge(int fd, size_t size) {
  struct stat status;
  if (fstat(fd, &status) || (size_t)status.st_size < size) return NULL;
  volatile char *file = map_ram_file(fd, size, PROT_READ);
  if (!file) return NULL;
  (void)file[0];
  long before = faults();
  (void)file[HUGE_PAGE - 1];
  if (faults() == before) return (char *)file;
  munmap((char *)file, size);
  return NULL;
}

EXPORT void rc_unmap(char *mapped, size_t size) {
  if (mapped) munmap(mapped, size);
}
