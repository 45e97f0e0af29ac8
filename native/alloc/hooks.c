/* Gives a program our functions in place of the driver's, however it finds them.
 *
 * Linked code reaches our exported function of the same name. Every CUDA runtime, static or
 * shared, asks dlsym for cuGetProcAddress, and that for the rest. In both, we let the lookup
 * run, and replace its result only if that is the very function that one of our hooks stands
 * for. So the driver itself decides which version of a call a program gets. */
#include "alloc.h"

#include "libraries.h"

#define DRIVER "libcuda.so.1"
#define FIRST_64_BIT_VERSION 3020 /* older versions of the calls do not work on today's GPUs */

extern struct hook __start_driver_hooks[] __attribute__((visibility("hidden")));
extern struct hook __stop_driver_hooks[] __attribute__((visibility("hidden")));
#define EACH_HOOK for (struct hook *hook = __start_driver_hooks; hook < __stop_driver_hooks; hook++)

struct driver_calls cu;
static void *driver; /* set once all its functions have been found */

static int no_driver(void) { return NOT_INITIALIZED; }
static int no_such_call(void) { return NOT_SUPPORTED; }

/* This takes no lock, because a library's constructor may call it while the linker's lock is held.
 * Threads that run it at the same time write the same values. */
static bool find_functions(int flags) {
  if (__atomic_load_n(&driver, __ATOMIC_ACQUIRE)) return true;
  void *library = dlopen(DRIVER, RTLD_NOW | flags);
  if (library) {
    EACH_HOOK hook->real = next_dlsym()(library, hook->name) ?: no_such_call;
#define FIND_CALL(name, ...) cu.name = next_dlsym()(library, #name) ?: no_such_call;
    CALLS(FIND_CALL)
    __atomic_store_n(&driver, library, __ATOMIC_RELEASE);
  }
  dlerror(); /* the program must not take our failures for its own */
  return library;
}

bool load_driver(void) { return find_functions(0); }

void *real_function(struct hook *hook) { return load_driver() ? hook->real : no_driver; }

/* ray-ckpt's own code calls the driver through this, so it neither waits at the gate nor gets
 * memory that a sleep would move. */
EXPORT void *rc_driver_function(const char *name) {
  return load_driver() ? next_dlsym()(driver, name) : NULL;
}

/* The name that cuGetProcAddress knows a function by has no suffix, such as _v2 or _ptsz. */
static bool is_version_of(const struct hook *hook, const char *name) {
  size_t length = strlen(name);
  return !strncmp(hook->name, name, length) && (!hook->name[length] || hook->name[length] == '_');
}

static bool starts_gpu_work(const char *name) {
  static const char *const families[] = {"cuLaunch", "cuMemcpy", "cuMemset", "cuGraphLaunch"};
  for (size_t i = 0; i < sizeof families / sizeof *families; i++)
    if (!strncmp(name, families[i], strlen(families[i]))) return true;
  return false;
}

/* For a function that a later driver has added, and that has no hook. */
static void *for_newer_call(const char *name, void *real) {
  enum if_newer action = starts_gpu_work(name) ? GATE_IT : IGNORE_IT;
  EACH_HOOK if (is_version_of(hook, name)) action = hook->if_newer;
  void *gated = action == GATE_IT ? gated_version_of(real) : NULL;
  if (action != IGNORE_IT && !gated) has_unknown_calls = true;
  return gated ?: real;
}

static int looked_up(int status, const char *name, void **function, int version) {
  if (status || !function || !*function) return status;
  EACH_HOOK if (*function == hook->real || *function == hook->ours) return *function = hook->ours, 0;
  if (version >= FIRST_64_BIT_VERSION) *function = for_newer_call(name, *function);
  return 0;
}

DRIVER_HOOK(TAKE_NOTHING, cuGetProcAddress,
            (const char *name, void **out, int version, uint64_t flags)) {
  return looked_up(REAL(cuGetProcAddress)(name, out, version, flags), name, out, version);
}

DRIVER_HOOK(TAKE_NOTHING, cuGetProcAddress_v2,
            (const char *name, void **out, int version, uint64_t flags, int *result)) {
  return looked_up(REAL(cuGetProcAddress_v2)(name, out, version, flags, result), name, out, version);
}

DRIVER_HOOK(IGNORE_IT, cuInit, (unsigned flags)) {
  int status = REAL(cuInit)(flags);
  if (!status) agent_start();
  return status;
}

static struct hook *hook_named(const char *name) {
  if (name[0] == 'c' && name[1] == 'u') EACH_HOOK if (!strcmp(name, hook->name)) return hook;
  return NULL;
}

/* The driver exports its first, 32-bit versions too, under names without a suffix. */
static bool is_before_our_version(const char *name) {
  EACH_HOOK if (is_version_of(hook, name)) return true;
  return false;
}

/* Another library's function of the same name is left alone. */
static void *find_hooked(void *library, const char *name) {
  bool has_driver = find_functions(RTLD_NOLOAD);
  void *found = find_in_others(library, name, __builtin_return_address(0));
  struct hook *hook = hook_named(name);
  if (!has_driver || !found) return found;
  if (hook) return found == hook->real ? hook->ours : found;
  bool is_drivers = found == next_dlsym()(driver, name);
  dlerror();
  return is_drivers ? for_newer_call(name, found) : found;
}

__attribute__((used)) void *before_dlsym(void *library, const char *name) {
  bool is_ours = hook_named(name) || (starts_gpu_work(name) && !is_before_our_version(name));
  return library != RTLD_NEXT && is_ours ? find_hooked : next_dlsym();
}

JUMPING_HOOK(dlsym); /* RTLD_NEXT and RTLD_DEFAULT depend on the caller */
