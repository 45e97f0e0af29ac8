// A preloaded library that logs what an engine's processes use while they initialise.
//
// A "hook" replaces a glibc function: it calls the real one, and logs the call with a note_*
// function. Start with log.c, which writes the log. ray_ckpt/inputs/events.py parses it.
// A parameter named `folder` or `at` is the descriptor at which a relative path starts.
//
// Hooks run inside every program, before its constructors, after vfork and in signal handlers.
// So logging takes no lock, allocates nothing, keeps no descriptor open and leaves errno alone.
#pragma once
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))
#define CWD AT_FDCWD
#define HASH_START 0xcbf29ce484222325

typedef const char *text;
extern char **environ;

// The kinds of event. ray_ckpt/inputs/events.py has the same letters.
enum event {
    BEGAN = 'B',      // a program started
    READ = 'R',       // a file was opened for reading
    UPDATED = 'U',    // a file was opened for reading and writing, and not emptied
    APPENDED = 'J',   // a file was opened only for writing, and not emptied
    WROTE = 'W',      // a file was created or emptied
    MOVED = 'M',      // a file or folder was renamed to this path
    LINKED = 'H',     // a symbolic link was made
    MADE = 'V',       // mkdir made this folder, or found it there
    REMOVED = 'D',    // a path was deleted, or renamed to another
    ENTERED = 'C',    // this became the working folder
    ASKED = 'a',      // the program asked whether it may read, write or execute a path
    LOOKED = 'S',     // a path was examined, as with stat
    MISSED = 'T',     // a path was looked for, and was absent
    LISTED = 'L',     // a folder was listed
    CLEANED = 'c',    // a compiler listed a folder only to delete its own temporary files
    LINK = 'K',       // a link was read; the record has its target
    RESOLVED = 'Z',   // realpath was called; the record has its result
    RAN = 'X',        // a program was run, or a library loaded, by its path
    LOADED = 'Y',     // a library was found to be loaded, some time after that happened
    PROGRAM = 'Q',    // a program was looked up on PATH, by this name
    LIBRARY = 'O',    // the dynamic linker looked up a library by this name
    VARIABLE = 'E',   // an environment variable was read
    ARGUMENT = 'G',   // a child got this argument; the record has the working folder
    FACT = 'f',       // the program asked for a fact about the machine, such as "cores"
    CONNECTED = 'N',  // a server was contacted; the record has the calling library and thread
    LISTENED = 'A',   // the program itself serves at this address
    SCANNED = 'n',    // the whole environment was read from /proc, or found with dlsym
    SCANNED_BY = 'd', // this library or program read it from /proc, by a path in its own code
};

enum flag {
    FROM_FD = 1,    // the path is relative to a descriptor, not to the working folder
    CREATED = 2,    // the file did not exist before the call
    EXCLUSIVE = 4,  // the call would have failed if the file had existed
    DENIED = 8,     // access was refused, or the file to remove was already absent
    CREATES = 16,   // the file existed, and the program would otherwise have created it
};

int recording(void);
const char *log_folder(void);
long folder_path(int folder, char *path, size_t room);
const char *find_variable(const char *name);
void note_name(enum event event, const char *name);
void note_variable(const char *name);
void note_exposure(const void *caller);
void note_path(enum event event, int folder, const char *path);
void note_flagged(enum event event, int folder, const char *path, int flags);
void note_access(int folder, const char *path, int mode, long result);
void note_argument(const char *text);
void note_look(int folder, const char *path, long result);
void note_link(enum event event, int folder, const char *path, const char *target, size_t size);
void note_open(int folder, const char *path, int flags, int existed, long result,
               const void *caller);
void note_address(enum event event, const char *address, const char *library);

// programs.c
struct library {
    const char *name;
    const void *start, *end;  // the segment that contains the address
};

struct library library_at(const void *address);
int library_contains(const void *address, const char *constant);
void note_libraries(void);

// proc_environ.c
void note_if_environ(long fd, const void *caller);

// stacks.c
void find_python(void);
enum use { USE_LOOKED, USE_OPENED, USE_LISTED };  // as in ray_ckpt/inputs/inside/necessity.py
void note_stack(enum use use, int folder, const char *path, const void *caller);

// Use these only directly in a hook, where the return address is that of the program's call.
#define CALLER __builtin_return_address(0)
#define NOTE_STACK(use, folder, path) note_stack(use, folder, path, CALLER)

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

static inline uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Continues an FNV-1a hash, which begins as HASH_START.
static inline uint64_t hash_more(uint64_t hash, const void *data, size_t size) {
    for (const unsigned char *byte = data; size--; byte++) hash = (hash ^ *byte) * 0x100000001b3;
    return hash;
}

// Writes `digits` hexadecimal digits, with no final NUL, and returns their end.
static inline char *put_hex(char *at, uint64_t value, int digits) {
    while (digits--) *at++ = "0123456789abcdef"[value >> 4 * digits & 15];
    return at;
}

static inline long raw6(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

// Makes a system call directly, past all hooks. It returns -errno, and leaves errno alone.
#define RAW(...) RAW_(__VA_ARGS__, 0, 0, 0, 0, 0)
#define RAW_(number, a, b, c, d, e, ...) \
    raw6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), 0)

static inline long with_errno(long result) {
    if ((unsigned long)result < -4095ul) return result;
    errno = -result;
    return -1;
}

// Whether the call's path argument points to valid memory, so that we can read it too.
static inline int was_readable(long result) {
    return result >= 0 || (errno != EFAULT && errno != EINVAL && errno != ENOSYS);
}

// The real function behind a hook. All are looked up when the library starts, because dlsym is not
// safe in a signal handler.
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

// Defines a hook. Its C name is hook_NAME, so its types need not match any glibc's declaration.
#define HOOK(type, name, parameters)                    \
    DECLARE_NEXT(name);                                 \
    EXPORT type hook_##name parameters __asm__(#name); \
    type hook_##name parameters

#define NEXT(name) ((__typeof__(&hook_##name))resolve(&next_##name))

// Defines the hook of a function with two arguments that identifies its caller by the return
// address. The hook calls before_NAME, and jumps to the function which that returns. Only assembly
// can guarantee a jump in place of a call.
#define JUMPING_HOOK(name)                              \
    __asm__(".pushsection .text\n"                      \
            ".globl " #name "\n"                        \
            ".type " #name ", @function\n"              \
            #name ":\n"                                 \
            "    .cfi_startproc\n"                      \
            "    endbr64\n"                             \
            "    sub $24, %rsp\n"                       \
            "    .cfi_adjust_cfa_offset 24\n"           \
            "    mov %rdi, (%rsp)\n"                    \
            "    mov %rsi, 8(%rsp)\n"                   \
            "    call before_" #name "\n"               \
            "    mov (%rsp), %rdi\n"                    \
            "    mov 8(%rsp), %rsi\n"                   \
            "    add $24, %rsp\n"                       \
            "    .cfi_adjust_cfa_offset -24\n"          \
            "    jmp *%rax\n"                           \
            "    .cfi_endproc\n"                        \
            ".size " #name ", . - " #name "\n"          \
            ".popsection\n")

// For functions that an allocator may call as it starts, when dlsym, which allocates, is not safe.
// Until this library has started, or if glibc lacks the function, make the system call.
#define NEXT_OR_RAW(name, arguments, ...) \
    (next_##name.function ? NEXT(name) arguments : with_errno(RAW(__VA_ARGS__)))
