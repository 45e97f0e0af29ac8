// Hooks for the ways to get entropy and to notice a fork. A program behaves as it does without them.
//
// This library comes before native/trace in LD_PRELOAD, so that it sees the real callers.
#include "entropy.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>

#define CALLER __builtin_return_address(0)

enum { WIPE_ON_FORK = 18 };

// The function that a hook passes its call on to. The linker gathers all of these in one section.
struct next {
    const char *name;
    void *function;
};

extern struct next __start_hooks[] __attribute__((visibility("hidden")));
extern struct next __stop_hooks[] __attribute__((visibility("hidden")));

// Return the real function. It may have to be looked up now, since other libraries' constructors
// call the hooks before ours has run. Returns NULL if there is no such function, or if dlsym has
// called an allocator that called a hook. The hook then makes the system call itself, if it can.
static void *resolve(struct next *next) {
    static __thread int resolving __attribute__((tls_model("initial-exec")));
    if (!next->function && !resolving) {
        resolving = 1;
        next->function = dlsym(RTLD_NEXT, next->name);
        resolving = 0;
    }
    return next->function;
}

// dlsym is not safe in a signal handler, so all are looked up when the library starts.
void resolve_hooks(void) {
    for (struct next *next = __start_hooks; next < __stop_hooks; next++) resolve(next);
}

#define HOOK(type, name, parameters)                                                            \
    static struct next next_##name __attribute__((section("hooks"), used, aligned(16))) = {     \
        #name, 0};                                                                              \
    __attribute__((visibility("default"))) type hook_##name parameters __asm__(#name);          \
    type hook_##name parameters

#define NEXT(name) ((__typeof__(&hook_##name))resolve(&next_##name))

// Make a system call without the C library, whose `syscall` is one of the functions that we hook.
static long kernel(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    if ((unsigned long)number < -4095ul) return number;
    errno = -number;
    return -1;
}

#define KERNEL(number, a, b, c, d) kernel(number, (long)(a), (long)(b), (long)(c), (long)(d), 0, 0)

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
    __auto_type next = NEXT(syscall) ? NEXT(syscall) : kernel;
    if (number != SYS_getrandom) return next(number, a, b, c, d, e, f);
    long size = next(number, a, b, c, d, e, f);
    if (size > 0) note_draw(DREW, CALLER, (void *)a, size);
    return size;
}

HOOK(long, getrandom, (void *data, size_t room, unsigned flags)) {
    long size = NEXT(getrandom) ? NEXT(getrandom)(data, room, flags)
                                : KERNEL(SYS_getrandom, data, room, flags, 0);
    if (size > 0) note_draw(DREW, CALLER, data, size);
    return size;
}

HOOK(int, getentropy, (void *data, size_t size)) {
    int result = NEXT(getentropy) ? NEXT(getentropy)(data, size)
                                  : -(KERNEL(SYS_getrandom, data, size, 0, 0) != (long)size);
    if (!result && size) note_draw(DREW, CALLER, data, size);
    return result;
}

static void fill_from_kernel(void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        long more = KERNEL(SYS_getrandom, (char *)data + done, size - done, 0, 0);
        if (more < 0 && errno != EINTR) __builtin_trap();
        if (more > 0) done += more;
    }
}

// glibc has this from version 2.36 on. Before that, a program may still find our hook by name.
HOOK(void, arc4random_buf, (void *data, size_t size)) {
    (NEXT(arc4random_buf) ? NEXT(arc4random_buf) : fill_from_kernel)(data, size);
    if (size) note_draw(DREW, CALLER, data, size);
}

// std::random_device usually asks the processor, which no other hook would see. These hooks ask the
// kernel in its place, because dlsym cannot find a C++ library that a Python extension has loaded.
#define RANDOM_DEVICE(name)                                     \
    HOOK(unsigned, name, (void)) {                              \
        unsigned number;                                        \
        fill_from_kernel(&number, sizeof number);               \
        note_draw(DREW_IN_CPP, CALLER, &number, sizeof number); \
        return number;                                          \
    }
RANDOM_DEVICE(_ZNSt13random_device9_M_getvalEv)  // libstdc++
RANDOM_DEVICE(_ZNSt3__113random_deviceclEv)      // libc++

static void note_open(const void *caller, const char *path) {
    if (path && (!strcmp(path, "/dev/urandom") || !strcmp(path, "/dev/random")))
        note(OPENED_DEVICE, caller, 0);
}

// Each of these ends in a tail call, so that the hook in native/trace sees the program's return
// address too. `mode` arrives in a register, so it can be passed on even where the caller gave none.
#define OPENERS(suffix)                                                                \
    HOOK(int, open##suffix, (const char *path, int flags, int mode)) {                 \
        note_open(CALLER, path);                                                       \
        if (!NEXT(open##suffix)) return KERNEL(SYS_open, path, flags, mode, 0);        \
        return NEXT(open##suffix)(path, flags, mode);                                  \
    }                                                                                  \
    HOOK(int, __open##suffix##_2, (const char *path, int flags)) {                     \
        note_open(CALLER, path);                                                       \
        if (!NEXT(__open##suffix##_2)) return KERNEL(SYS_open, path, flags, 0, 0);     \
        return NEXT(__open##suffix##_2)(path, flags);                                  \
    }                                                                                  \
    HOOK(int, openat##suffix, (int at, const char *path, int flags, int mode)) {       \
        note_open(CALLER, path);                                                       \
        if (!NEXT(openat##suffix)) return KERNEL(SYS_openat, at, path, flags, mode);   \
        return NEXT(openat##suffix)(at, path, flags, mode);                            \
    }                                                                                  \
    HOOK(void *, fopen##suffix, (const char *path, const char *mode)) {                \
        note_open(CALLER, path);                                                       \
        return NEXT(fopen##suffix) ? NEXT(fopen##suffix)(path, mode) : NULL;           \
    }
OPENERS()
OPENERS(64)

// The C library's generators matter only if their seed is one that was just drawn from entropy.
#define SEEDER(name, type)                                 \
    HOOK(void, name, (type seed)) {                        \
        if (was_drawn(seed)) note(SEEDED_LIBC, CALLER, 0); \
        if (NEXT(name)) NEXT(name)(seed);                  \
    }
SEEDER(srand, unsigned)
SEEDER(srandom, unsigned)
SEEDER(srand48, long)

// Allocators call this while they start, so it must not wait for dlsym.
HOOK(int, madvise, (void *address, size_t size, int advice)) {
    int result = next_madvise.function ? NEXT(madvise)(address, size, advice)
                                       : KERNEL(SYS_madvise, address, size, advice, 0);
    if (!result && advice == WIPE_ON_FORK) note(MARKED_FOR_WIPE, CALLER, (uint64_t)address);
    return result;
}

// pthread_atfork cannot be hooked, because each caller has a static copy of it. That calls this.
HOOK(int, __register_atfork, (void *before, void *in_parent, void *in_child, void *library)) {
    if (in_child && !before && !in_parent) note(WATCHES_FORKS, in_child, (uint64_t)in_child);
    if (!NEXT(__register_atfork)) return ENOMEM;
    return NEXT(__register_atfork)(before, in_parent, in_child, library);
}
