/* Computes the checksum of a packed chunk of GPU memory on the CPU, by unpacking it. */
#include "bulk.h"

#include <stdlib.h>

#include "packing.h"

EXPORT int rc_checksum_packed(int fd, uint64_t offset, uint32_t size, uint64_t *sum) {
  uint32_t *packed = malloc(size);
  rc_quad *chunk = calloc(1, RC_CHUNK);
  int status = packed && chunk ? move_all(false, fd, (char *)packed, size, offset) : SEE_ERRNO;
  if (status == OK) {
    for (unsigned lane = 0; lane < RC_LANES; lane++) rc_unpack_lane(packed, size, chunk, lane);
    *sum = rc_checksum(chunk, RC_CHUNK);
  }
  free(packed);
  free(chunk);
  return status;
}
