/* What ray_ckpt/gpu/inside/allocator.py calls to take memory off the GPU and put it back. */
#include "alloc.h"

enum { GRAPH_MEMORY_RESERVED = 2 };

static bool is_held; /* whether rc_alloc_hold has closed the gate */

static void forget_parent(void) { is_held = false; }

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

/* The address by which Python knows the memory: one at which its own GPU can read it. */
static struct mapping *readable_mapping(const struct memory *memory) {
  struct mapping *mapping;
  LIST_FOREACH(mapping, &memory->mappings, link)
    if (mapping->access.readers >> memory->properties.device & 1) break;
  return mapping;
}

/* Close the gate, unless it is closed. The table then stays as it is until rc_alloc_let_go. */
EXPORT int rc_alloc_hold(unsigned milliseconds) {
  int status = is_held ? 0 : gate_close(milliseconds / 1e3);
  is_held = !status;
  return status;
}

/* Call this while the gate is closed and the GPU is idle. It gives up what the pools do not use,
 * and maps the memory for which the program has only a handle. */
EXPORT int rc_alloc_prepare(void) {
  struct memory *memory;
  LOCK_TABLE;
  bool leaves_all = has_unseen_users();
  pools_release_unused();
  LIST_FOREACH(memory, &memories, link) {
    struct access access = {1ull << memory->properties.device, 0};
    int status = leaves_all && memory->is_loaders ? memory_make_own(memory) : 0;
    if (status) return status;
    memory->is_left = leaves_all;
    if (memory->is_shared || memory->is_left || readable_mapping(memory)) continue;
    if (!map_anywhere(memory, WINDOW, access)) return OUT_OF_MEMORY;
  }
  return 0;
}

/* Open the gate, unless memory is missing. */
EXPORT void rc_alloc_let_go(void) {
  struct memory *memory;
  if (!is_held) return;
  LOCK_TABLE;
  LIST_FOREACH(memory, &memories, link)
    if (!memory->handle && !memory->is_divided) return;
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *newest = LIST_FIRST(&memory->mappings);
    if (newest && newest->origin == WINDOW) mapping_free(newest);
  }
  is_held = false;
  gate_open();
}

struct summary {
  uint64_t count;   /* of the rows that there are */
  uint64_t loaders; /* the bytes that came from a loader, and are on the GPU */
  uint64_t left[REASONS];
};

struct row {
  uint64_t address, size, device, is_plain;
};

/* Fill in `summary`, and describe up to `room` pieces of the memory that we can move. This does not
 * call the driver, so `left` lacks what rc_alloc_ask_driver tells. */
EXPORT void rc_alloc_list(struct summary *summary, struct row *rows, size_t room) {
  struct memory *memory;
  LOCK_TABLE;
  *summary = (struct summary){0};
  memcpy(summary->left, left_bytes, sizeof left_bytes);
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *it = readable_mapping(memory);
    if (memory->is_loaders) summary->loaders += memory->size;
    if (memory->is_shared) summary->left[SHARED] += memory->size;
    else if (memory->is_left) summary->left[UNSUPPORTED] += memory->size;
    else if (it && summary->count++ < room)
      rows[summary->count - 1] = (struct row){it->range.address, memory->size,
                                              memory->properties.device, it->origin == PLAIN};
  }
}

/* Add to `left` the memory that the driver has in its own pools, and for CUDA graphs. */
EXPORT void rc_alloc_ask_driver(uint64_t left[REASONS]) {
  uint64_t size;
  if (!load_driver()) return;
  LOCK_TABLE;
  left[SMALL] += pools_left_to_driver();
  for (int device = 0; device < MAX_DEVICES; device++)
    if (primary_context(device) &&
        !cu.cuDeviceGetGraphMemAttribute(device, GRAPH_MEMORY_RESERVED, &size))
      left[OF_GRAPHS] += size;
}

/* A context that the program has made for itself on this GPU, or NULL. */
EXPORT void *rc_alloc_own_context(int device) {
  struct memory *memory;
  LOCK_TABLE;
  LIST_FOREACH(memory, &memories, link) {
    struct mapping *mapping = LIST_FIRST(&memory->mappings);
    if (mapping && mapping->context && memory->properties.device == device)
      return primary_context(device) ? NULL : mapping->context;
  }
  return NULL;
}

/* Drop the physical memory at each of `addresses`. Others than ours are skipped. While the gate is
 * open, only tiles.py does that. */
EXPORT int rc_alloc_unmap(const uint64_t *addresses, size_t count) {
  int status = 0;
  LOCK_TABLE;
  for (size_t i = 0; i < count && !status; i++) {
    struct mapping *mapping = mapping_at(addresses[i], 1);
    if (!mapping || mapping->range.address != addresses[i]) continue;
    status = memory_drop(mapping->memory);
    mapping->memory->is_divided |= !is_held && !status;
  }
  return status;
}

/* Put the loader's memory behind an address, replacing any from a failed attempt. Takes the
 * handle. */
EXPORT int rc_alloc_map(uint64_t address, uint64_t handle) {
  LOCK_TABLE;
  struct mapping *mapping = mapping_at(address, 1);
  if (!mapping) return cu.cuMemRelease(handle), INVALID_VALUE;
  int status = memory_replace(mapping->memory, handle);
  if (!status) mapping->memory->is_loaders = true;
  return status;
}

/* Called by native/sharing. */
EXPORT bool rc_alloc_contains(uint64_t address) {
  LOCK_TABLE;
  return mapping_at(address, 1);
}
