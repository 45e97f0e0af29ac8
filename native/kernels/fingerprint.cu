/* Computes each chunk's 32-byte fingerprint (see fingerprint.h), with one thread block a chunk. */
#include "../fingerprint.h"

extern "C" __global__ void __launch_bounds__(RC_LANES)
    rc_fingerprint(const rc_quad *__restrict__ memory, const rc_quad *__restrict__ key,
                   uint64_t *fingerprints) {
  __shared__ unsigned long long totals[RC_PASSES];
  uint64_t sums[RC_PASSES] = {0};
  if (threadIdx.x < RC_PASSES) totals[threadIdx.x] = 0;
  rc_fingerprint_lane(sums, memory + (uint64_t)blockIdx.x * (RC_CHUNK / 16), key, threadIdx.x);
  __syncthreads();
  RC_UNROLL
  for (unsigned pass = 0; pass < RC_PASSES; pass++) {
    unsigned long long sum = sums[pass];
    for (unsigned step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) atomicAdd(&totals[pass], sum);
  }
  __syncthreads();
  if (threadIdx.x < RC_PASSES) fingerprints[blockIdx.x * RC_PASSES + threadIdx.x] = totals[threadIdx.x];
}
