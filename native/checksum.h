/* The checksum of a stored chunk, part of the snapshot format.
 *
 * Pad the chunk with zeros to a multiple of 8 bytes. For little-endian word w at index i, add
 * rc_mix(w + (i + 1) * RC_STEP), modulo 2^64. A sum can be taken in any order, so a GPU computes
 * it as fast as it reads. The mix is a bijection, so a change within one word is always found. */
#ifndef RC_CHECKSUM_H
#define RC_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define RC_STEP 0x9e3779b97f4a7c15ull

/* SplitMix64's finaliser. */
static inline uint64_t rc_mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}

static inline __attribute__((always_inline)) uint64_t rc_sum(const void *data, size_t size) {
  const unsigned char *bytes = data;
  uint64_t sum = 0, position = 0, word;
  size_t whole = size / 8;
  for (size_t i = 0; i < whole; i++) {
    memcpy(&word, bytes + 8 * i, 8);
    sum += rc_mix(word + (position += RC_STEP));
  }
  if (size % 8) {
    word = 0;
    memcpy(&word, bytes + 8 * whole, size % 8);
    sum += rc_mix(word + position + RC_STEP);
  }
  return sum;
}

#endif
