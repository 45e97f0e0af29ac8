/* Definitions for code that is compiled both into a CUDA kernel and for the CPU.
 *
 * The work on one chunk is split into 512 "lanes", each of which is one GPU thread. No function
 * waits for another lane, so the CPU can run the lanes one after the other. */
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

/* Sixteen bytes, which a GPU thread loads or stores in one instruction. */
typedef struct __attribute__((aligned(16))) {
  uint32_t word[4];
} rc_quad;

#endif
