// A needle describes a byte string well enough to find it in memory, without storing all of it.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct needle {
    uint32_t first_word, size, hash;
};

// FNV-1a. ray_ckpt/native/bulk.py computes the same.
static inline uint32_t needle_hash(const unsigned char *data, size_t size) {
    uint32_t hash = 0x811c9dc5;
    while (size--) hash = (hash ^ *data++) * 0x01000193;
    return hash;
}
