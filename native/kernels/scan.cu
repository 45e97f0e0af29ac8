/* Computes the checksum of each 2 MiB chunk (see checksum.h), and whether the chunk contains
 * anything but zeros. Each block of 512 threads works on one chunk. */
typedef unsigned long long word;

#define THREADS 512
#define PAIRS ((2 << 20) / 16)
#define STEP 0x9e3779b97f4a7c15ull

static __device__ __forceinline__ word mix(word x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rc_scan(const ulonglong2 *__restrict__ memory, word *sums, unsigned char *used) {
  __shared__ word partial[THREADS];
  const ulonglong2 *chunk = memory + (word)blockIdx.x * PAIRS;
  word sum = 0, bits = 0;
#pragma unroll 4
  for (unsigned round = 0; round < PAIRS / THREADS; round++) {
    unsigned i = round * THREADS + threadIdx.x;
    ulonglong2 pair = chunk[i];
    sum += mix(pair.x + (2ull * i + 1) * STEP) + mix(pair.y + (2ull * i + 2) * STEP);
    bits |= pair.x | pair.y;
  }
  partial[threadIdx.x] = sum;
  int any = __syncthreads_or(bits != 0);
#pragma unroll 1
  for (unsigned half = THREADS / 2; half; half /= 2) {
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
    __syncthreads();
  }
  if (threadIdx.x == 0) {
    sums[blockIdx.x] = partial[0];
    used[blockIdx.x] = any != 0;
  }
}
