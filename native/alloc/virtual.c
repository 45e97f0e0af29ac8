/* The program's own use of CUDA's virtual memory calls, as by JAX and PyTorch's expandable
 * segments.
 *
 * A wake replaces physical memory, and with it the driver's handle. So the program gets handles
 * of ours, which stay the same. Calls about other memory pass neither the gate nor the table:
 * NCCL makes them while the gate is closed. */
#include "alloc.h"

/* Our handle is the address of a `struct memory`, with this in the upper bits. The driver's handles
 * are addresses too, and have zeros there. */
#define HANDLE_TAG 0x7263ull
#define ADDRESS_BITS 48

static uint64_t handle_of(const struct memory *memory) {
  return HANDLE_TAG << ADDRESS_BITS | (uintptr_t)memory;
}

struct memory *memory_of_handle(uint64_t handle) {
  return handle >> ADDRESS_BITS == HANDLE_TAG ? (struct memory *)(handle ^ handle_of(NULL)) : NULL;
}

static bool is_on_gpu(const struct cu_properties *wanted) {
  return wanted && wanted->location_type == CU_ON_DEVICE;
}

/* The loader makes only ordinary memory: not compressed, and not for a special use. */
static bool is_ordinary(const struct cu_properties *wanted, size_t size, uint64_t flags) {
  return wanted->type == CU_PINNED && wanted->device < MAX_DEVICES && !wanted->flags[0] &&
         !wanted->flags[2] && !wanted->flags[3] && size % HUGE_PAGE == 0 && !flags;
}

static int create(uint64_t *out, size_t size, const struct cu_properties *wanted) {
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  uint64_t handle;
  int status = cu.cuMemCreate(&handle, size, wanted, 0);
  if (status == OUT_OF_MEMORY && pools_release_unused())
    status = cu.cuMemCreate(&handle, size, wanted, 0);
  if (status) return status;
  note_taken();
  struct memory *memory = memory_add(handle, size, wanted);
  memory->references = 1;
  *out = handle_of(memory);
  return 0;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemCreate,
            (uint64_t *out, size_t size, const struct cu_properties *wanted, uint64_t flags)) {
  if (!out || !is_on_gpu(wanted) || !load_driver()) return REAL(cuMemCreate)(out, size, wanted, flags);
  enum reason reason = is_ordinary(wanted, size, flags) ? reason_to_leave() : UNSUPPORTED;
  if (reason == TAKEN) return create(out, size, wanted);
  int status = REAL(cuMemCreate)(out, size, wanted, flags);
  LOCK_TABLE;
  if (!status) left_add(*out, size, reason, NULL);
  return status;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemRelease, (uint64_t handle)) {
  struct memory *memory = memory_of_handle(handle);
  if (!memory) {
    pthread_mutex_lock(&table_lock);
    left_remove(handle);
    pthread_mutex_unlock(&table_lock);
    return REAL(cuMemRelease)(handle);
  }
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  if (!memory->references) return INVALID_VALUE;
  memory->references--;
  memory_release_if_unused(memory);
  return 0;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemMap,
            (uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)) {
  struct memory *memory = memory_of_handle(handle);
  if (!memory) return REAL(cuMemMap)(address, size, offset, handle, flags);
  if (offset || size != memory->size) { /* today's drivers refuse this, and we could not move it */
    return memory_share(memory) ?: REAL(cuMemMap)(address, size, offset, memory->handle, flags);
  }
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  int status = REAL(cuMemMap)(address, size, offset, memory->handle, flags);
  if (!status) mapping_add(memory, address, VIRTUAL);
  return status;
}

static bool has_our_memory(uint64_t address, size_t size) {
  LOCK_TABLE;
  return mapping_at(address, size);
}

DRIVER_HOOK(TAKE_NOTHING, cuMemUnmap, (uint64_t address, size_t size)) {
  if (!has_our_memory(address, size)) return REAL(cuMemUnmap)(address, size);
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  struct mapping *mapping = mapping_at(address, size);
  int status = mapping && mapping->origin != VIRTUAL ? INVALID_VALUE : REAL(cuMemUnmap)(address, size);
  while (!status && (mapping = mapping_at(address, size))) mapping_forget(mapping);
  return status;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemSetAccess,
            (uint64_t address, size_t size, const struct cu_access *changes, size_t count)) {
  if (!has_our_memory(address, size)) return REAL(cuMemSetAccess)(address, size, changes, count);
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  int status = REAL(cuMemSetAccess)(address, size, changes, count);
  uint64_t end = address + size;
  for (struct mapping *it; !status && (it = first_mapping_in(address, end));) {
    access_change(&it->access, changes, count);
    address = it->range.address + it->range.size;
  }
  return status;
}

/* Memory from the other allocation calls has no handle, as without this library. */
DRIVER_HOOK(TAKE_NOTHING, cuMemRetainAllocationHandle, (uint64_t *out, uint64_t address)) {
  if (!has_our_memory(address, 1)) return REAL(cuMemRetainAllocationHandle)(out, address);
  PASS_GATE(USES_MEMORY);
  LOCK_TABLE;
  struct mapping *mapping = mapping_at(address, 1);
  if (!out || !mapping || mapping->origin != VIRTUAL) return INVALID_VALUE;
  mapping->memory->references++;
  *out = handle_of(mapping->memory);
  return 0;
}

DRIVER_HOOK(TAKE_NOTHING, cuMemGetAllocationPropertiesFromHandle,
            (struct cu_properties *out, uint64_t handle)) {
  struct memory *memory = memory_of_handle(handle);
  if (!memory) return REAL(cuMemGetAllocationPropertiesFromHandle)(out, handle);
  return out ? (*out = memory->properties, 0) : INVALID_VALUE;
}
