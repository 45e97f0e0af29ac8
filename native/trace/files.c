// Hooks for the ways to open, examine and list files. glibc's functions call each other directly,
// past any hook, so every public variant needs a hook of its own.
#include "trace.h"

#include <alloca.h>
#include <dirent.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define EACH_SIZE(define, name) define(name) define(name##64)

#define TAKE_MODE                                              \
    va_list rest;                                              \
    va_start(rest, flags);                                     \
    int needs_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
    int mode = needs_mode ? va_arg(rest, int) : 0;             \
    va_end(rest)

// If a lookup fails and the host has the file, link it in and try again; see temporary.c.
#define RETRIED(folder, path, failure, call)                                          \
    ({                                                                                \
        __auto_type result = call;                                                    \
        result == failure && errno == ENOENT && show_host_file(folder, path) ? call : result; \
    })

// The program must not see the links that temporary.c makes. If a call `stopped` at one, as lstat
// does, repeat it with `path` set to the link's target.
#define PAST_LINK(folder, path, stopped, call)                              \
    ({                                                                      \
        long outcome = call;                                                \
        if ((stopped) && is_link_to_host(folder, path)) {                   \
            const char *host = behind_link(folder, path, alloca(PATH_MAX)); \
            const char *path = host;                                        \
            outcome = call;                                                 \
        }                                                                   \
        outcome;                                                            \
    })

#define OPENED(folder, path, flags, call)                                                     \
    ({                                                                                        \
        int existed = before_open(folder, path, flags);                                       \
        long fd = PAST_LINK(folder, path, outcome < 0 && (errno == ELOOP || errno == EEXIST), \
                            RETRIED(folder, path, -1, call));                                 \
        note_open(folder, path, flags, existed, fd, CALLER);                                  \
        if (fd >= 0) NOTE_STACK(USE_OPENED, folder, path);                                    \
        fd;                                                                                   \
    })

#define OPEN(name)                                                                                \
    HOOK(int, name, (const char *path, int flags, ...)) {                                         \
        TAKE_MODE;                                                                                \
        return OPENED(CWD, path, flags,                                                           \
                      NEXT_OR_RAW(name, (path, flags, mode), SYS_open, path, flags, mode));       \
    }                                                                                             \
    HOOK(int, __##name##_2, (const char *path, int flags)) {                                      \
        return OPENED(CWD, path, flags,                                                           \
                      NEXT_OR_RAW(__##name##_2, (path, flags), SYS_open, path, flags));           \
    }
EACH_SIZE(OPEN, open)

#define OPENAT(name)                                                                            \
    HOOK(int, name, (int at, const char *path, int flags, ...)) {                               \
        TAKE_MODE;                                                                              \
        return OPENED(at, path, flags,                                                          \
                      NEXT_OR_RAW(name, (at, path, flags, mode), SYS_openat, at, path, flags, mode)); \
    }                                                                                           \
    HOOK(int, __##name##_2, (int at, const char *path, int flags)) {                            \
        return OPENED(at, path, flags, NEXT(__##name##_2)(at, path, flags));                    \
    }
EACH_SIZE(OPENAT, openat)

#define CREAT(name)                                                                      \
    HOOK(int, name, (const char *path, int mode)) {                                      \
        return OPENED(CWD, path, O_WRONLY | O_CREAT | O_TRUNC, NEXT(name)(path, mode));  \
    }
EACH_SIZE(CREAT, creat)

static int flags_of(const char *mode) {
    int flags = strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
    flags |= *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0;
    return flags | (strchr(mode, 'x') ? O_EXCL : 0);
}

#define FOPEN(name)                                                                       \
    HOOK(FILE *, name, (const char *path, const char *mode)) {                            \
        int flags = flags_of(mode), existed = before_open(CWD, path, flags);              \
        FILE *stream = RETRIED(CWD, path, NULL, NEXT(name)(path, mode));                  \
        note_open(CWD, path, flags, existed, stream ? fileno_unlocked(stream) : -1, CALLER); \
        if (stream) NOTE_STACK(USE_OPENED, CWD, path);                                    \
        return stream;                                                                    \
    }
EACH_SIZE(FOPEN, fopen)

#define FREOPEN(name)                                                                     \
    HOOK(FILE *, name, (const char *path, const char *mode, FILE *stream)) {              \
        int flags = flags_of(mode), existed = before_open(CWD, path, flags);              \
        show_host_file(CWD, path); /* a failure would close the stream */                 \
        stream = NEXT(name)(path, mode, stream);                                          \
        note_open(CWD, path, flags, existed, stream ? fileno_unlocked(stream) : -1, CALLER); \
        return stream;                                                                    \
    }
EACH_SIZE(FREOPEN, freopen)

static long looked(int folder, const char *path, long result) {
    note_look(folder, path, result);
    return result;
}

// A call that does not follow links, such as lstat, sees the link itself, so log its target.
static long looked_at_link(int folder, const char *path, int follows, long result) {
    char target[1024];
    if (follows || result < 0 || !recording() || !path || !*path) return result;
    long size = PAST_LINK(folder, path, outcome > 0,
                          RAW(SYS_readlinkat, folder, path, target, sizeof target));
    if (size > 0 && (size_t)size < sizeof target) note_link(LINK, folder, path, target, size);
    return result;
}

#define STATTED(folder, path, flags, call)                                                       \
    ({                                                                                           \
        int follows = !((flags) & AT_SYMLINK_NOFOLLOW);                                          \
        long status = PAST_LINK(folder, path, !outcome && !follows, RETRIED(folder, path, -1, call)); \
        if (!status && path && *path) NOTE_STACK(USE_LOOKED, folder, path);                      \
        looked_at_link(folder, path, follows, looked(folder, path, status));                     \
    })
#define FLAGS_OF(number) (number == SYS_lstat ? AT_SYMLINK_NOFOLLOW : 0)

// Programs built before glibc 2.33 call the __x forms.
#define STAT(name, number)                                                                        \
    HOOK(int, name, (const char *path, void *info)) {                                             \
        return STATTED(CWD, path, FLAGS_OF(number), NEXT_OR_RAW(name, (path, info), number, path, info)); \
    }
#define XSTAT(name, number)                                                                     \
    HOOK(int, name, (int version, const char *path, void *info)) {                              \
        return STATTED(CWD, path, FLAGS_OF(number),                                             \
                       NEXT_OR_RAW(name, (version, path, info), number, path, info));           \
    }
STAT(stat, SYS_stat) STAT(stat64, SYS_stat) STAT(lstat, SYS_lstat) STAT(lstat64, SYS_lstat)
XSTAT(__xstat, SYS_stat) XSTAT(__xstat64, SYS_stat)
XSTAT(__lxstat, SYS_lstat) XSTAT(__lxstat64, SYS_lstat)

#define STATAT(name)                                                                             \
    HOOK(int, name, (int at, const char *path, void *info, int flags)) {                         \
        return STATTED(at, path, flags, NEXT_OR_RAW(name, (at, path, info, flags),               \
                                                    SYS_newfstatat, at, path, info, flags));     \
    }
#define XSTATAT(name)                                                                            \
    HOOK(int, name, (int version, int at, const char *path, void *info, int flags)) {            \
        return STATTED(at, path, flags, NEXT_OR_RAW(name, (version, at, path, info, flags),      \
                                                    SYS_newfstatat, at, path, info, flags));     \
    }
EACH_SIZE(STATAT, fstatat)
EACH_SIZE(XSTATAT, __fxstatat)

HOOK(int, statx, (int at, const char *path, int flags, unsigned mask, void *info)) {
    return STATTED(at, path, flags, NEXT_OR_RAW(statx, (at, path, flags, mask, info), SYS_statx, at,
                                                path, flags, mask, info));
}

#define ASKED_FOR(folder, path, mode, call)              \
    ({                                                   \
        long answer = RETRIED(folder, path, -1, call);   \
        note_access(folder, path, mode, answer);         \
        if (!answer) NOTE_STACK(USE_LOOKED, folder, path);        \
        answer;                                          \
    })

#define ACCESS(name)                                                                          \
    HOOK(int, name, (const char *path, int mode)) {                                           \
        return ASKED_FOR(CWD, path, mode, NEXT_OR_RAW(name, (path, mode), SYS_access, path, mode)); \
    }
ACCESS(access) ACCESS(eaccess) ACCESS(euidaccess)

HOOK(int, faccessat, (int at, const char *path, int mode, int flags)) {
    return ASKED_FOR(at, path, mode, NEXT(faccessat)(at, path, mode, flags));
}

// Log before the call, because a relative path starts from the old working folder.
HOOK(int, chdir, (const char *path)) {
    if (RAW(SYS_access, path, F_OK) != -EFAULT) {
        show_host_file(CWD, path);
        note_path(ENTERED, CWD, path);
    }
    return NEXT(chdir)(path);
}

static long followed(int folder, const char *path, const char *target, size_t room, long size) {
    if (size > 0 && (size_t)size < room) note_link(LINK, folder, path, target, size);
    return size < 0 && errno == ENOENT ? looked(folder, path, size) : size;
}

#define READ_LINK(folder, path, call) PAST_LINK(folder, path, outcome > 0, RETRIED(folder, path, -1, call))

HOOK(long, readlink, (const char *path, char *target, size_t room)) {
    long size = READ_LINK(CWD, path,
                          NEXT_OR_RAW(readlink, (path, target, room), SYS_readlink, path, target, room));
    return followed(CWD, path, target, room, size);
}

HOOK(long, readlinkat, (int at, const char *path, char *target, size_t room)) {
    long size = READ_LINK(at, path, NEXT(readlinkat)(at, path, target, room));
    return followed(at, path, target, room, size);
}

static char *resolved(const char *path, char *real) {
    if (!real)
        looked(CWD, path, -1);
    else if (strcmp(path, real))
        note_link(RESOLVED, CWD, path, real, strlen(real));
    return real;
}

// realpath is served by __realpath_chk, because dlsym may return the oldest version of realpath,
// which refuses a null buffer.
HOOK(char *, __realpath_chk, (const char *path, char *real, size_t room)) {
    return resolved(path, NEXT(__realpath_chk)(path, real, room));
}

HOOK(char *, realpath, (const char *path, char *real)) {
    return resolved(path, NEXT(__realpath_chk)(path, real, SIZE_MAX));
}

HOOK(char *, canonicalize_file_name, (const char *path)) {
    return resolved(path, NEXT(canonicalize_file_name)(path));
}

// NVIDIA's compilers list the temporary folder only to delete their own files, so that listing is
// not an input. The same code is in nvcc, ptxas, NVRTC, the driver and whatever embeds one of them,
// so we recognise it by the format with which it names those files.
static int is_compiler_cleanup(const char *path, const void *caller) {
    const char *temporary = find_variable("TMPDIR");
    if (!path || strcmp(path, temporary ? temporary : "/tmp")) return 0;
    return library_contains(caller, "/tmpxft_%08x_%08x");
}

// Log a listing before it happens, so that an entry added meanwhile counts as added afterwards.
static void before_listing(int folder, const char *path) {
    show_host_folder(folder, path);
    note_path(LISTED, folder, path);
}

HOOK(DIR *, opendir, (const char *path)) {
    if (is_compiler_cleanup(path, CALLER)) {
        note_path(CLEANED, CWD, path);
    } else {
        before_listing(CWD, path);
        NOTE_STACK(USE_LISTED, CWD, path);
    }
    return NEXT(opendir)(path);
}

HOOK(DIR *, fdopendir, (int fd)) {
    if (fd >= 0) before_listing(fd, "");
    return NEXT(fdopendir)(fd);
}

#define SCANDIR(name)                                                               \
    HOOK(int, name, (const char *path, void *found, void *filter, void *compare)) { \
        before_listing(CWD, path);                                                  \
        return NEXT(name)(path, found, filter, compare);                            \
    }
EACH_SIZE(SCANDIR, scandir)

// Rust and libuv make some calls through syscall(), and not through glibc's wrappers.
EXPORT long hook_syscall(long number, long a, long b, long c, long d, long e, long f)
    __asm__("syscall");
long hook_syscall(long number, long a, long b, long c, long d, long e, long f) {
    enum { CLONE3 = 435, OPENAT2 = 437, FACCESSAT2 = 439 };  // newer than some headers
#define CALL with_errno(raw6(number, a, b, c, d, e, f))
// The same call, for the macros that may replace `path`.
#define WITH_PATH with_errno(raw6(number, (long)path, b, c, d, e, f))
#define WITH_PATH_AT with_errno(raw6(number, a, (long)path, c, d, e, f))
    int is_first = number == SYS_open || number == SYS_stat || number == SYS_lstat || number == SYS_readlink;
    text path = (text)(is_first ? a : b);
    long result;
    switch (number) {
    case SYS_open:
        return OPENED(CWD, path, b, WITH_PATH);
    case SYS_openat:
        return OPENED(a, path, c, WITH_PATH_AT);
    case OPENAT2:
        if ((result = CALL) >= 0 || errno == ENOENT)
            note_open(a, (text)b, *(uint64_t *)c, 1, result, CALLER);
        return result;
    case SYS_stat: case SYS_lstat:
        return STATTED(CWD, path, FLAGS_OF(number), WITH_PATH);
    case SYS_newfstatat: case SYS_statx:
        return STATTED(a, path, number == SYS_statx ? c : d, WITH_PATH_AT);
    case SYS_access:
        return ASKED_FOR(CWD, (text)a, b, CALL);
    case SYS_faccessat: case FACCESSAT2:
        return ASKED_FOR(a, (text)b, c, CALL);
    case SYS_readlink:
        return followed(CWD, path, (text)b, c, READ_LINK(CWD, path, WITH_PATH));
    case SYS_readlinkat:
        return followed(a, path, (text)c, d, READ_LINK(a, path, WITH_PATH_AT));
    case SYS_getdents: case SYS_getdents64:
        if ((result = CALL) > 0) note_path(LISTED, a, "");
        return result;
    case SYS_rename:
        keep_copy(CWD, (text)b);
        return renamed(CWD, (text)a, CWD, (text)b, CALL);
    case SYS_renameat: case SYS_renameat2:
        keep_copy(c, (text)d);
        return renamed(a, (text)b, c, (text)d, CALL);
    case SYS_fork: case SYS_clone: case CLONE3:
        note_exposure(CALLER);
        break;
    case SYS_sched_getaffinity:
        note_name(FACT, "cores");
    }
    return CALL;
}
