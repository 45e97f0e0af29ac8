/* Finds loaded libraries and their functions, for a preloaded library that intercepts dlsym. */
#ifndef RC_LIBRARIES_H
#define RC_LIBRARIES_H

#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>

typedef void *find_symbol(void *library, const char *name);

/* The dlsym behind our hook. dlvsym, which has no hook, finds glibc's dlsym. That finds the next
 * one, which may belong to another preloaded library. */
static inline find_symbol *next_dlsym(void) {
  static find_symbol *next;
  if (!next) next = ((find_symbol *)dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"))(RTLD_NEXT, "dlsym");
  return next;
}

struct search {
  uintptr_t address;
  const char *path;
};

static inline int visit_object(struct dl_phdr_info *object, size_t size, void *data) {
  struct search *search = data;
  for (int i = 0; i < object->dlpi_phnum; i++) {
    const ElfW(Phdr) *part = &object->dlpi_phdr[i];
    uintptr_t start = object->dlpi_addr + part->p_vaddr;
    if (part->p_type == PT_LOAD && search->address - start < part->p_memsz)
      search->path = object->dlpi_name;
  }
  (void)size;
  return search->path != NULL;
}

/* The path of the loaded library that contains an address. dladdr would also search its symbols,
 * which takes milliseconds in a large library such as PyTorch's. */
static inline const char *object_at(const void *address) {
  struct search search = {(uintptr_t)address, NULL};
  dl_iterate_phdr(visit_object, &search);
  return search.path;
}

static inline bool is_in_this_library(const void *address) {
  return object_at(address) == object_at(visit_object);
}

/* The function `name` as the library at `path` resolves it, or NULL if that is our own. */
static inline void *seen_from(const char *path, const char *name) {
  void *object = path && *path ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
  void *function = object ? next_dlsym()(object, name) : NULL;
  if (object) dlclose(object);
  return function && !is_in_this_library(function) ? function : NULL;
}

/* What dlsym would give `caller` if this library were not loaded. Programs use dlsym to learn
 * whether a library is there and how new it is, so it must fail if only we have the function. */
static inline void *find_in_others(void *library, const char *name, const void *caller) {
  void *found = next_dlsym()(library, name);
  if (!found || !is_in_this_library(found)) return found;
  void *of_caller = library == RTLD_DEFAULT ? seen_from(object_at(caller), name) : NULL;
  void *global = next_dlsym()(RTLD_NEXT, name); /* last, so that dlerror describes a failure */
  if (!global && of_caller) dlerror();
  return global ?: of_caller;
}

#endif
