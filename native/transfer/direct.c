/* Decides whether to read a file with direct I/O (O_DIRECT), which bypasses the page cache. */
#include "transfer.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/vfs.h>

/* Direct reads hurt on FUSE and network file systems, which depend on read-ahead. */
static bool on_local_disk(int fd) {
  struct statfs where;
  if (fstatfs(fd, &where)) return false;
  unsigned type = where.f_type;
  return type == EXT4_SUPER_MAGIC || type == XFS_SUPER_MAGIC || type == BTRFS_SUPER_MAGIC ||
         type == F2FS_SUPER_MAGIC || type == OVERLAYFS_SUPER_MAGIC;
}

/* Whether most of the file is in the page cache already, judging by a few of its pages. */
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

/* Return a second descriptor for the file, with O_DIRECT, or -1 if that would not be faster. */
EXPORT int rc_open_direct(int fd, size_t size) {
  char path[32];
  if (!on_local_disk(fd) || mostly_cached(fd, size)) return -1;
  snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
  return open(path, O_RDONLY | O_DIRECT | O_CLOEXEC);
}
