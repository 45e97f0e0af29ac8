/* Copies from the GPU to files. Each thread has slots of its own, called a "lane": while the GPU
 * fills one slot, the thread writes out another. Unlike in load.c, threads do not share a file,
 * because they would wait for each other on the kernel's lock for it. */
#include "transfer.h"

/* The caller must call rc_lane_close even if this fails. */
EXPORT int rc_lane_open(struct slots **lane, char *memory, size_t size, unsigned count) {
  return (*lane = calloc(1, sizeof **lane)) ? open_slots(*lane, memory, size, count) : SEE_ERRNO;
}

EXPORT void rc_lane_close(struct slots *lane) {
  if (!lane) return;
  if (lane->stream) cuStreamSynchronize(lane->stream);
  for (unsigned i = 0; i < lane->count; i++)
    if (lane->done[i]) cuEventDestroy_v2(lane->done[i]);
  if (lane->stream) cuStreamDestroy_v2(lane->stream);
  free(lane);
}

/* Write the runs to the file, one after the other from `offset`. Each round of the loop asks the GPU
 * to fill a free slot if there is one, and otherwise writes out the oldest slot. */
EXPORT int rc_lane_save(struct slots *lane, int fd, uint64_t offset, const struct run *runs,
                        size_t count) {
  const struct run *run = runs, *end = runs + count;
  size_t sizes[MAX_SLOTS];
  for (uint64_t asked = 0, written = 0, at = 0; run < end || written < asked;) {
    bool ask = run < end && asked - written < lane->count;
    unsigned slot = (ask ? asked++ : written++) % lane->count;
    char *data = lane->memory + slot * lane->size;
    if (ask) {
      sizes[slot] = smaller(lane->size, run->size - at);
      TRY(cuMemcpyDtoHAsync_v2, data, run->address + at, sizes[slot], lane->stream);
      TRY(cuEventRecord, lane->done[slot], lane->stream);
      if ((at += sizes[slot]) == run->size) run++, at = 0;
    } else {
      TRY(cuEventSynchronize, lane->done[slot]);
      int outcome = move_all(true, fd, data, sizes[slot], offset);
      if (outcome) return outcome;
      offset += sizes[slot];
    }
  }
  return OK;
}
