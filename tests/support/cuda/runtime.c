/* A small CUDA runtime, which finds the driver's functions as the real one does. It is a library of
 * its own, and a test links it into a program as a static runtime. */
#include "driver.h"

struct ipc_handle {
  char bytes[64];
};

typedef int function();

static function *find(const char *name) {
  int (*look_up)(const char *, function **, int, uint64_t, int *);
  function *found;
  look_up = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
  look_up("cuGetProcAddress", &found, 13000, 0, NULL);
  found(name, &found, 13000, 0l, NULL);
  return found;
}

#define DRIVER(name) ({ static function *found; found ?: (found = find(#name)); })

static void *contexts[8];
static __thread int last_error;

static int noted(int status) { return status ? last_error = status : 0; }

static int retain(int device) {
  if (contexts[device]) return 0;
  return DRIVER(cuInit)(0) ?: DRIVER(cuDevicePrimaryCtxRetain)(&contexts[device], device);
}

EXPORT int cudaSetDevice(int device) {
  return noted(retain(device) ?: DRIVER(cuCtxSetCurrent)(contexts[device]));
}

static int prepare(void) {
  int device;
  return DRIVER(cuCtxGetDevice)(&device) ? cudaSetDevice(0) : 0;
}

#define CALL(name, ...) (prepare() ?: noted(DRIVER(name)(__VA_ARGS__)))

EXPORT int cudaGetLastError(void) {
  int status = last_error;
  last_error = 0;
  return status;
}

EXPORT int cudaMalloc(void **out, size_t size) {
  return size ? CALL(cuMemAlloc, out, size) : (*out = NULL, prepare());
}

EXPORT int cudaMallocManaged(void **out, size_t size, unsigned flags) {
  return CALL(cuMemAllocManaged, out, size, flags);
}

EXPORT int cudaFree(void *pointer) { return pointer ? CALL(cuMemFree, pointer) : prepare(); }

EXPORT int cudaIpcGetMemHandle(void *handle, void *pointer) {
  return CALL(cuIpcGetMemHandle, handle, pointer);
}

EXPORT int cudaIpcOpenMemHandle(void **out, struct ipc_handle handle, unsigned flags) {
  return CALL(cuIpcOpenMemHandle, out, handle, flags);
}

EXPORT int cudaIpcCloseMemHandle(void *pointer) { return CALL(cuIpcCloseMemHandle, pointer); }

EXPORT int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return noted(retain(peer)) ?: CALL(cuCtxEnablePeerAccess, contexts[peer], flags);
}

EXPORT int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
  return kind == 1 ? CALL(cuMemcpyHtoD, to, from, size) : CALL(cuMemcpyDtoH, to, from, size);
}

EXPORT int cudaMemcpyAsync(char *to, char *from, size_t size, int kind, void *stream) {
  return CALL(cuMemcpyDtoDAsync, to, from, size, stream);
}

EXPORT int cudaMemcpy2D(uint64_t to, size_t to_pitch, uint64_t from, size_t from_pitch, size_t width,
                        size_t height, int kind) {
  uint64_t copy[] = {0, 0, 4, 0, from, 0, from_pitch, 0, 0, 4, 0, to, 0, to_pitch, width, height};
  return CALL(cuMemcpy2DUnaligned, copy);
}

EXPORT int cudaDeviceReset(void) {
  int device;
  if (DRIVER(cuCtxGetDevice)(&device)) return 0;
  contexts[device] = NULL;
  return noted(DRIVER(cuDevicePrimaryCtxReset)(device));
}

EXPORT int cudaStreamCreate(void **stream) { return CALL(cuStreamCreate, stream, 0); }

EXPORT int cudaStreamBeginCapture(void *stream, int mode) {
  return CALL(cuStreamBeginCapture, stream, mode);
}

EXPORT int cudaStreamEndCapture(void *stream, void **graph) {
  return CALL(cuStreamEndCapture, stream, graph);
}
