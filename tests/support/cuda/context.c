/* Initialisation, devices and primary contexts. */
#include "simulated.h"

struct process process = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
__thread struct context *current;
static __thread struct context *pushed[8];
static __thread int depth;

int enter(bool needs_context) {
  pthread_mutex_lock(&process.lock);
  REQUIRE(process.initialised && !process.forked, NOT_INITIALIZED);
  while (process.state != RUNNING) pthread_cond_wait(&process.changed, &process.lock);
  return needs_context && !(current && current->references) ? INVALID_CONTEXT : 0;
}

void leave(int *entered) {
  (void)entered;
  pthread_mutex_unlock(&process.lock);
}

int ordinal_of(int gpu) {
  for (int i = 0; i < process.count; i++)
    if (process.gpus[i] == gpu) return i;
  return -1;
}

static void in_child(void) {
  pthread_mutex_init(&process.lock, NULL);
  process.forked = true;
}

static int initialise(void) {
  const char *selection = getenv("CUDA_VISIBLE_DEVICES");
  REQUIRE(read_host(&process.host), NO_DEVICE);
  process.count = selection ? 0 : process.host.count;
  memcpy(process.gpus, process.host.gpus, sizeof process.gpus);
  for (const char *at = selection; at && *at; at = strchr(at, ','), at += !!at) {
    unsigned gpu, index = atoi(at);
    if (sscanf(at, "GPU-%2x", &gpu) != 1) {
      if (index >= (unsigned)process.host.count) break;
      gpu = process.host.gpus[index];
    }
    process.gpus[process.count++] = gpu;
  }
  REQUIRE(process.count, NO_DEVICE);
  REQUIRE(!listen_for_checkpoints(), ILLEGAL_STATE);
  open_control();
  pthread_atfork(NULL, NULL, in_child);
  process.initialised = true;
  return 0;
}

EXPORT int cuInit(unsigned flags) {
  REQUIRE(!flags, INVALID_VALUE);
  REQUIRE(!process.forked, NOT_INITIALIZED);
  pthread_mutex_lock(&process.lock);
  int status = process.initialised ? 0 : initialise();
  pthread_mutex_unlock(&process.lock);
  return status;
}

EXPORT int cuGetErrorName(int code, const char **name) {
  *name = code == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
          : code == NOT_INITIALIZED ? "CUDA_ERROR_NOT_INITIALIZED"
          : code == NOT_SUPPORTED   ? "CUDA_ERROR_NOT_SUPPORTED"
                                    : NULL;
  return *name ? 0 : INVALID_VALUE;
}

#define DEVICE(ordinal) \
  ENTER(false);         \
  REQUIRE(ordinal >= 0 && ordinal < process.count, INVALID_DEVICE)

EXPORT int cuDeviceGetCount(int *count) {
  ENTER(false);
  *count = process.count;
  return 0;
}

EXPORT int cuDeviceGetUuid_v2(char *uuid, int ordinal) {
  DEVICE(ordinal);
  memset(uuid, process.gpus[ordinal], 16);
  return 0;
}

EXPORT int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
  DEVICE(ordinal);
  enum { MULTIPROCESSORS = 16, THREADS_EACH = 39, MULTICAST = 132 };
  if (attribute == MULTICAST) return *value = process.host.links == NVSWITCH, 0;
  if (attribute == MULTIPROCESSORS || attribute == THREADS_EACH) return *value = 8, 0;
  REQUIRE(attribute == CU_VIRTUAL_RDMA, INVALID_VALUE);
  *value = !flag("no-rdma");
  return 0;
}

EXPORT int cuCtxGetLimit(size_t *value, int limit) {
  ENTER(true);
  REQUIRE(!limit, INVALID_VALUE);
  *value = current->stack;
  return 0;
}

EXPORT int cuCtxSetLimit(int limit, size_t value) {
  ENTER(true);
  REQUIRE(!limit, INVALID_VALUE);
  current->stack = value;
  return 0;
}

EXPORT int cuDeviceGetPCIBusId(char *text, int size, int ordinal) {
  DEVICE(ordinal);
  snprintf(text, size, "FFFF:%02X:00.0", process.gpus[ordinal]);
  return 0;
}

EXPORT int cuDevicePrimaryCtxRetain(struct context **out, int ordinal) {
  DEVICE(ordinal);
  struct context *context = *out = &process.contexts[ordinal];
  int status = context->references ? 0 : allocate(ordinal, CONTEXT_SIZE, &context->memory);
  if (!context->references) context->stack = 1024;
  context->references += !status;
  return status;
}

EXPORT int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
  DEVICE(ordinal);
  *flags = 0;
  *active = process.contexts[ordinal].references > 0;
  return 0;
}

EXPORT int cuDevicePrimaryCtxRelease_v2(int ordinal) {
  DEVICE(ordinal);
  struct context *context = &process.contexts[ordinal];
  REQUIRE(context->references, INVALID_CONTEXT);
  return --context->references ? 0 : release(context->memory);
}

EXPORT int cuCtxSetCurrent(struct context *context) {
  ENTER(false);
  current = context;
  return 0;
}

EXPORT int cuCtxGetCurrent(struct context **context) {
  ENTER(false);
  *context = current;
  return 0;
}

EXPORT int cuCtxPushCurrent_v2(struct context *context) {
  ENTER(false);
  REQUIRE(context && context->references, INVALID_CONTEXT);
  pushed[depth++] = current, current = context;
  return 0;
}

EXPORT int cuCtxPopCurrent_v2(struct context **context) {
  ENTER(true);
  *context = current, current = depth ? pushed[--depth] : NULL;
  return 0;
}

EXPORT int cuCtxGetDevice(int *ordinal) {
  ENTER(true);
  *ordinal = current - process.contexts;
  return 0;
}

EXPORT int cuCtxSynchronize(void) {
  while (flag("busy")) usleep(10000);
  ENTER(true);
  REQUIRE(!break_captures(), CAPTURE_UNSUPPORTED);
  run_all_streams();
  return 0;
}

EXPORT int cuCtxEnablePeerAccess(struct context *peer, unsigned flags) {
  ENTER(true);
  return peer == current || flags ? INVALID_VALUE : 0;
}

EXPORT int cuDevicePrimaryCtxReset_v2(int ordinal) {
  DEVICE(ordinal);
  struct context *context = &process.contexts[ordinal];
  if (!context->references) return 0;
  context->references = 0;
  return release(context->memory);
}

/* A function's name gets the suffix of the newest version that is not newer than the one asked for.
 * Version 99000 stands for a later driver. */
EXPORT int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags,
                               int *result) {
  static const char *const suffixes[] = {"_v99", "_v2", ""};
  void *(*find)(void *, const char *) = dlvsym(RTLD_DEFAULT, "dlsym", "GLIBC_2.2.5"); /* no hook */
  Dl_info self;
  dladdr(&process, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  *out = NULL;
  for (int i = version < 99000; i < 3 && !*out; i++) {
    char symbol[80];
    snprintf(symbol, sizeof symbol, "%s%s_ptsz", name, suffixes[i]);
    if (flags == 2) *out = find(library, symbol);
    symbol[strlen(symbol) - 5] = 0;
    if (!*out) *out = find(library, symbol);
  }
  if (result) *result = !*out;
  return 0;
}
