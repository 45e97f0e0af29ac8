/* Lets a preloaded library tell the owner a fact, with an empty file in the engine's run folder. */
#ifndef RC_MARKER_H
#define RC_MARKER_H

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A direct system call keeps the file from being recorded as one that the engine wrote. */
static inline void leave_marker(const char *name) {
  const char *folder = getenv("RAY_CKPT_RUN_DIR");
  char path[PATH_MAX];
  if (!folder || snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return;
  int fd = syscall(SYS_open, path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (fd >= 0) close(fd);
}

#endif
