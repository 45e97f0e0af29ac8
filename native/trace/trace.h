// A preloaded library that logs what a process tree uses while it initialises.
//
// It runs inside every program, before their constructors, after vfork and in signal handlers.
// So logging takes no lock, allocates nothing, keeps no descriptor and leaves errno alone.
#pragma once
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <sys/syscall.h>

#define EXPORT __attribute__((visibility("default")))

// ray_ckpt/inputs/events.py reads these.
enum event {
    BEGAN = 'B',     // a program started
    READ = 'R',
    UPDATED = 'U',   // opened for reading and writing, with its content kept
    APPENDED = 'J',  // opened only for writing, with its content kept
    WROTE = 'W',     // created, or emptied
    MOVED = 'M',     // the new name of a file or of a whole folder
    LINKED = 'H',    // a new symbolic link
    MADE = 'V',      // a folder that mkdir made, or found
    REMOVED = 'D',
    ENTERED = 'C',   // the new working folder
    ASKED = 'a',     // whether it may be read, written or executed
    LOOKED = 'S',
    MISSED = 'T',
    LISTED = 'L',
    LINK = 'K',      // with the link's target
    RESOLVED = 'Z',  // with the real path
    RAN = 'X',       // a program or library, by path
    LOADED = 'Y',    // the same, noticed some time after it was loaded
    PROGRAM = 'Q',   // a name to be found on PATH
    LIBRARY = 'O',   // a name to be found by the dynamic linker
    VARIABLE = 'E',
    ARGUMENT = 'G',  // of a program that is started, with the working folder
    FACT = 'f',      // about the machine, by name
    CONNECTED = 'N', // a server's address, with the library that asked and the thread
    LISTENED = 'A',
    SCANNED = 'n',   // the whole environment was read from /proc
};

enum flag {
    FROM_FD = 1,    // the path is relative to a descriptor, not to the working folder
    CREATED = 2,    // there was no such file before
    EXCLUSIVE = 4,  // the call would have failed if there had been one
    DENIED = 8,
    CREATES = 16,   // the file was there, and the program would have made it otherwise
};

int recording(void);
const char *log_folder(void);
long folder_path(int folder, char *path, size_t room);
const char *find_variable(const char *name);
void note_name(enum event event, const char *name);
void note_path(enum event event, int folder, const char *path);
void note_flagged(enum event event, int folder, const char *path, int flags);
void note_access(int folder, const char *path, int mode, long result);
void note_argument(const char *text);
void note_look(int folder, const char *path, long result);
void note_link(enum event event, int folder, const char *path, const char *target, size_t size);
void note_open(int folder, const char *path, int flags, int existed, long result);
void note_address(enum event event, const char *address, const char *library);

// programs.c
struct library {
    const char *name;
    const void *start, *end;  // of the segment that was asked for
};

struct library library_at(const void *address);
void note_libraries(void);

// sockets.c
void note_own_server(int fd);

// stacks.c
void find_python(void);
enum use { USE_LOOKED, USE_OPENED, USE_LISTED };  // as in ray_ckpt/inputs/inside/necessity.py
void note_stack(enum use use, int folder, const char *path, const void *caller);

// For a hook's own body, where the return address is that of the program's call.
#define NOTE_STACK(use, folder, path) note_stack(use, folder, path, __builtin_return_address(0))

// changes.c
long renamed(int old, const char *from, int folder, const char *to, long result);

// copies.c
int before_open(int folder, const char *path, int flags);
void keep_copy(int folder, const char *path);

// temporary.c
int show_host_file(int folder, const char *path);
void show_host_folder(int folder, const char *path);
int is_link_to_host(int folder, const char *path);
const char *behind_link(int folder, const char *path, char room[PATH_MAX]);

// children.c
void hide_added_variables(void);

static inline long raw6(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

// A system call that returns -errno.
#define RAW(...) RAW_(__VA_ARGS__, 0, 0, 0, 0, 0)
#define RAW_(number, a, b, c, d, e, ...) \
    raw6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), 0)

static inline long with_errno(long result) {
    if ((unsigned long)result < -4095ul) return result;
    errno = -result;
    return -1;
}

// Whether the kernel could read the path, so that we can too.
static inline int was_readable(long result) {
    return result >= 0 || (errno != EFAULT && errno != EINVAL && errno != ENOSYS);
}

// The function that a hook stands in front of. All are looked up when the library starts, since
// dlsym is not safe in a signal handler.
struct next {
    const char *name;
    void *function;
};

#define DECLARE_NEXT(name) \
    static struct next next_##name __attribute__((section("hooks"), used, aligned(16))) = {#name, 0}

static inline void *resolve(struct next *next) {
    if (!next->function) next->function = dlsym(RTLD_NEXT, next->name);
    return next->function;
}

// Hooks have names of their own in C, so that they need not match each glibc's declarations.
#define HOOK(type, name, parameters)                    \
    DECLARE_NEXT(name);                                 \
    EXPORT type hook_##name parameters __asm__(#name); \
    type hook_##name parameters

#define NEXT(name) ((__typeof__(&hook_##name))resolve(&next_##name))

// An allocator may call these while it starts, and dlsym may allocate. Until the library has
// started, and where glibc has no such function, they go straight to the kernel.
#define NEXT_OR_RAW(name, arguments, ...) \
    (next_##name.function ? NEXT(name) arguments : with_errno(RAW(__VA_ARGS__)))
