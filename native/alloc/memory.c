/* The table of the physical GPU memory that we can move, and of the addresses that show it.
 *
 * All of it comes from CUDA's virtual memory calls. An address stays reserved while its physical
 * memory is dropped and replaced, so pointers and CUDA graphs stay valid. */
#include "alloc.h"

#include <search.h>
#include <unistd.h>

pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
struct memories memories;
static void *mappings; /* a tree, by address */

/* The child of a fork cannot use its parent's GPU memory, so it starts with an empty table. */
static void forget_parent(void) {
  pthread_mutex_init(&table_lock, NULL);
  LIST_INIT(&memories);
  mappings = NULL;
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

/* Memory that is missing from the table would be lost in a sleep, so do not go on without a
 * record. */
void *new_zeroed(size_t size) { return calloc(1, size) ?: (abort(), NULL); }

static int compare_ranges(const void *one, const void *other) {
  const struct range *a = one, *b = other;
  return a->address + a->size <= b->address ? -1 : b->address + b->size <= a->address;
}

void *find_range(void *const *tree, uint64_t address, uint64_t size) {
  void **found = tfind(&(struct range){address, size}, tree, compare_ranges);
  return found ? *found : NULL;
}

void add_range(void **tree, struct range *range) {
  if (!tsearch(range, tree, compare_ranges)) abort();
}

void remove_range(void **tree, struct range *range) { tdelete(range, tree, compare_ranges); }

struct mapping *mapping_at(uint64_t address, uint64_t size) {
  return find_range(&mappings, address, size);
}

struct mapping *first_mapping_in(uint64_t address, uint64_t end) {
  struct mapping *first = NULL, *found;
  for (; address < end && (found = mapping_at(address, end - address)); end = found->range.address)
    first = found;
  return first;
}

struct memory *memory_add(uint64_t handle, uint64_t size, const struct cu_properties *properties) {
  struct memory *memory = new_zeroed(sizeof *memory);
  memory->handle = handle;
  memory->size = size;
  memory->properties = *properties;
  memory->exported = -1;
  LIST_INSERT_HEAD(&memories, memory, link);
  return memory;
}

void memory_release_if_unused(struct memory *memory) {
  if (memory->references || !LIST_EMPTY(&memory->mappings)) return;
  if (memory->handle) cu.cuMemRelease(memory->handle);
  if (memory->exported >= 0) close(memory->exported);
  LIST_REMOVE(memory, link);
  free(memory);
}

struct mapping *mapping_add(struct memory *memory, uint64_t address, enum origin origin) {
  struct mapping *mapping = new_zeroed(sizeof *mapping);
  mapping->range = (struct range){address, memory->size};
  mapping->memory = memory;
  mapping->origin = origin;
  LIST_INSERT_HEAD(&memory->mappings, mapping, link);
  add_range(&mappings, &mapping->range);
  return mapping;
}

void mapping_forget(struct mapping *mapping) {
  LIST_REMOVE(mapping, link);
  remove_range(&mappings, &mapping->range);
  memory_release_if_unused(mapping->memory);
  free(mapping);
}

void access_change(struct access *access, const struct cu_access *changes, size_t count) {
  for (const struct cu_access *change = changes; change < changes + count; change++) {
    if (change->location_type != CU_ON_DEVICE || change->device >= MAX_DEVICES) continue;
    uint64_t bit = 1ull << change->device;
    access->readers = change->flags ? access->readers | bit : access->readers & ~bit;
    access->writers = change->flags == CU_READ_WRITE ? access->writers | bit : access->writers & ~bit;
  }
}

int mapping_grant(const struct mapping *mapping) {
  struct cu_access grants[MAX_DEVICES];
  size_t count = 0;
  for (int device = 0; device < MAX_DEVICES; device++) {
    int flags = mapping->access.writers >> device & 1 ? CU_READ_WRITE : CU_READ;
    if (mapping->access.readers >> device & 1)
      grants[count++] = (struct cu_access){CU_ON_DEVICE, device, flags};
  }
  return count ? cu.cuMemSetAccess(mapping->range.address, mapping->range.size, grants, count) : 0;
}

static int map(const struct mapping *mapping, uint64_t handle) {
  struct range range = mapping->range;
  int status = cu.cuMemMap(range.address, range.size, 0, handle, 0);
  if (!status && (status = mapping_grant(mapping))) cu.cuMemUnmap(range.address, range.size);
  return status;
}

/* After a failure, the memory is released if nothing else uses it. */
struct mapping *map_anywhere(struct memory *memory, enum origin origin, struct access access) {
  uint64_t address, size = memory->size;
  if (cu.cuMemAddressReserve(&address, size, 0, 0, 0)) return memory_release_if_unused(memory), NULL;
  struct mapping *mapping = mapping_add(memory, address, origin);
  mapping->access = access;
  if (!map(mapping, memory->handle)) return mapping;
  mapping_forget(mapping);
  cu.cuMemAddressFree(address, size);
  return NULL;
}

struct mapping *memory_allocate(uint64_t size, int device, enum origin origin, struct access peers) {
  struct cu_properties properties = {CU_PINNED, CU_POSIX_FD, CU_ON_DEVICE, device, NULL, {0}};
  uint64_t handle, own = 1ull << device;
  /* Programs register cuMemAlloc's memory for RDMA. Virtual memory allows that only with this flag. */
  int rdma = 0;
  if (!cu.cuDeviceGetAttribute(&rdma, CU_VIRTUAL_RDMA, device)) properties.flags[1] = rdma;
  if (cu.cuMemCreate(&handle, size, &properties, 0)) return NULL;
  note_taken();
  struct access access = {peers.readers | own, peers.writers | own};
  return map_anywhere(memory_add(handle, size, &properties), origin, access);
}

void mapping_free(struct mapping *mapping) {
  struct range range = mapping->range;
  if (mapping->memory->handle) cu.cuMemUnmap(range.address, range.size);
  mapping_forget(mapping);
  cu.cuMemAddressFree(range.address, range.size);
}

/* Unmap the mappings that come before `end`, or all if that is NULL. */
static int unmap_until(struct memory *memory, const struct mapping *end) {
  int status = 0;
  for (struct mapping *it = LIST_FIRST(&memory->mappings); it != end; it = LIST_NEXT(it, link))
    status = cu.cuMemUnmap(it->range.address, it->range.size) ?: status;
  return status;
}

int memory_drop(struct memory *memory) {
  int status = memory->handle ? unmap_until(memory, NULL) : 0;
  if (status || !memory->handle) return status;
  cu.cuMemRelease(memory->handle);
  memory->handle = 0;
  memory->is_loaders = false;
  return 0;
}

/* Takes the handle, even if it fails. */
int memory_replace(struct memory *memory, uint64_t handle) {
  int status = memory_drop(memory);
  for (struct mapping *it = LIST_FIRST(&memory->mappings); it && !status; it = LIST_NEXT(it, link))
    if ((status = map(it, handle))) unmap_until(memory, it);
  if (status) cu.cuMemRelease(handle);
  else memory->handle = handle;
  return status;
}
