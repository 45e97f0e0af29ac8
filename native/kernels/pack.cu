/* Compresses chunks into the format of packing.h. Each block of threads works on one chunk. */
#include "../packing.h"

/* Chunk i is written at offset i * 2 MiB of `packed`, and its size to sizes[i]. A size of 2 MiB
 * means that packing would not help, and that the chunk must be stored as it is. */
extern "C" __global__ void __launch_bounds__(RC_LANES)
    rc_pack(const rc_quad *__restrict__ memory, uint32_t *__restrict__ packed, uint32_t *sizes) {
  __shared__ rc_plan plan;
  const rc_quad *chunk = memory + (uint64_t)blockIdx.x * (RC_CHUNK / 16);
  uint32_t *out = packed + (uint64_t)blockIdx.x * (RC_CHUNK / 4);
  rc_pack_sample(&plan, chunk, threadIdx.x);
  __syncthreads();
  rc_pack_count(&plan, chunk, threadIdx.x);
  __syncthreads();
  unsigned size = rc_pack_write(&plan, chunk, out, threadIdx.x);
  if (threadIdx.x == 0) sizes[blockIdx.x] = size;
}
