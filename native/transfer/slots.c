/* Finds the driver's functions and sets up slots, for both loading and saving. */
#include "transfer.h"

#define DEFINE_CALL(name, ...) int (*name)(__VA_ARGS__);
CALLS(DEFINE_CALL)

__thread const char *failed_call;
static bool ready;

EXPORT const char *rc_failed_call(void) { return failed_call; }

static void find_driver(void) {
  CU_FIND_ALL(CALLS, ready);
}

int open_slots(struct slots *slots, char *memory, size_t size, unsigned count) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, find_driver);
  if (!ready) return errno = ELIBACC, SEE_ERRNO;
  if (!size || size % 4096 || count < 2 || count > MAX_SLOTS) return errno = EINVAL, SEE_ERRNO;
  *slots = (struct slots){.memory = memory, .size = size, .count = count};
  TRY(cuStreamCreate, &slots->stream, NON_BLOCKING);
  for (unsigned i = 0; i < count; i++) TRY(cuEventCreate, &slots->done[i], DISABLE_TIMING);
  return OK;
}
