/* Checksums, searches and copies large amounts of host memory. ray_ckpt/native/bulk.py wraps it. */
#ifndef RC_BULK_H
#define RC_BULK_H

#define _GNU_SOURCE
#include "files.h"

#define EXPORT __attribute__((visibility("default")))

EXPORT uint64_t rc_checksum(const void *data, size_t size);

#endif
