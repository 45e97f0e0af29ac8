/* The allocator library, which is preloaded into an engine or a program under `ray-ckpt run`. It
 * intercepts the CUDA driver's calls, and serves GPU memory that a capture or a sleep can take off
 * the GPU and put back at the same addresses.
 *
 *   hooks.c    How a program gets our functions in place of the driver's. Start reading here.
 *   gate.c     Makes the program's calls wait while its memory is being moved, or is away.
 *   gated.c    The calls that need nothing but that gate.
 *   memory.c   The table of physical memory and of its mappings.
 *   plain.c    cuMemAlloc, and the contexts whose memory that is.
 *   pools.c    cuMemAllocAsync.
 *   virtual.c  cuMemCreate and cuMemMap.
 *   pointers.c What the driver says about an address, and copies between GPUs.
 *   shared.c   Memory that other processes or devices get access to.
 *   left.c     Which memory is left to the driver, and why.
 *   moving.c   What ray_ckpt/gpu/inside/allocator.py calls to take the memory away and put it back.
 *   agent.c    Lets that Python code work on a process that is not Python.
 *   socket.c   Keeps the driver's own socket private to the sandbox. */
#ifndef RC_ALLOC_H
#define RC_ALLOC_H

#include "trace/trace.h" /* for JUMPING_HOOK. It chooses glibc's features, so it comes first */

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "cuda_calls.h"

#define MAX_DEVICES 64

static inline uint64_t rounded_up(uint64_t size, uint64_t unit) { return (size + unit - 1) & -unit; }

/* hooks.c */

/* What to do if a program asks for a version of the call that is newer than ours. */
enum if_newer {
  GATE_IT,      /* pass its arguments on, through the gate */
  IGNORE_IT,    /* we can do without seeing that call */
  TAKE_NOTHING, /* it could be given memory that only we know, so leave all to the driver */
};

struct hook {
  const char *name; /* as the driver exports it, which includes its version */
  void *ours, *real;
  enum if_newer if_newer;
};

bool load_driver(void);
void *real_function(struct hook *hook);

/* Defines and exports our version of one of the driver's functions. */
#define DRIVER_HOOK(if_newer, name, parameters)                                              \
  static int hook_##name parameters;                                                         \
  static struct hook entry_##name __attribute__((section("driver_hooks"), used, aligned(32))) = \
      {#name, hook_##name, NULL, if_newer};                                                  \
  EXPORT int name parameters __attribute__((alias("hook_" #name)));                          \
  static int hook_##name parameters
#define REAL(name) ((__typeof__(&hook_##name))real_function(&entry_##name))

/* gate.c */

enum passage {
  USES_MEMORY,
  LAUNCHES,       /* it waits even if it is NCCL's; see rc_gate_admit_nccl */
  BEGINS_CAPTURE, /* of a CUDA graph */
};

int gate_enter(enum passage passage);
void gate_leave(int *unused);
int gate_close(double seconds);
void gate_open(void);
/* Waits until the gate is open, and keeps it from closing until the function returns. */
#define PASS_GATE(passage) __attribute__((cleanup(gate_leave))) int entered = gate_enter(passage)

/* Synchronising breaks any capture of a CUDA graph. If none is running, `captures_exclude` returns
 * true, and none begins until `captures_allow`. */
bool captures_exclude(void);
void captures_allow(void);
void captures_end(void *stream);

/* gated.c */

void *gated_version_of(void *real); /* NULL if there are too many of these */

/* memory.c. Callers hold `table_lock`, and have passed or closed the gate if they call the driver
 * meanwhile. */

/* Physical memory. */
struct memory {
  LIST_ENTRY(memory) link;
  LIST_HEAD(, mapping) mappings;
  struct cu_properties properties;
  uint64_t size;
  uint64_t handle; /* the driver's. It is 0 while the memory is off the GPU */
  int references;  /* how often the program has yet to release it */
  int exported;    /* for CUDA IPC, a descriptor of it, or else -1 */
  bool is_loaders; /* it was imported from the loader. The driver can neither export nor restore it */
  bool is_shared;  /* something outside this process may use it, so it must stay */
  bool is_left;    /* to the driver's checkpoint; see `has_unseen_users` */
  bool is_divided; /* ray_ckpt/gpu/inside/tiles.py maps its addresses, so it has no handle */
};

enum origin {
  PLAIN,    /* cuMemAlloc */
  POOL,     /* a segment of a pool */
  VIRTUAL,  /* cuMemMap */
  WINDOW,   /* we have mapped it, to read memory that the program has not */
  IMPORTED, /* cuIpcOpenMemHandle */
};

struct access { /* with a bit for each device */
  uint64_t readers, writers;
};

struct range { /* the start of a struct that `find_range` can find in a tree */
  uint64_t address, size;
};

struct mapping {
  struct range range;
  LIST_ENTRY(mapping) link;
  struct memory *memory;
  enum origin origin;
  struct access access;
  void *context;  /* of plain memory */
  size_t asked;   /* the size of plain memory, before we rounded it up */
  bool is_freed;  /* plain memory that we keep until the GPU's work on it has ended */
};

extern pthread_mutex_t table_lock;
extern LIST_HEAD(memories, memory) memories;

static inline void unlock_table(int *unused) { (void)unused, pthread_mutex_unlock(&table_lock); }
/* Holds the lock until the end of the block. */
#define LOCK_TABLE __attribute__((cleanup(unlock_table))) int locked = pthread_mutex_lock(&table_lock)

/* Returns any range of the tree that overlaps this one. */
void *find_range(void *const *tree, uint64_t address, uint64_t size);
void add_range(void **tree, struct range *range);
void remove_range(void **tree, struct range *range);
void *new_zeroed(size_t size);

struct mapping *mapping_at(uint64_t address, uint64_t size);
struct mapping *first_mapping_in(uint64_t address, uint64_t end);
struct memory *memory_add(uint64_t handle, uint64_t size, const struct cu_properties *properties);
void memory_release_if_unused(struct memory *memory);
struct mapping *mapping_add(struct memory *memory, uint64_t address, enum origin origin);
void mapping_forget(struct mapping *mapping);
int mapping_grant(const struct mapping *mapping);
void access_change(struct access *access, const struct cu_access *changes, size_t count);
/* These three also reserve and free the addresses. */
struct mapping *map_anywhere(struct memory *memory, enum origin origin, struct access access);
struct mapping *memory_allocate(uint64_t size, int device, enum origin origin, struct access peers);
void mapping_free(struct mapping *mapping);
/* The mappings keep their addresses and their access. */
int memory_drop(struct memory *memory);
int memory_replace(struct memory *memory, uint64_t handle);

/* plain.c */

int free_pointer(uint64_t address, bool *is_ours);
void free_deferred(void);
void note_peer_copy(int device);
void *primary_context(int device); /* NULL unless the program has retained it */

/* pools.c. Callers hold `table_lock`. */

bool pool_free_now(uint64_t address);
bool pool_describe(uint64_t address, struct range *allocation, void **pool);
bool pools_release_unused(void); /* whether any memory became free */
void pools_forget_context(void *context);
uint64_t pools_left_to_driver(void);

/* left.c */

/* Why the driver has some memory. ray_ckpt/gpu/inside/allocator.py has the same order. */
enum reason { TAKEN = -1, SMALL, OF_GRAPHS, FOR_RANKS, SHARED, UNSUPPORTED, MANAGED, REASONS };

extern bool has_unknown_calls; /* see TAKE_NOTHING */
bool takes_memory(void);
bool has_unseen_users(void);
enum reason reason_to_leave(void); /* for an allocation by the present caller */
bool is_called_by(const char *library);
void note_taken(void);
/* `key` is an address or a handle. Callers hold `table_lock`. */
void left_add(uint64_t key, uint64_t size, enum reason reason, void *context);
void left_remove(uint64_t key);
void left_forget_context(void *context);
extern uint64_t left_bytes[REASONS];

/* virtual.c */

struct memory *memory_of_handle(uint64_t handle); /* NULL for a handle of the driver's */

/* shared.c */

int memory_share(struct memory *memory);    /* callers have neither passed the gate nor locked */
int memory_make_own(struct memory *memory); /* callers have closed the gate, and locked */

/* agent.c */

void agent_start(void);
extern bool agent_listens;
const char *keeper_folder(void); /* NULL unless this is a program under `ray-ckpt run` */
int agent_fetch_descriptor(const char *folder, int pid, const char *function, uint64_t argument);

#endif
