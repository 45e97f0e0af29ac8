/* Plain and virtual memory management. */
#include "simulated.h"

static struct reservation {
  struct reservation *next;
  uint64_t address;
  size_t size;
} *reservations;

static void *inaccessible(uint64_t address, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
  return mmap((void *)address, size, PROT_NONE, flags, -1, 0);
}

struct mapping *overlapping(uint64_t address, size_t size) {
  struct mapping *m = process.mappings;
  while (m && (m->address >= address + size || address >= m->address + m->size)) m = m->next;
  return m;
}

bool accessible(uint64_t address, size_t size) {
  for (uint64_t at = address; at < address + size;) {
    struct mapping *m = overlapping(at, 1);
    if (!m || !(m->readers >> (current - process.contexts) & 1)) return false;
    at = m->address + m->size;
  }
  return true;
}

bool writable(uint64_t address, size_t size) {
  for (struct mapping *m = process.mappings; m; m = m->next)
    if (m->read_only && m->address < address + size && address < m->address + m->size) return false;
  return accessible(address, size);
}

void transfer(bool to_device, uint64_t address, void *data, size_t size) {
  for (ssize_t moved; size; address += moved, data += moved, size -= moved) {
    struct mapping *m = overlapping(address, 1);
    if (!m) abort(); /* it was unmapped under a copy */
    size_t offset = address - m->address, part = m->size - offset < size ? m->size - offset : size;
    int fd = open_memory(m->memory);
    moved = to_device ? pwrite(fd, data, part, offset) : pread(fd, data, part, offset);
    if (moved <= 0 || close(fd)) abort();
  }
}

static int reserve(uint64_t *address, size_t size) {
  REQUIRE(size && size % HUGE_PAGE == 0, INVALID_VALUE);
  char *area = inaccessible(0, size + HUGE_PAGE), *start = area + -(uintptr_t)area % HUGE_PAGE;
  REQUIRE(area != MAP_FAILED, OUT_OF_MEMORY);
  if (start > area) munmap(area, start - area);
  munmap(start + size, area + HUGE_PAGE - start);
  struct reservation *r = malloc(sizeof *r);
  *r = (struct reservation){reservations, *address = (uint64_t)start, size};
  reservations = r;
  return 0;
}

static int unreserve(uint64_t address, size_t size) {
  struct reservation **link = &reservations, *r;
  while ((r = *link) && (r->address != address || r->size != size)) link = &r->next;
  REQUIRE(r && !overlapping(address, size), INVALID_VALUE);
  *link = r->next;
  free(r);
  return munmap((void *)address, size);
}

static int create(struct memory **out, size_t size, int ordinal) {
  REQUIRE(size && size % HUGE_PAGE == 0, INVALID_VALUE);
  REQUIRE(ordinal >= 0 && ordinal < process.count, INVALID_DEVICE);
  struct memory memory = {.gpu = process.gpus[ordinal], .references = 1, .size = size};
  int status = back_memory(&memory);
  if (!status) *(*out = malloc(sizeof memory)) = memory;
  return status;
}

static void drop(struct memory *memory) {
  if (--memory->references) return;
  if (memory->multicast) process.multicast_objects--;
  else munmap(memory->anchor, 4096);
  free(memory);
}

static int map(uint64_t address, size_t size, struct memory *memory) {
  struct reservation *r = reservations;
  while (r && (address < r->address || address + size > r->address + r->size)) r = r->next;
  REQUIRE(r && size == memory->size && !overlapping(address, size), INVALID_VALUE);
  REQUIRE(map_memory(memory, address, size) != MAP_FAILED, OUT_OF_MEMORY);
  struct mapping *m = malloc(sizeof *m);
  *m = (struct mapping){.next = process.mappings, address, size, memory};
  process.mappings = m, memory->references++;
  return 0;
}

static int unmap(uint64_t address, size_t size) {
  struct mapping **link = &process.mappings, *m;
  while ((m = *link) && (m->address != address || m->size != size)) link = &m->next;
  REQUIRE(m, INVALID_VALUE);
  *link = m->next;
  inaccessible(address, size);
  drop(m->memory);
  free(m);
  return 0;
}

/* Map the memory at new addresses, as cuMemAlloc does, and drop the caller's reference to it. */
static int map_plain(struct memory *memory, int ordinal, uint64_t *address) {
  int status = reserve(address, memory->size) ?: map(*address, memory->size, memory);
  if (!status) process.mappings->readers = 1 << ordinal, process.mappings->plain = true;
  drop(memory);
  return status;
}

int allocate(int ordinal, size_t size, uint64_t *address) {
  struct memory *memory;
  REQUIRE(size < 1ull << 48, OUT_OF_MEMORY);
  size = (size + HUGE_PAGE - 1) & -HUGE_PAGE;
  return create(&memory, size, ordinal) ?: map_plain(memory, ordinal, address);
}

static int unmap_plain(uint64_t address, bool imported) {
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m && m->plain && m->memory->imported == imported && m->address == address, INVALID_VALUE);
  size_t size = m->size;
  run_all_streams();
  return unmap(address, size) || unreserve(address, size);
}

int release(uint64_t address) { return unmap_plain(address, false); }

EXPORT int cuMemAlloc_v2(uint64_t *address, size_t size) {
  ENTER(true);
  return allocate(current - process.contexts, size, address);
}

EXPORT int cuMemAllocPitch_v2(uint64_t *address, size_t *pitch, size_t width, size_t height,
                              unsigned element) {
  REQUIRE(element == 4 || element == 8 || element == 16, INVALID_VALUE);
  return cuMemAlloc_v2(address, (*pitch = (width + 511) & -512) * height);
}

EXPORT int cuMemAllocManaged(uint64_t *address, size_t size, unsigned flags) {
  ENTER(true);
  int status = flags == 1 ? allocate(current - process.contexts, size, address) : INVALID_VALUE;
  if (!status) process.mappings->managed = true;
  return status;
}

EXPORT int cuMemFree_v2(uint64_t address) {
  ENTER(true);
  return release(address);
}

EXPORT int cuMemFree_v99(uint64_t address) { return cuMemFree_v2(address); }

EXPORT int cuIpcGetMemHandle(char *handle, uint64_t address) {
  ENTER(true);
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m && m->plain, INVALID_VALUE); /* virtual memory cannot be shared this way */
  memcpy(handle, m->memory->name, sizeof m->memory->name);
  m->memory->exported = true;
  return 0;
}

struct ipc_handle {
  char name[64];
};

EXPORT int cuIpcOpenMemHandle_v2(uint64_t *address, struct ipc_handle handle, unsigned flags) {
  ENTER(true);
  struct memory memory = {.references = 1, .imported = true}, *copy;
  int gpu, pid;
  REQUIRE(flags <= 1 && sscanf(handle.name, "%d-%d-", &gpu, &pid) == 2, INVALID_VALUE);
  REQUIRE(pid != getpid(), INVALID_CONTEXT);
  memcpy(memory.name, handle.name, sizeof memory.name - 1);
  int fd = open_memory(&memory), status = adopt_memory(&memory, fd);
  close(fd);
  if (status) return status;
  *(copy = malloc(sizeof memory)) = memory;
  return map_plain(copy, current - process.contexts, address);
}

EXPORT int cuIpcCloseMemHandle(uint64_t address) {
  ENTER(true);
  return unmap_plain(address, true);
}

EXPORT int cuPointerGetAttribute(void *value, int attribute, uint64_t address) {
  enum { CONTEXT = 1, MEMORY_TYPE = 2, ORDINAL = 9, POOL = 17 };
  ENTER(false);
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m, INVALID_VALUE);
  int ordinal = ordinal_of(m->memory->gpu);
  void *context = m->plain && !m->pool ? &process.contexts[ordinal] : NULL;
  if (attribute == CONTEXT) *(void **)value = context;
  else if (attribute == POOL) *(void **)value = m->pool;
  else if (attribute == MEMORY_TYPE) *(int *)value = 2;
  else if (attribute == ORDINAL) *(int *)value = ordinal;
  else return INVALID_VALUE;
  return 0;
}

EXPORT int cuMemGetAddressRange_v2(uint64_t *start, size_t *size, uint64_t address) {
  ENTER(true);
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m, NOT_FOUND);
  *start = m->address, *size = m->size;
  return 0;
}

/* Between GPUs, virtual memory needs peer access or the peer call. */
static int copy_on_gpus(uint64_t to, uint64_t from, size_t size, struct stream *stream,
                        bool is_peer_call) {
  ENTER(true);
  struct mapping *a = overlapping(to, 1), *b = overlapping(from, 1);
  REQUIRE(a && b && !a->read_only, INVALID_VALUE);
  REQUIRE(is_peer_call || (a->plain && b->plain) || a->readers & b->readers, INVALID_VALUE);
  return enqueue_copy(stream, to, from, size);
}

EXPORT int cuMemcpyDtoDAsync_v2(uint64_t to, uint64_t from, size_t size, struct stream *stream) {
  return copy_on_gpus(to, from, size, stream, false);
}

EXPORT int cuMemcpyPeerAsync(uint64_t to, struct context *to_context, uint64_t from,
                             struct context *from_context, size_t size, struct stream *stream) {
  REQUIRE(to_context && from_context && to_context != from_context, INVALID_CONTEXT);
  return copy_on_gpus(to, from, size, stream, true);
}

EXPORT int cuMemcpyPeer(uint64_t to, struct context *to_context, uint64_t from,
                        struct context *from_context, size_t size) {
  return cuMemcpyPeerAsync(to, to_context, from, from_context, size, NULL);
}

/* The words of CUDA_MEMCPY2D. Each side has seven, with its address as the fifth. */
EXPORT int cuMemcpy2DUnaligned_v2(const uint64_t *copy) {
  const uint64_t *from = copy, *to = copy + 7, width = copy[14], height = copy[15];
  int status = 0;
  for (size_t row = 0; row < height && !status; row++)
    status = copy_on_gpus(to[4] + row * to[6], from[4] + row * from[6], width, NULL, false);
  return status;
}

EXPORT int cuMemAddressReserve(uint64_t *address, size_t size, size_t alignment, uint64_t hint,
                               uint64_t flags) {
  ENTER(false);
  return alignment || hint || flags ? INVALID_VALUE : reserve(address, size);
}

EXPORT int cuMemAddressFree(uint64_t address, size_t size) {
  ENTER(false);
  return unreserve(address, size);
}

EXPORT int cuMemCreate(struct memory **handle, size_t size, const struct cu_properties *wanted,
                       uint64_t flags) {
  ENTER(false);
  REQUIRE(wanted->type == CU_PINNED && wanted->location_type == CU_ON_DEVICE, INVALID_VALUE);
  REQUIRE(!flags && !wanted->win32, INVALID_VALUE);
  REQUIRE(!wanted->flags[1] || !flag("no-rdma"), INVALID_VALUE);
  int status = create(handle, size, wanted->device);
  if (!status && wanted->flags[1]) note("rdma");
  if (!status) (*handle)->exportable = wanted->handle_types == CU_POSIX_FD;
  return status;
}

EXPORT int cuMemRetainAllocationHandle(struct memory **handle, uint64_t address) {
  ENTER(false);
  struct mapping *m = overlapping(address, 1);
  REQUIRE(m && !m->plain, INVALID_VALUE);
  (*handle = m->memory)->references++;
  return 0;
}

EXPORT int cuMemRelease(struct memory *handle) {
  ENTER(false);
  drop(handle);
  return 0;
}

EXPORT int cuMemMap(uint64_t address, size_t size, size_t offset, struct memory *handle,
                    uint64_t flags) {
  ENTER(false);
  return offset || flags ? INVALID_VALUE : map(address, size, handle);
}

EXPORT int cuMemUnmap(uint64_t address, size_t size) {
  ENTER(false);
  uint64_t at = address; /* the range must consist of whole mappings */
  for (struct mapping *m; at < address + size; at += m->size)
    REQUIRE((m = overlapping(at, 1)) && m->address == at, INVALID_VALUE);
  REQUIRE(size && at == address + size, INVALID_VALUE);
  for (size_t part; size; address += part, size -= part)
    unmap(address, part = overlapping(address, 1)->size);
  return 0;
}

EXPORT int cuMemcpyDtoD_v2(uint64_t to, uint64_t from, size_t size) {
  ENTER(true);
  REQUIRE(writable(to, size) && accessible(from, size), INVALID_VALUE);
  run_all_streams();
  void *data = malloc(size);
  transfer(false, from, data, size), transfer(true, to, data, size);
  free(data);
  return 0;
}

EXPORT int cuMemSetAccess(uint64_t address, size_t size, const struct cu_access *access,
                          size_t count) {
  ENTER(false);
  for (uint64_t at = address; at < address + size;) {
    struct mapping *m = overlapping(at, 1);
    REQUIRE(m && m->address == at && at + m->size <= address + size, INVALID_VALUE);
    for (const struct cu_access *one = access; one < access + count; one++) {
      REQUIRE(one->location_type == CU_ON_DEVICE && (one->flags | 2) == CU_READ_WRITE, INVALID_VALUE);
      m->read_only = one->flags != CU_READ_WRITE;
      REQUIRE(one->device >= 0 && one->device < process.count, INVALID_DEVICE);
      m->readers |= 1 << one->device;
    }
    at += m->size;
  }
  return 0;
}

EXPORT int cuMemExportToShareableHandle(int *fd, struct memory *handle, int type, uint64_t flags) {
  ENTER(false);
  REQUIRE(handle->exportable && type == CU_POSIX_FD && !flags, INVALID_VALUE);
  handle->exported = true;
  return (*fd = open_memory(handle)) < 0 ? OUT_OF_MEMORY : 0;
}

EXPORT int cuMemImportFromShareableHandle(struct memory **handle, intptr_t fd, int type) {
  ENTER(false);
  struct memory memory = {.references = 1, .imported = true};
  int status = type == CU_POSIX_FD ? adopt_memory(&memory, fd) : INVALID_VALUE;
  if (!status) *(*handle = malloc(sizeof memory)) = memory;
  return status;
}

EXPORT int cuMemGetAllocationPropertiesFromHandle(struct cu_properties *out,
                                                  struct memory *handle) {
  ENTER(false);
  *out = (struct cu_properties){CU_PINNED, 0, CU_ON_DEVICE, ordinal_of(handle->gpu), NULL, {0}};
  return 0;
}
