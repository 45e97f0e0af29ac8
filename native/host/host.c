/* Bulk work on host memory, for ray_ckpt.native.host. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "checksum.h"
#include "huge.h"

#define EXPORT __attribute__((visibility("default")))
#define MAX_RANGES 256
#define COLLAPSE 25       /* MADV_COLLAPSE, Linux 6.1 */
#define POPULATE_WRITE 23 /* MADV_POPULATE_WRITE, Linux 5.14 */

enum { OK = 0, SEE_ERRNO = -1, SHORT = -2, MISMATCH = -3 };

struct extent {
  uint64_t pid, address, size;
};

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

__attribute__((target("avx512f,avx512dq"))) static uint64_t sum_avx512(const void *p, size_t n) {
  return rc_sum(p, n);
}

__attribute__((target("avx2"))) static uint64_t sum_avx2(const void *p, size_t n) {
  return rc_sum(p, n);
}

EXPORT uint64_t rc_checksum(const void *data, size_t size) {
  if (__builtin_cpu_supports("avx512dq")) return sum_avx512(data, size);
  if (__builtin_cpu_supports("avx2")) return sum_avx2(data, size);
  return rc_sum(data, size);
}

/* Reading, unlike mapping, turns a truncated file into an error instead of SIGBUS. */
static int read_all(int fd, char *to, uint64_t size, uint64_t offset) {
  for (uint64_t done = 0; done < size;) {
    ssize_t got = pread(fd, to + done, size - done, offset + done);
    if (got == 0) return SHORT;
    if (got < 0 && errno != EINTR) return SEE_ERRNO;
    if (got > 0) done += got;
  }
  return OK;
}

EXPORT int rc_checksum_file(int fd, uint64_t offset, uint64_t size, uint64_t chunk,
                            uint64_t *sums) {
  char *buffer = malloc(chunk);
  int status = buffer ? OK : SEE_ERRNO;
  for (uint64_t at = 0; at < size && status == OK; at += chunk) {
    uint64_t length = smaller(chunk, size - at);
    status = read_all(fd, buffer, length, offset + at);
    if (status == OK) *sums++ = rc_checksum(buffer, length);
  }
  free(buffer);
  return status;
}

/* MADV_COLLAPSE ignores the mount's huge= option, but wants one page present in each range. */
EXPORT int rc_make_huge(int fd, uint64_t size) {
  uint64_t whole = size / HUGE_PAGE * HUGE_PAGE;
  if (ftruncate(fd, size)) return SEE_ERRNO;
  char *file = map_ram_file(fd, whole, PROT_READ | PROT_WRITE);
  if (!file) return OK;
  for (uint64_t at = 0; at < whole; at += HUGE_PAGE)
    if (madvise(file + at, 4096, POPULATE_WRITE) || madvise(file + at, HUGE_PAGE, COLLAPSE)) break;
  munmap(file, whole);
  return OK;
}

/* Write `size` bytes to the extents from (*next, *skip) on, and move that position past them. */
static int scatter(char *data, uint64_t size, const struct extent **next, uint64_t *skip,
                   const struct extent *end) {
  while (size) {
    struct iovec remote[MAX_RANGES], local = {data, 0};
    int count = 0;
    if (*next == end) return SHORT;
    uint64_t pid = (*next)->pid;
    while (local.iov_len < size && count < MAX_RANGES && *next < end && (*next)->pid == pid) {
      uint64_t length = smaller((*next)->size - *skip, size - local.iov_len);
      remote[count++] = (struct iovec){(void *)((*next)->address + *skip), length};
      local.iov_len += length;
      if ((*skip += length) == (*next)->size) ++*next, *skip = 0;
    }
    ssize_t wrote = process_vm_writev(pid, &local, 1, remote, count, 0);
    if (wrote != (ssize_t)local.iov_len) {
      if (wrote >= 0) errno = EFAULT;
      return SEE_ERRNO;
    }
    data += wrote, size -= wrote;
  }
  return OK;
}

EXPORT int rc_fill(int fd, uint64_t offset, uint64_t size, uint64_t chunk, const uint64_t *sums,
                   const struct extent *next, uint64_t count) {
  const struct extent *end = next + count;
  uint64_t skip = offset;
  while (next < end && skip >= next->size) skip -= next++->size;
  char *buffer = malloc(chunk);
  int status = buffer ? OK : SEE_ERRNO;
  for (uint64_t at = offset; at < offset + size && status == OK; at += chunk) {
    uint64_t length = smaller(chunk, offset + size - at);
    status = read_all(fd, buffer, length, at);
    if (status == OK && rc_checksum(buffer, length) != sums[at / chunk]) status = MISMATCH;
    if (status == OK) status = scatter(buffer, length, &next, &skip, end);
  }
  free(buffer);
  return status;
}
