/* A small CUDA runtime on top of the simulated driver. It is a library of its own. */
#include <stdbool.h>

#include "driver.h"

struct ipc_handle {
  char bytes[64];
};

int cuInit(unsigned), cuCtxGetDevice(int *), cuCtxSetCurrent(void *), cuMemFree_v2(void *);
int cuDevicePrimaryCtxRetain(void **, int), cuDevicePrimaryCtxRelease_v2(int);
int cuMemAlloc_v2(void **, size_t), cuMemAllocManaged(void **, size_t, unsigned);
int cuIpcGetMemHandle(void *, void *), simulated_capture(bool);
int cuIpcOpenMemHandle_v2(void **, struct ipc_handle, unsigned), cuIpcCloseMemHandle(void *);
int simulated_copy(char *, char *, size_t, bool);

static void *contexts[8];
static __thread int last_error;

static int noted(int status) { return status ? last_error = status : 0; }

EXPORT int cudaSetDevice(int device) {
  void *context = contexts[device];
  int status = cuInit(0);
  if (!status && !context) status = cuDevicePrimaryCtxRetain(&context, device);
  return noted(status ? status : cuCtxSetCurrent(contexts[device] = context));
}

static int prepare(void) {
  int device;
  return cuCtxGetDevice(&device) ? cudaSetDevice(0) : 0;
}

#define CALL(call) (prepare() ?: noted(call))

EXPORT int cudaGetLastError(void) {
  int status = last_error;
  last_error = 0;
  return status;
}

EXPORT int cudaMalloc(void **out, size_t size) {
  return CALL(size ? cuMemAlloc_v2(out, size) : (*out = NULL, 0));
}

EXPORT int cudaMallocManaged(void **out, size_t size, unsigned flags) {
  return CALL(cuMemAllocManaged(out, size, flags));
}

EXPORT int cudaFree(void *pointer) { return CALL(pointer ? cuMemFree_v2(pointer) : 0); }

EXPORT int cudaIpcGetMemHandle(void *handle, void *pointer) {
  return CALL(cuIpcGetMemHandle(handle, pointer));
}

EXPORT int cudaIpcOpenMemHandle(void **out, struct ipc_handle handle, unsigned flags) {
  return CALL(cuIpcOpenMemHandle_v2(out, handle, flags));
}

EXPORT int cudaIpcCloseMemHandle(void *pointer) { return CALL(cuIpcCloseMemHandle(pointer)); }

EXPORT int cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return CALL(peer < 0 || flags); }

EXPORT int cudaMemcpyAsync(char *to, char *from, size_t size, int kind, void *stream) {
  return CALL(simulated_copy(to, from, size, false));
}

EXPORT int cudaMemcpy2D(char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width,
                        size_t height, int kind) {
  int status = prepare();
  for (size_t row = 0; row < height && !status; row++)
    status = noted(simulated_copy(to + row * to_pitch, from + row * from_pitch, width, false));
  return status;
}

EXPORT int cudaMemcpyPeer(char *to, int to_gpu, char *from, int from_gpu, size_t size) {
  return CALL(simulated_copy(to, from, size, true));
}

EXPORT int cudaMemcpyPeerAsync(char *to, int to_gpu, char *from, int from_gpu, size_t size,
                               void *stream) {
  return CALL(simulated_copy(to, from, size, true));
}

EXPORT int cudaDeviceReset(void) {
  int device;
  if (cuCtxGetDevice(&device)) return 0;
  contexts[device] = NULL;
  return noted(cuDevicePrimaryCtxRelease_v2(device));
}

EXPORT int cudaStreamCreate(void **stream) { return CALL((*stream = contexts, 0)); }

EXPORT int cudaStreamBeginCapture(void *stream, int mode) {
  return CALL(!stream || mode < 0 || simulated_capture(true));
}

EXPORT int cudaStreamEndCapture(void *stream, void **graph) {
  *graph = stream;
  return CALL(simulated_capture(false));
}
