/* Checksums of files, and the page fill: copying saved pages into restored processes. */
#include "bulk.h"

#include <stdlib.h>
#include <sys/uio.h>

#include "checksum.h"

#define MAX_RANGES 256
#define BLOCK 512
#define AHEAD 8192 /* how far to prefetch; the CPU's own prefetch stops at every 4 KiB */

/* Where the next `size` bytes of a blob belong. */
struct extent {
  uint64_t pid, address, size;
};

/* Copy whole blocks and checksum the copied words, in one pass. */
static inline __attribute__((always_inline)) uint64_t copy_and_sum(char *restrict to,
                                                                   const char *restrict from,
                                                                   size_t size) {
  uint64_t sum = 0, position = 0, word;
  for (const char *end = from + size; from < end; from += BLOCK, to += BLOCK) {
    for (size_t line = 0; line < BLOCK; line += 64) __builtin_prefetch(from + AHEAD + line, 0, 2);
    for (size_t i = 0; i < BLOCK / 8; i++) {
      memcpy(&word, from + 8 * i, 8);
      memcpy(to + 8 * i, &word, 8);
      sum += rc_mix(word + (position += RC_STEP));
    }
  }
  return sum;
}

#define SUM_WITH(name, instructions)                                                        \
  __attribute__((target(instructions))) static uint64_t name(const char *data, size_t size, \
                                                             char *copy) {                  \
    return copy ? copy_and_sum(copy, data, size) : rc_sum(data, size);                      \
  }
SUM_WITH(sum_avx512, "avx512f,avx512dq")
SUM_WITH(sum_avx2, "avx2")
SUM_WITH(sum_sse2, "sse2")

/* Checksum the data, and copy it to `copy` unless that is NULL. */
static uint64_t sum(const char *data, size_t size, char *copy) {
  if (__builtin_cpu_supports("avx512dq")) return sum_avx512(data, size, copy);
  return (__builtin_cpu_supports("avx2") ? sum_avx2 : sum_sse2)(data, size, copy);
}

EXPORT uint64_t rc_checksum(const void *data, size_t size) { return sum(data, size, NULL); }

EXPORT int rc_checksum_file(int fd, uint64_t offset, uint64_t size, uint64_t chunk,
                            uint64_t *sums) {
  char *buffer = malloc(chunk);
  int status = buffer ? OK : SEE_ERRNO;
  for (uint64_t at = 0; at < size && status == OK; at += chunk) {
    uint64_t length = smaller(chunk, size - at);
    status = move_all(false, fd, buffer, length, offset + at);
    if (status == OK) *sums++ = rc_checksum(buffer, length);
  }
  free(buffer);
  return status;
}

/* Write `size` bytes to the processes, starting `*skip` bytes into the extent `*next`. Advances
 * both past what was written. */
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

/* Verify a range of a file chunk by chunk, and write it to the extents. Reads from `mapped` unless
 * that is NULL. */
EXPORT int rc_fill(int fd, const char *mapped, uint64_t offset, uint64_t size, uint64_t chunk,
                   const uint64_t *sums, const struct extent *next, uint64_t count) {
  const struct extent *end = next + count;
  uint64_t skip = offset;
  while (next < end && skip >= next->size) skip -= next++->size;
  char *buffer = aligned_alloc(BLOCK, (chunk + BLOCK - 1) / BLOCK * BLOCK);
  int status = buffer ? OK : SEE_ERRNO;
  for (uint64_t at = offset; at < offset + size && status == OK; at += chunk) {
    uint64_t length = smaller(chunk, offset + size - at), found = 0;
    if (mapped && length % BLOCK == 0)
      found = sum(mapped + at, length, buffer);
    else if ((status = move_all(false, fd, buffer, length, at)) == OK)
      found = sum(buffer, length, NULL);
    if (status == OK && found != sums[at / chunk]) status = MISMATCH;
    if (status == OK) status = scatter(buffer, length, &next, &skip, end);
  }
  free(buffer);
  return status;
}
