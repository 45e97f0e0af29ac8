/* Memory that another process, a network card or a multicast object gets access to.
 *
 * Such a user would keep the old memory after a wake, so shared memory stays on the GPU. The driver
 * cannot checkpoint it either, and we tell the sharing library, whose record the guard reads. */
#include "alloc.h"

#include <stdio.h>
#include <unistd.h>

#include "libraries.h"
#include "marker.h"
#include "sharing/sharing.h"

#define PATIENCE_SECONDS 60

static int recorded(int status, enum kind kind) {
  if (status) return status;
  void (*record)(enum kind) = next_dlsym()(RTLD_DEFAULT, "rc_sharing_record");
  if (record) record(kind);
  else dlerror();
  return 0;
}

/* What NCCL shares of its own is left out, because ncclCommSuspend releases it. */
static int shared(int status) {
  return status || is_called_by("libnccl.so") ? status : recorded(0, SHARED_MEMORY);
}

/* The driver's lock returns once the work of all contexts has ended. */
static int wait_for_gpu(void) {
  unsigned arguments[16] = {1000 * PATIENCE_SECONDS};
  return cu.cuCheckpointProcessLock(getpid(), arguments)
             ?: cu.cuCheckpointProcessUnlock(getpid(), NULL);
}

static int copy_on_gpu(int device, uint64_t to, uint64_t from, size_t size) {
  void *context;
  int status = cu.cuDevicePrimaryCtxRetain(&context, device);
  if (status) return status;
  if (!(status = cu.cuCtxPushCurrent_v2(context))) {
    status = cu.cuMemcpyDtoD_v2(to, from, size) ?: cu.cuCtxSynchronize();
    cu.cuCtxPopCurrent_v2(&context);
  }
  cu.cuDevicePrimaryCtxRelease_v2(device);
  return status;
}

/* The driver can neither export nor restore the loader's memory, so put a copy in its place. */
int memory_make_own(struct memory *memory) {
  int device = memory->properties.device;
  struct access access = {1ull << device, 1ull << device};
  uint64_t handle;
  int status = cu.cuMemCreate(&handle, memory->size, &memory->properties, 0);
  if (status) return status;
  struct memory *copy = memory_add(handle, memory->size, &memory->properties);
  struct mapping *to = map_anywhere(copy, WINDOW, access);
  struct mapping *from = to ? map_anywhere(memory, WINDOW, access) : NULL;
  status = from ? copy_on_gpu(device, to->range.address, from->range.address, memory->size)
                : OUT_OF_MEMORY;
  if (from) mapping_free(from);
  if (!to) return status;
  copy->references++;
  mapping_free(to);
  copy->references--;
  if (!status) copy->handle = 0;
  memory_release_if_unused(copy);
  return status ?: memory_replace(memory, handle);
}

/* Afterwards the memory keeps its handle for as long as it lives. */
int memory_share(struct memory *memory) {
  {
    PASS_GATE(USES_MEMORY);
    LOCK_TABLE;
    if (!memory->handle) return NOT_SUPPORTED; /* it is a divided KV cache */
    if (!memory->is_loaders) return memory->is_shared = true, 0;
  }
  int status = gate_close(PATIENCE_SECONDS);
  if (status) return status;
  if (!(status = wait_for_gpu())) {
    LOCK_TABLE;
    if (memory->is_loaders) status = memory_make_own(memory);
    memory->is_shared = !status;
  }
  gate_open();
  return status;
}

/* Shares our memory behind a handle, and turns that into the driver's. */
static int share_handle(uint64_t *handle) {
  struct memory *memory = memory_of_handle(*handle);
  int status = memory ? memory_share(memory) : 0;
  if (memory) *handle = memory->handle;
  return status;
}

static int share_range(uint64_t address, size_t size) {
  for (uint64_t end = address + size;;) {
    pthread_mutex_lock(&table_lock);
    struct mapping *mapping = first_mapping_in(address, end);
    pthread_mutex_unlock(&table_lock);
    if (!mapping) return 0;
    address = mapping->range.address + mapping->range.size;
    int status = memory_share(mapping->memory);
    if (status) return status;
  }
}

DRIVER_HOOK(TAKE_NOTHING, cuMemExportToShareableHandle,
            (void *out, uint64_t handle, int type, uint64_t flags)) {
  return share_handle(&handle) ?: REAL(cuMemExportToShareableHandle)(out, handle, type, flags);
}

DRIVER_HOOK(IGNORE_IT, cuMemImportFromShareableHandle, (uint64_t *out, void *shareable, int type)) {
  PASS_GATE(USES_MEMORY);
  return shared(REAL(cuMemImportFromShareableHandle)(out, shareable, type));
}

DRIVER_HOOK(TAKE_NOTHING, cuMemGetHandleForAddressRange,
            (void *out, uint64_t address, size_t size, int type, uint64_t flags)) {
  return share_range(address, size)
             ?: REAL(cuMemGetHandleForAddressRange)(out, address, size, type, flags);
}

/* A program sets this attribute before it gives memory to a network card. Virtual memory lacks it,
 * and has a flag of the context for the same purpose. */
DRIVER_HOOK(TAKE_NOTHING, cuPointerSetAttribute,
            (const int *value, int attribute, uint64_t address)) {
  enum { SYNC_MEMOPS = 6, CONTEXT_SYNC_MEMOPS = 0x80 };
  bool is_for_rdma = attribute == SYNC_MEMOPS && value && *value;
  pthread_mutex_lock(&table_lock);
  struct mapping *mapping = is_for_rdma ? mapping_at(address, 1) : NULL;
  pthread_mutex_unlock(&table_lock);
  int status = mapping ? memory_share(mapping->memory) : 0;
  unsigned flags;
  PASS_GATE(USES_MEMORY);
  if (status || !mapping || mapping->origin == VIRTUAL)
    return status ?: REAL(cuPointerSetAttribute)(value, attribute, address);
  return cu.cuCtxGetFlags(&flags) ?: cu.cuCtxSetFlags(flags | CONTEXT_SYNC_MEMOPS);
}

DRIVER_HOOK(IGNORE_IT, cuMulticastCreate, (uint64_t *out, void *properties)) {
  PASS_GATE(USES_MEMORY);
  return recorded(REAL(cuMulticastCreate)(out, properties), MULTICAST);
}

DRIVER_HOOK(IGNORE_IT, cuMulticastAddDevice, (uint64_t object, int device)) {
  PASS_GATE(USES_MEMORY);
  return recorded(REAL(cuMulticastAddDevice)(object, device), MULTICAST);
}

DRIVER_HOOK(TAKE_NOTHING, cuMulticastBindMem,
            (uint64_t object, size_t at, uint64_t handle, size_t offset, size_t size,
             uint64_t flags)) {
  return share_handle(&handle) ?: REAL(cuMulticastBindMem)(object, at, handle, offset, size, flags);
}

DRIVER_HOOK(TAKE_NOTHING, cuMulticastBindAddr,
            (uint64_t object, size_t at, uint64_t address, size_t size, uint64_t flags)) {
  return share_range(address, size) ?: REAL(cuMulticastBindAddr)(object, at, address, size, flags);
}

/* CUDA IPC does not work on virtual memory. An engine that tries it is started again with less of
 * its memory from this library: `allocator_conflict` in ray_ckpt/gpu/devices.py finds the marker.
 *
 * A program under `ray-ckpt run` cannot be started again. It gets a handle of ours, with which
 * another process that has this library fetches the memory from its agent. */

#define IPC_MARK "ray-ckpt"

struct ipc_handle { /* CUipcMemHandle has 64 bytes too */
  char mark[8];
  uint64_t address, size;
  int pid;
  char folder[36]; /* the last part of `keeper_folder` */
};

static int export_for_ipc(struct ipc_handle *out, struct mapping *mapping) {
  struct memory *memory = mapping->memory;
  int status = out && mapping->origin == PLAIN ? memory_share(memory) : INVALID_VALUE;
  if (status) return status;
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  if (memory->exported < 0)
    status = cu.cuMemExportToShareableHandle(&memory->exported, memory->handle, CU_POSIX_FD, 0);
  *out = (struct ipc_handle){IPC_MARK, mapping->range.address, mapping->asked, getpid(), ""};
  snprintf(out->folder, sizeof out->folder, "%s", strrchr(keeper_folder(), '/') ?: "");
  return status;
}

DRIVER_HOOK(TAKE_NOTHING, cuIpcGetMemHandle, (struct ipc_handle *out, uint64_t address)) {
  pthread_mutex_lock(&table_lock);
  struct mapping *mapping = mapping_at(address, 1);
  pthread_mutex_unlock(&table_lock);
  if (mapping && keeper_folder()) return export_for_ipc(out, mapping);
  PASS_GATE(USES_MEMORY);
  if (!mapping || mapping->origin != PLAIN) return shared(REAL(cuIpcGetMemHandle)(out, address));
  recorded(0, SHARED_MEMORY);
  leave_marker("cuda-ipc");
  return INVALID_VALUE;
}

/* The agent calls this for another process. It returns -1 unless the memory was exported. */
EXPORT int rc_alloc_exported(uint64_t address) {
  LOCK_TABLE;
  struct mapping *mapping = mapping_at(address, 1);
  return mapping ? mapping->memory->exported : -1;
}

static int import_for_ipc(uint64_t *out, struct ipc_handle handle) {
  struct cu_properties properties = {CU_PINNED, 0, CU_ON_DEVICE, 0, NULL, {0}};
  const char *ours = keeper_folder(), *last = ours ? strrchr(ours, '/') : NULL;
  char folder[PATH_MAX];
  uint64_t imported;
  if (!out || !last || !load_driver()) return INVALID_VALUE;
  snprintf(folder, sizeof folder, "%.*s%.35s", (int)(last - ours), ours, handle.folder);
  int fd = agent_fetch_descriptor(folder, handle.pid, "rc_alloc_exported", handle.address);
  if (fd < 0) return INVALID_VALUE;
  PASS_GATE(USES_MEMORY);
  int status = cu.cuCtxGetDevice(&properties.device)
                   ?: cu.cuMemImportFromShareableHandle(&imported, fd, CU_POSIX_FD);
  close(fd);
  if (status) return status;
  LOCK_TABLE;
  struct memory *memory = memory_add(imported, rounded_up(handle.size, HUGE_PAGE), &properties);
  memory->is_shared = true;
  uint64_t own = 1ull << properties.device;
  struct mapping *mapping = map_anywhere(memory, IMPORTED, (struct access){own, own});
  if (!mapping) return OUT_OF_MEMORY;
  cu.cuCtxGetCurrent(&mapping->context);
  mapping->asked = handle.size;
  *out = mapping->range.address;
  return 0;
}

#define OPEN_IPC(name)                                                                         \
  DRIVER_HOOK(IGNORE_IT, name, (uint64_t *out, struct ipc_handle handle, unsigned flags)) {    \
    if (!memcmp(handle.mark, IPC_MARK, sizeof handle.mark)) return import_for_ipc(out, handle); \
    PASS_GATE(USES_MEMORY);                                                                    \
    return shared(REAL(name)(out, handle, flags));                                             \
  }
OPEN_IPC(cuIpcOpenMemHandle)
OPEN_IPC(cuIpcOpenMemHandle_v2)

DRIVER_HOOK(IGNORE_IT, cuIpcCloseMemHandle, (uint64_t address)) {
  PASS_GATE(USES_MEMORY);
  bool is_ours;
  int status = free_pointer(address, &is_ours);
  return is_ours ? status : REAL(cuIpcCloseMemHandle)(address);
}
