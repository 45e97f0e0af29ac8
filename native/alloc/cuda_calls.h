/* The driver's functions that the allocator library calls. `cu.NAME` goes past our own hooks. */
#ifndef RC_CUDA_CALLS_H
#define RC_CUDA_CALLS_H

#include "driver.h"

enum {
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NOT_READY = 600,
  PEER_ALREADY_ENABLED = 704,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
};

/* What the stream NULL stands for. In a function whose name ends in _ptsz, it is the second. */
#define LEGACY_STREAM ((void *)1)
#define THREADS_STREAM ((void *)2)

#define CALLS(X)                                                             \
  X(cuCheckpointProcessLock, int, void *)                                    \
  X(cuCheckpointProcessUnlock, int, void *)                                  \
  X(cuCtxGetCurrent, void **)                                                \
  X(cuCtxGetDevice, int *)                                                   \
  X(cuCtxGetFlags, unsigned *)                                               \
  X(cuCtxPopCurrent_v2, void **)                                             \
  X(cuCtxPushCurrent_v2, void *)                                             \
  X(cuCtxSetFlags, unsigned)                                                 \
  X(cuCtxSynchronize, void)                                                  \
  X(cuDeviceGetAttribute, int *, int, int)                                   \
  X(cuDeviceGetCount, int *)                                                 \
  X(cuDeviceGetDefaultMemPool, void **, int)                                 \
  X(cuDeviceGetGraphMemAttribute, int, int, uint64_t *)                      \
  X(cuDeviceGetMemPool, void **, int)                                        \
  X(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                      \
  X(cuDevicePrimaryCtxRelease_v2, int)                                       \
  X(cuDevicePrimaryCtxRetain, void **, int)                                  \
  X(cuEventCreate, void **, unsigned)                                        \
  X(cuEventDestroy_v2, void *)                                               \
  X(cuEventQuery, void *)                                                    \
  X(cuEventRecord, void *, void *)                                           \
  X(cuEventSynchronize, void *)                                              \
  X(cuMemAddressFree, uint64_t, size_t)                                      \
  X(cuMemAddressReserve, uint64_t *, size_t, size_t, uint64_t, uint64_t)     \
  X(cuMemCreate, uint64_t *, size_t, const struct cu_properties *, uint64_t) \
  X(cuMemExportToShareableHandle, void *, uint64_t, int, uint64_t)           \
  X(cuMemImportFromShareableHandle, uint64_t *, intptr_t, int)               \
  X(cuMemMap, uint64_t, size_t, size_t, uint64_t, uint64_t)                  \
  X(cuMemPoolGetAccess, int *, void *, const struct cu_access *)             \
  X(cuMemPoolGetAttribute, void *, int, uint64_t *)                          \
  X(cuMemRelease, uint64_t)                                                  \
  X(cuMemSetAccess, uint64_t, size_t, const struct cu_access *, size_t)      \
  X(cuMemUnmap, uint64_t, size_t)                                            \
  X(cuMemcpyDtoD_v2, uint64_t, uint64_t, size_t)                             \
  X(cuMemcpyPeer, uint64_t, void *, uint64_t, void *, size_t)                \
  X(cuMemcpyPeer_ptds, uint64_t, void *, uint64_t, void *, size_t)           \
  X(cuMemcpyPeerAsync, uint64_t, void *, uint64_t, void *, size_t, void *)   \
  X(cuPointerGetAttribute, void *, int, uint64_t)                            \
  X(cuStreamGetCtx, void *, void **)                                         \
  X(cuStreamGetDevice, void *, int *)                                        \
  X(cuStreamGetId, void *, uint64_t *)                                       \
  X(cuStreamIsCapturing, void *, int *)                                      \
  X(cuStreamQuery, void *)

#define CALL_FIELD(name, ...) int (*name)(__VA_ARGS__);
extern struct driver_calls {
  CALLS(CALL_FIELD)
} cu;

#endif
