/* The CUDA runtime calls that this preloaded library answers in the runtime's place. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "alloc.h"

enum {
  NO_RUNTIME = 3, /* cudaErrorInitializationError */
  NOT_CAPTURING = 401,
  PEER_ALREADY_ENABLED = 704,
  CAPTURE_UNMATCHED = 903,
  CAPTURE_WRONG_THREAD = 908,
};

struct search {
  uintptr_t address; /* 0: look for a CUDA runtime by its file name */
  const char *path;
};

static int visit(struct dl_phdr_info *object, size_t size, void *data) {
  struct search *search = data;
  const char *name = strrchr(object->dlpi_name, '/');
  bool found = !search->address && name && !strncmp(name, "/libcudart", 10);
  for (int i = 0; search->address && i < object->dlpi_phnum; i++) {
    const ElfW(Phdr) *part = &object->dlpi_phdr[i];
    uintptr_t start = object->dlpi_addr + part->p_vaddr;
    found |= part->p_type == PT_LOAD && search->address - start < part->p_memsz;
  }
  if (found) search->path = object->dlpi_name;
  (void)size;
  return found;
}

/* dladdr would search the symbols too, which takes milliseconds in a framework's library. */
static const char *object_at(const void *address) {
  struct search search = {(uintptr_t)address, NULL};
  dl_iterate_phdr(visit, &search);
  return search.path;
}

static void *seen_from(const char *path, const char *name) {
  void *object = path && *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *function = object ? dlsym(object, name) : NULL;
  if (object) dlclose(object);
  return function && object_at(function) != object_at(visit) ? function : NULL;
}

/* What the caller would have called without us. RTLD_NEXT alone misses a runtime that was loaded
 * with RTLD_LOCAL, as Python loads everything, and a process may hold several versions. */
static void *original(const void *caller, const char *name) {
  void *function = seen_from(object_at(caller), name);
  if (!function) function = dlsym(RTLD_NEXT, name);
  return function ? function : seen_from(object_at(NULL), name);
}

#define ORIGINAL(name, ...)                                            \
  ({                                                                   \
    void *function = original(__builtin_return_address(0), #name);     \
    function ? ((__typeof__(&name))function)(__VA_ARGS__) : NO_RUNTIME; \
  })

EXPORT int cudaFree(void *pointer) {
  int status;
  return pointer && memory_free(pointer, &status) ? status : ORIGINAL(cudaFree, pointer);
}

/* Small requests, which would waste most of a page, and those that we cannot serve go to the
 * runtime. So it is the runtime that reports a failure, and cudaGetLastError knows of it. */
EXPORT int cudaMalloc(void **out, size_t size) {
  if (out && size >= HUGE_PAGE) {
    if (!memory_has_context()) ORIGINAL(cudaFree, NULL); /* makes the thread's context current */
    if (memory_allocate(out, size)) return 0;
  }
  return ORIGINAL(cudaMalloc, out, size);
}

EXPORT int cudaMallocManaged(void **out, size_t size, unsigned flags) {
  int status = ORIGINAL(cudaMallocManaged, out, size, flags);
  if (!status && *out) memory_note_managed(*out);
  return status;
}

/* The runtime cannot share virtual memory, so this call fails because of us. The file tells the
 * owner, who starts the program again without this library. */
static void report_interference(void) {
  const char *folder = getenv("RAY_CKPT_RUN_DIR");
  char path[PATH_MAX];
  if (!folder || snprintf(path, sizeof path, "%s/cuda-ipc", folder) >= (int)sizeof path) return;
  int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (fd >= 0) close(fd);
}

EXPORT int cudaIpcGetMemHandle(void *handle, void *pointer) {
  memory_note_shared();
  if (memory_contains(pointer)) report_interference();
  return ORIGINAL(cudaIpcGetMemHandle, handle, pointer);
}

struct ipc_handle {
  char bytes[64];
};

EXPORT int cudaIpcOpenMemHandle(void **out, struct ipc_handle handle, unsigned flags) {
  memory_note_shared();
  return ORIGINAL(cudaIpcOpenMemHandle, out, handle, flags);
}

EXPORT int cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  int status = ORIGINAL(cudaDeviceEnablePeerAccess, peer, flags);
  if (!status || status == PEER_ALREADY_ENABLED) memory_allow_peer(peer);
  return status;
}

EXPORT int cudaDeviceReset(void) {
  memory_forget_device();
  return ORIGINAL(cudaDeviceReset);
}

static int began(int status) {
  if (!status) memory_count_capture(1);
  return status;
}

static int ended(int status) {
  if (status != NOT_CAPTURING && status != CAPTURE_UNMATCHED && status != CAPTURE_WRONG_THREAD)
    memory_count_capture(-1);
  return status;
}

EXPORT int cudaStreamBeginCapture(void *stream, int mode) {
  return began(ORIGINAL(cudaStreamBeginCapture, stream, mode));
}

EXPORT int cudaStreamBeginCapture_ptsz(void *stream, int mode) {
  return began(ORIGINAL(cudaStreamBeginCapture_ptsz, stream, mode));
}

EXPORT int cudaStreamBeginCaptureToGraph(void *stream, void *graph, const void *nodes,
                                         const void *edges, size_t count, int mode) {
  return began(ORIGINAL(cudaStreamBeginCaptureToGraph, stream, graph, nodes, edges, count, mode));
}

EXPORT int cudaStreamEndCapture(void *stream, void **graph) {
  return ended(ORIGINAL(cudaStreamEndCapture, stream, graph));
}

EXPORT int cudaStreamEndCapture_ptsz(void *stream, void **graph) {
  return ended(ORIGINAL(cudaStreamEndCapture_ptsz, stream, graph));
}
