/* Bulk work on host memory, for ray_ckpt.native.host. */
#ifndef RC_HOST_H
#define RC_HOST_H

#define _GNU_SOURCE
#include "files.h"

#define EXPORT __attribute__((visibility("default")))

#endif
