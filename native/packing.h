/* Lossless packing of a chunk of floating-point numbers, part of the snapshot format.
 *
 * Weights use few exponents. Each becomes a 3-bit code for one of the chunk's seven most common,
 * or code 0 and a byte in a list of exceptions. A packed chunk, in little-endian 32-bit words:
 *
 *   0, 1      a byte for the format (1 to 4), then the exponents of codes 1 to 7
 *   2 to 31   zeros
 *   32 on     for each lane, the byte offset of its first exception
 *   544 on    the groups. Group g of lane l is the chunk's (512 g + l)th run of 32 values. It
 *             becomes P words: three bit planes of the codes, then the values' other bits end to
 *             end. Its word j lies at 512 (P g + j) + l, so that neighbouring lanes read together.
 *
 * The exceptions follow, lane by lane, and zeros up to a multiple of 4096 bytes. */
#ifndef RC_PACKING_H
#define RC_PACKING_H

#include "kernel.h"

#define RC_FORMATS 4u
#define RC_STARTS 32u
#define RC_HEADER (RC_STARTS + RC_LANES)
#define RC_SAMPLES 1024u
#define RC_MOST_PACKED (RC_CHUNK / 16 * 15) /* a smaller saving is not worth the unpacking */

typedef struct {
  unsigned width, shift, bits; /* a value's bits, and the position and bits of its exponent */
} rc_format;

/* Runs the statement with `format` as a constant, so that its loops unroll into registers. */
#define RC_CASE(id, width, shift, bits, ...)       \
  case id: {                                       \
    const rc_format format = {width, shift, bits}; \
    __VA_ARGS__;                                   \
  } break;
#define RC_WITH_FORMAT(id, ...)                      \
  switch (id) {                                      \
    RC_CASE(1, 16, 7, 8, __VA_ARGS__)  /* BF16 */    \
    RC_CASE(2, 16, 10, 5, __VA_ARGS__) /* FP16 */    \
    RC_CASE(3, 8, 3, 4, __VA_ARGS__)   /* FP8 E4M3 */ \
    RC_CASE(4, 32, 23, 8, __VA_ARGS__) /* FP32 */    \
  }

/* The state that the lanes share while they pack a chunk. A table is words 0 and 1 above. */
typedef struct {
  uint64_t tables[RC_FORMATS];
  uint32_t estimates[RC_FORMATS], exceptions[RC_LANES];
} rc_plan;

RC_INLINE unsigned rc_low(unsigned value, unsigned bits) {
  return bits < 32 ? value & ((1u << bits) - 1) : value;
}
RC_INLINE unsigned rc_groups(rc_format f) { return RC_CHUNK / RC_LANES / 4 / f.width; }
RC_INLINE unsigned rc_group_words(rc_format f) { return 3 + f.width - f.bits; }
RC_INLINE unsigned rc_fixed_size(rc_format f) {
  return 4 * (RC_HEADER + rc_groups(f) * rc_group_words(f) * RC_LANES);
}

RC_INLINE unsigned rc_code(uint64_t table, unsigned exponent) {
  unsigned code = 0;
  RC_UNROLL
  for (unsigned c = 1; c < 8; c++) code = (table >> 8 * c & 255) == exponent ? c : code;
  return code;
}

RC_INLINE unsigned rc_value(rc_format f, const rc_quad *group, unsigned i) {
  return rc_low(group[i * f.width / 128].word[i * f.width / 32 % 4] >> i * f.width % 32, f.width);
}

RC_INLINE void rc_sample_as(rc_format f, unsigned id, rc_plan *plan, const uint32_t *words) {
  uint16_t seen[256] = {0};
  RC_LOOP
  for (unsigned i = 0; i < RC_SAMPLES; i++) {
    unsigned stride = RC_CHUNK / 4 / RC_SAMPLES, word = words[i * stride + i * 73 % stride];
    for (unsigned at = 0; at < 32; at += f.width) seen[rc_low(word >> (at + f.shift), f.bits)]++;
  }
  unsigned missed = RC_SAMPLES * 32 / f.width;
  uint64_t table = id;
  RC_LOOP
  for (unsigned code = 1; code < 8; code++) {
    unsigned best = 0;
    RC_LOOP
    for (unsigned e = 1; e < 1u << f.bits; e++) best = seen[e] > seen[best] ? e : best;
    table |= (uint64_t)best << 8 * code;
    missed -= seen[best], seen[best] = 0;
  }
  plan->tables[id - 1] = table;
  plan->estimates[id - 1] = rc_fixed_size(f) + missed * (RC_CHUNK / 4 / RC_SAMPLES);
}

/* Step 1 of 3: four lanes, in different warps, each estimate one format's size from a sample. */
RC_INLINE void rc_pack_sample(rc_plan *plan, const rc_quad *chunk, unsigned lane) {
  unsigned id = lane % 32 ? 0 : lane / 32 + 1;
  rc_format tried = {0, 0, 0};
  RC_WITH_FORMAT(id, tried = format);
  if (tried.width) rc_sample_as(tried, id, plan, (const uint32_t *)chunk);
}

/* The table of the best format, or 0 if no format saves enough. */
RC_INLINE uint64_t rc_chosen(const rc_plan *plan) {
  unsigned best = 0;
  for (unsigned i = 1; i < RC_FORMATS; i++)
    best = plan->estimates[i] < plan->estimates[best] ? i : best;
  return plan->estimates[best] <= RC_MOST_PACKED ? plan->tables[best] : 0;
}

RC_INLINE unsigned rc_count_as(rc_format f, uint64_t table, const rc_quad *chunk, unsigned lane) {
  unsigned count = 0, quads = f.width / 4;
  RC_LOOP
  for (unsigned q = 0; q < rc_groups(f) * quads; q++) {
    rc_quad quad = chunk[(q / quads * RC_LANES + lane) * quads + q % quads];
    RC_UNROLL
    for (unsigned i = 0; i < 128 / f.width; i++)
      count += !rc_code(table, rc_low(rc_value(f, &quad, i) >> f.shift, f.bits));
  }
  return count;
}

/* Step 2: count the lane's exceptions. */
RC_INLINE void rc_pack_count(rc_plan *plan, const rc_quad *chunk, unsigned lane) {
  uint64_t table = rc_chosen(plan);
  RC_WITH_FORMAT(table & 255, plan->exceptions[lane] = rc_count_as(format, table, chunk, lane));
}

RC_INLINE unsigned rc_write_as(rc_format f, uint64_t table, const rc_plan *plan,
                               const rc_quad *chunk, uint32_t *out, unsigned lane) {
  unsigned next = 0, end = rc_fixed_size(f), other_bits = f.width - f.bits;
  RC_LOOP
  for (unsigned l = 0; l < RC_LANES; l++) next = l == lane ? end : next, end += plan->exceptions[l];
  unsigned size = (end + 4095) / 4096 * 4096;
  if (size > RC_MOST_PACKED) return RC_CHUNK;

  uint8_t *bytes = (uint8_t *)out;
  unsigned limit = next + plan->exceptions[lane]; /* in case the chunk has changed since step 2 */
  if (lane < RC_STARTS) out[lane] = lane < 2 ? (uint32_t)(table >> 32 * lane) : 0;
  out[RC_STARTS + lane] = next;
  RC_LOOP
  for (unsigned at = end + lane; at < size; at += RC_LANES) bytes[at] = 0;
  RC_LOOP
  for (unsigned g = 0; g < rc_groups(f); g++) {
    rc_quad group[8];
    uint32_t packed[3 + 24] = {0};
    RC_UNROLL
    for (unsigned q = 0; q < f.width / 4; q++)
      group[q] = chunk[(g * RC_LANES + lane) * (f.width / 4) + q];
    RC_UNROLL
    for (unsigned i = 0; i < 32; i++) {
      unsigned value = rc_value(f, group, i), exponent = rc_low(value >> f.shift, f.bits);
      unsigned code = rc_code(table, exponent), at = 3 * 32 + i * other_bits;
      unsigned other = value >> (f.shift + f.bits) << f.shift | rc_low(value, f.shift);
      if (!code && next < limit) bytes[next++] = exponent;
      packed[0] |= (code & 1) << i, packed[1] |= (code >> 1 & 1) << i, packed[2] |= code >> 2 << i;
      packed[at / 32] |= other << at % 32;
      if (at % 32 + other_bits > 32) packed[at / 32 + 1] |= other >> (32 - at % 32);
    }
    RC_UNROLL
    for (unsigned j = 0; j < rc_group_words(f); j++)
      out[RC_HEADER + (g * rc_group_words(f) + j) * RC_LANES + lane] = packed[j];
  }
  return size;
}

/* Step 3: write the lane's part. Returns the packed size, or RC_CHUNK if nothing was written. */
RC_INLINE unsigned rc_pack_write(const rc_plan *plan, const rc_quad *chunk, uint32_t *out,
                                 unsigned lane) {
  uint64_t table = rc_chosen(plan);
  RC_WITH_FORMAT(table & 255, return rc_write_as(format, table, plan, chunk, out, lane));
  return RC_CHUNK;
}

RC_INLINE void rc_unpack_as(rc_format f, const uint32_t *in, unsigned size, rc_quad *chunk,
                            unsigned lane) {
  if (size < rc_fixed_size(f)) return;
  uint64_t table = (uint64_t)in[1] << 32 | in[0];
  unsigned next = in[RC_STARTS + lane], other_bits = f.width - f.bits;
  RC_LOOP
  for (unsigned g = 0; g < rc_groups(f); g++) {
    rc_quad group[8] = {{{0}}};
    uint32_t packed[3 + 24];
    RC_UNROLL
    for (unsigned j = 0; j < rc_group_words(f); j++)
      packed[j] = in[RC_HEADER + (g * rc_group_words(f) + j) * RC_LANES + lane];
    RC_UNROLL
    for (unsigned i = 0; i < 32; i++) {
      unsigned code = (packed[0] >> i & 1) | (packed[1] >> i & 1) << 1 | (packed[2] >> i & 1) << 2;
      unsigned at = 3 * 32 + i * other_bits, other = packed[at / 32] >> at % 32;
      unsigned exponent = table >> 8 * code & 255;
      if (!code) exponent = next < size ? ((const uint8_t *)in)[next++] : 0;
      if (at % 32 + other_bits > 32) other |= packed[at / 32 + 1] << (32 - at % 32);
      other = rc_low(other, other_bits);
      unsigned value = (other >> f.shift << f.bits | exponent) << f.shift | rc_low(other, f.shift);
      group[i * f.width / 128].word[i * f.width / 32 % 4] |= value << i * f.width % 32;
    }
    RC_UNROLL
    for (unsigned q = 0; q < f.width / 4; q++)
      chunk[(g * RC_LANES + lane) * (f.width / 4) + q] = group[q];
  }
}

/* Unpack the lane's part. Even with damaged input, this reads only `size` bytes and writes only
 * within the chunk. The checksum then detects the damage. */
RC_INLINE void rc_unpack_lane(const uint32_t *in, unsigned size, rc_quad *chunk, unsigned lane) {
  if (size < 4) return;
  RC_WITH_FORMAT(in[0] & 255, rc_unpack_as(format, in, size, chunk, lane));
}

#endif
