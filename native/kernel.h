/* For code that both a CUDA kernel and the host run. 512 lanes, one per GPU thread, share a chunk.
 * A function never waits for another lane, so the host can run the lanes one after the other. */
#ifndef RC_KERNEL_H
#define RC_KERNEL_H

#include <stdint.h>

#ifdef __CUDACC__
#define RC_INLINE static __device__ __forceinline__
#define RC_UNROLL _Pragma("unroll")
#define RC_LOOP _Pragma("unroll 1") /* keeps the shipped PTX small */
#else
#define RC_INLINE static inline __attribute__((always_inline))
#define RC_UNROLL _Pragma("GCC unroll 32")
#define RC_LOOP
#endif

#define RC_CHUNK (2u << 20)
#define RC_LANES 512u

/* A GPU thread moves this in one instruction. */
typedef struct __attribute__((aligned(16))) {
  uint32_t word[4];
} rc_quad;

#endif
