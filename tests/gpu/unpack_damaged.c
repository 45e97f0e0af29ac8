/* Unpacks damaged and truncated chunks in buffers of their exact size. Build with AddressSanitizer. */
#include <stdlib.h>
#include <string.h>

#include "packing.h"

int main(void) {
  rc_quad *chunk = malloc(RC_CHUNK);
  const unsigned sizes[] = {0, 4, 4096, 1443968, 1445888, 1771648, 1839104, RC_CHUNK - 4096};
  for (unsigned format = 0; format <= RC_FORMATS + 1; format++)
    for (unsigned i = 0; i < sizeof sizes / sizeof *sizes; i++) {
      uint32_t *packed = malloc(sizes[i]), words = sizes[i] / 4;
      memset(packed, 0, sizes[i]); /* every value is an exception */
      for (unsigned at = 0; at < words && at < RC_HEADER; at++)
        packed[at] = at % 3 ? (unsigned)random() * 2 : at % 2 ? ~0u - at % 7 : sizes[i] - at % 7;
      if (words) packed[0] = packed[0] << 8 | format;
      for (unsigned lane = 0; lane < RC_LANES; lane += lane < 500 ? 25 : 1)
        rc_unpack_lane(packed, sizes[i], chunk, lane);
      free(packed);
    }
  free(chunk);
}
