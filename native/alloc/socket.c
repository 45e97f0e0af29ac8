/* The driver listens on an abstract socket, whose name would collide between copies that share a
 * network namespace. Move it into the folder that is private to the sandbox. */
#include "alloc.h"

#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PREFIX "\0cuda-"

typedef int call(int, const struct sockaddr *, socklen_t);

/* If `address` is the driver's, write its replacement to `moved` and return true. */
static bool move(const struct sockaddr *address, socklen_t size, struct sockaddr_un *moved) {
  const size_t header = offsetof(struct sockaddr_un, sun_path), prefix = sizeof PREFIX - 1;
  if (!address || size < header + prefix || address->sa_family != AF_UNIX) return false;
  const char *name = (const char *)address + header;
  const char *folder = memcmp(name, PREFIX, prefix) ? NULL : getenv("RAY_CKPT_RUN_DIR");
  if (!folder) return false;
  *moved = (struct sockaddr_un){.sun_family = AF_UNIX};
  int length = snprintf(moved->sun_path, sizeof moved->sun_path, "%s/%.*s", folder,
                        (int)(size - header - 1), name + 1);
  return length < (int)sizeof moved->sun_path;
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  static call *next;
  struct sockaddr_un moved;
  if (!next) next = dlsym(RTLD_NEXT, "bind");
  if (!move(address.__sockaddr__, size, &moved)) return next(fd, address.__sockaddr__, size);
  unlink(moved.sun_path); /* unlike an abstract name, a file outlives its socket */
  return next(fd, (struct sockaddr *)&moved, sizeof moved);
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t size) {
  static call *next;
  struct sockaddr_un moved;
  if (!next) next = dlsym(RTLD_NEXT, "connect");
  if (!move(address.__sockaddr__, size, &moved)) return next(fd, address.__sockaddr__, size);
  return next(fd, (struct sockaddr *)&moved, sizeof moved);
}
