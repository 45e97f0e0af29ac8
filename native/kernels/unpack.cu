/* Expands chunks from the format of packing.h. Each block of threads works on one chunk. */
#include "../packing.h"

struct job {
  const uint32_t *packed;
  uint64_t size;
  rc_quad *chunk;
};

extern "C" __global__ void __launch_bounds__(RC_LANES) rc_unpack(const job *jobs) {
  __shared__ job ours; /* the list is in host memory, so read it once */
  if (threadIdx.x == 0) ours = jobs[blockIdx.x];
  __syncthreads();
  rc_unpack_lane(ours.packed, ours.size, ours.chunk, threadIdx.x);
}
