/* A keyed hash of a chunk of GPU memory, which tells whether the chunk has changed.
 *
 * It is the NH hash with four Toeplitz shifts of the key, as in UMAC (Black et al., 1999), in two
 * levels: each lane (see kernel.h) hashes its 4 KiB to 32 bytes, and those are hashed again. For a
 * random key, two different chunks collide at either level with a chance of at most 2^-128. */
#ifndef RC_FINGERPRINT_H
#define RC_FINGERPRINT_H

#include "kernel.h"

#define RC_PASSES 4u
#define RC_ROUNDS (RC_CHUNK / RC_LANES / 16)
#define RC_SECOND_KEY (RC_ROUNDS + RC_PASSES)                  /* in quads */
#define RC_KEY_QUADS (RC_SECOND_KEY + 2 * RC_LANES + RC_PASSES) /* as in kernels/fingerprint.py */

RC_INLINE void rc_nh(uint64_t *sums, rc_quad m, const rc_quad *key) {
  RC_UNROLL
  for (unsigned pass = 0; pass < RC_PASSES; pass++) {
    rc_quad k = key[pass];
    sums[pass] += (uint64_t)(m.word[0] + k.word[0]) * (m.word[1] + k.word[1]);
    sums[pass] += (uint64_t)(m.word[2] + k.word[2]) * (m.word[3] + k.word[3]);
  }
}

/* Adds the lane's share to four sums. Their totals over all lanes are the fingerprint. */
RC_INLINE void rc_fingerprint_lane(uint64_t *sums, const rc_quad *chunk, const rc_quad *key,
                                   unsigned lane) {
  uint64_t first[RC_PASSES] = {0};
  for (unsigned round = 0; round < RC_ROUNDS; round++)
    rc_nh(first, chunk[round * RC_LANES + lane], key + round);
  RC_UNROLL
  for (unsigned half = 0; half < 2; half++) {
    uint64_t a = first[2 * half], b = first[2 * half + 1];
    rc_quad m = {{(uint32_t)a, (uint32_t)(a >> 32), (uint32_t)b, (uint32_t)(b >> 32)}};
    rc_nh(sums, m, key + RC_SECOND_KEY + 2 * lane + half);
  }
}

#endif
