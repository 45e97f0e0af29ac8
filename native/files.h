/* Reads and writes that retry until complete, and the status codes of native/bulk and transfer. */
#ifndef RC_FILES_H
#define RC_FILES_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

/* SHORT means that the file ended early, and MISMATCH that a checksum is wrong. */
enum { OK = 0, SEE_ERRNO = -1, SHORT = -2, MISMATCH = -3 };

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline int move_all(bool writing, int fd, char *data, size_t size, uint64_t offset) {
  while (size) {
    ssize_t moved = writing ? pwrite(fd, data, size, offset) : pread(fd, data, size, offset);
    if (moved == 0) return SHORT;
    if (moved < 0 && errno != EINTR) return SEE_ERRNO;
    if (moved > 0) data += moved, size -= moved, offset += moved;
  }
  return OK;
}

#endif
