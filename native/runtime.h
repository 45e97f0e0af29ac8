/* Finds the real CUDA runtime function that a preloaded library has replaced with its own. */
#ifndef RC_RUNTIME_H
#define RC_RUNTIME_H

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { NO_RUNTIME = 3 }; /* cudaErrorInitializationError */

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

/* The path of the loaded library that contains an address. dladdr would also search its symbols,
 * which takes milliseconds in a large library such as PyTorch's. */
static const char *object_at(const void *address) {
  struct search search = {(uintptr_t)address, NULL};
  dl_iterate_phdr(visit, &search);
  return search.path;
}

/* The function `name` as the library at `path` resolves it, or NULL if that is our own. */
static void *seen_from(const char *path, const char *name) {
  void *object = path && *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *function = object ? dlsym(object, name) : NULL;
  if (object) dlclose(object);
  return function && object_at(function) != object_at(visit) ? function : NULL;
}

/* Find the real runtime function for this caller. RTLD_NEXT alone misses a runtime that was loaded
 * with RTLD_LOCAL, as Python loads everything, and a process may have several versions loaded. */
static void *original(const void *caller, const char *name) {
  void *function = seen_from(object_at(caller), name);
  if (!function) function = dlsym(RTLD_NEXT, name);
  return function ? function : seen_from(object_at(NULL), name);
}

#endif
