/* Mapping a file in RAM so that its huge pages can be mapped as such. */
#ifndef RC_HUGE_H
#define RC_HUGE_H

#include <linux/magic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/vfs.h>

#define HUGE_PAGE ((size_t)2 << 20)

/* The first `size` bytes, whole huge pages, at an aligned address. NULL for a file elsewhere. */
static inline char *map_ram_file(int fd, size_t size, int protection) {
  struct statfs where;
  if (!size || fstatfs(fd, &where) || where.f_type != TMPFS_MAGIC) return NULL;
  char *area = mmap(NULL, size + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) return NULL;
  size_t slack = -(uintptr_t)area % HUGE_PAGE;
  char *file = area + slack;
  if (slack) munmap(area, slack);
  munmap(file + size, HUGE_PAGE - slack);
  if (mmap(file, size, protection, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED) return file;
  munmap(file, size);
  return NULL;
}

#endif
