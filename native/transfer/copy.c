/* Copies from a mapped file into a pinned slot. This is the slowest step of a load from RAM. */
#include "transfer.h"

#include <immintrin.h>
#include <string.h>

#define LINE 64
#define READ_AHEAD 4096 /* the processor's own prefetch stops at every 4 KiB */
#define WRITE_AHEAD 1024

/* Prefetches the destination too, or each store would wait for its cache line. Non-temporal
 * stores are slower with many threads: the data then crosses RAM three times. */
__attribute__((target("avx512f,prfchw"))) static void copy_lines(char *to, const char *from,
                                                                 size_t size) {
  for (size_t at = 0; at < size; at += LINE) {
    _mm_prefetch(from + at + READ_AHEAD, _MM_HINT_T1);
    __builtin_prefetch(to + at + WRITE_AHEAD, 1);
    _mm512_storeu_si512(to + at, _mm512_loadu_si512(from + at));
  }
}

void copy_to_slot(char *to, const char *from, size_t size) {
  if (size % LINE == 0 && __builtin_cpu_supports("avx512f"))
    copy_lines(to, from, size);
  else
    memcpy(to, from, size);
}
