/* Finds the driver's functions and sets up slots, for both loading and saving. */
#include "transfer.h"

#define DEFINE_CALL(name, ...) int (*name)(__VA_ARGS__);
CALLS(DEFINE_CALL)

__thread const char *failed_call;
static bool ready;

EXPORT const char *rc_failed_call(void) { return failed_call; }

/* In a process with the allocator library, our calls must go past that library's gate. */
static void find_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
  void *(*past_gate)(const char *) = dlsym(RTLD_DEFAULT, "rc_driver_function");
  if (!(ready = library)) return;
#define FIND(name, ...) ready &= (name = past_gate ? past_gate(#name) : dlsym(library, #name)) != NULL;
  CALLS(FIND)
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
