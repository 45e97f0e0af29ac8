/* Bulk work on host memory, for ray_ckpt.native.host. */
#ifndef RC_HOST_H
#define RC_HOST_H

#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

enum { OK = 0, SEE_ERRNO = -1, SHORT = -2, MISMATCH = -3 };

#endif
