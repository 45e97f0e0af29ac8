/* From the GPU to files. A lane is one thread's own slots: while the GPU's DMA fills one, the
 * thread writes another. Threads that wrote to one file would wait for its lock. */
#include "transfer.h"

/* Close the lane after a failure too. */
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
