// Hooks for the ways to open, examine, list and create files. glibc does not call its own
// exported functions, so each way in needs one.
#include "trace.h"

#include <dirent.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define CWD AT_FDCWD
#define EACH_SIZE(define, name) define(name) define(name##64)

#define TAKE_MODE                                              \
    va_list rest;                                              \
    va_start(rest, flags);                                     \
    int needs_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
    int mode = needs_mode ? va_arg(rest, int) : 0;             \
    va_end(rest)

static int opened(int folder, const char *path, int flags, long result) {
    note_open(folder, path, flags, result);
    return result;
}

#define OPEN(name)                                                                        \
    HOOK(int, name, (const char *path, int flags, ...)) {                                 \
        TAKE_MODE;                                                                        \
        return opened(CWD, path, flags,                                                   \
                      NEXT_OR_RAW(name, (path, flags, mode), SYS_open, path, flags, mode)); \
    }                                                                                     \
    HOOK(int, __##name##_2, (const char *path, int flags)) {                              \
        return opened(CWD, path, flags,                                                   \
                      NEXT_OR_RAW(__##name##_2, (path, flags), SYS_open, path, flags));   \
    }
EACH_SIZE(OPEN, open)

#define OPENAT(name)                                                                            \
    HOOK(int, name, (int at, const char *path, int flags, ...)) {                               \
        TAKE_MODE;                                                                              \
        return opened(at, path, flags,                                                          \
                      NEXT_OR_RAW(name, (at, path, flags, mode), SYS_openat, at, path, flags, mode)); \
    }                                                                                           \
    HOOK(int, __##name##_2, (int at, const char *path, int flags)) {                            \
        return opened(at, path, flags, NEXT(__##name##_2)(at, path, flags));                    \
    }
EACH_SIZE(OPENAT, openat)

static FILE *streamed(const char *path, const char *mode, FILE *stream) {
    int flags = strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
    flags |= *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT : 0;
    note_open(CWD, path, flags, stream ? fileno_unlocked(stream) : -1);
    return stream;
}

#define FOPEN(name)                                           \
    HOOK(FILE *, name, (const char *path, const char *mode)) { \
        return streamed(path, mode, NEXT(name)(path, mode));  \
    }
EACH_SIZE(FOPEN, fopen)

#define FREOPEN(name)                                                        \
    HOOK(FILE *, name, (const char *path, const char *mode, FILE *stream)) { \
        return streamed(path, mode, NEXT(name)(path, mode, stream));         \
    }
EACH_SIZE(FREOPEN, freopen)

static long looked(int folder, const char *path, long result) {
    note_look(folder, path, result);
    return result;
}

// Programs built before glibc 2.33 call the __x forms.
#define STAT(name, number)                                                              \
    HOOK(int, name, (const char *path, void *info)) {                                   \
        return looked(CWD, path, NEXT_OR_RAW(name, (path, info), number, path, info));  \
    }
#define XSTAT(name, number)                                                                     \
    HOOK(int, name, (int version, const char *path, void *info)) {                              \
        return looked(CWD, path, NEXT_OR_RAW(name, (version, path, info), number, path, info)); \
    }
STAT(stat, SYS_stat) STAT(stat64, SYS_stat) STAT(lstat, SYS_lstat) STAT(lstat64, SYS_lstat)
XSTAT(__xstat, SYS_stat) XSTAT(__xstat64, SYS_stat)
XSTAT(__lxstat, SYS_lstat) XSTAT(__lxstat64, SYS_lstat)

#define STATAT(name)                                                                         \
    HOOK(int, name, (int at, const char *path, void *info, int flags)) {                     \
        return looked(at, path, NEXT_OR_RAW(name, (at, path, info, flags), SYS_newfstatat,   \
                                            at, path, info, flags));                         \
    }
#define XSTATAT(name)                                                                        \
    HOOK(int, name, (int version, int at, const char *path, void *info, int flags)) {        \
        return looked(at, path, NEXT_OR_RAW(name, (version, at, path, info, flags),          \
                                            SYS_newfstatat, at, path, info, flags));         \
    }
EACH_SIZE(STATAT, fstatat)
EACH_SIZE(XSTATAT, __fxstatat)

HOOK(int, statx, (int at, const char *path, int flags, unsigned mask, void *info)) {
    return looked(at, path, NEXT_OR_RAW(statx, (at, path, flags, mask, info), SYS_statx, at, path,
                                        flags, mask, info));
}

#define ACCESS(name)                                                                       \
    HOOK(int, name, (const char *path, int mode)) {                                        \
        return looked(CWD, path, NEXT_OR_RAW(name, (path, mode), SYS_access, path, mode)); \
    }
ACCESS(access) ACCESS(eaccess) ACCESS(euidaccess)

HOOK(int, faccessat, (int at, const char *path, int mode, int flags)) {
    return looked(at, path, NEXT(faccessat)(at, path, mode, flags));
}

static long followed(int folder, const char *path, const char *target, size_t room, long size) {
    if (size > 0 && (size_t)size < room) note_link(LINK, folder, path, target, size);
    return size < 0 && errno == ENOENT ? looked(folder, path, size) : size;
}

HOOK(long, readlink, (const char *path, char *target, size_t room)) {
    long size = NEXT_OR_RAW(readlink, (path, target, room), SYS_readlink, path, target, room);
    return followed(CWD, path, target, room, size);
}

HOOK(long, readlinkat, (int at, const char *path, char *target, size_t room)) {
    return followed(at, path, target, room, NEXT(readlinkat)(at, path, target, room));
}

static char *resolved(const char *path, char *real) {
    if (!real)
        looked(CWD, path, -1);
    else if (strcmp(path, real))
        note_link(RESOLVED, CWD, path, real, strlen(real));
    return real;
}

// Through this one, since dlsym may return the oldest realpath, which refuses a null buffer.
HOOK(char *, __realpath_chk, (const char *path, char *real, size_t room)) {
    return resolved(path, NEXT(__realpath_chk)(path, real, room));
}

HOOK(char *, realpath, (const char *path, char *real)) {
    return resolved(path, NEXT(__realpath_chk)(path, real, SIZE_MAX));
}

HOOK(char *, canonicalize_file_name, (const char *path)) {
    return resolved(path, NEXT(canonicalize_file_name)(path));
}

// Listings are noted first, so that an entry added meanwhile counts as later.
HOOK(DIR *, opendir, (const char *path)) {
    note_path(LISTED, CWD, path);
    return NEXT(opendir)(path);
}

HOOK(DIR *, fdopendir, (int fd)) {
    if (fd >= 0) note_path(LISTED, fd, "");
    return NEXT(fdopendir)(fd);
}

#define SCANDIR(name)                                                               \
    HOOK(int, name, (const char *path, void *found, void *filter, void *compare)) { \
        note_path(LISTED, CWD, path);                                               \
        return NEXT(name)(path, found, filter, compare);                            \
    }
EACH_SIZE(SCANDIR, scandir)

static long made(enum event event, int folder, const char *path, long result) {
    if (result >= 0) note_path(event, folder, path);
    return result;
}

#define MAKER(name, event, folder, path, parameters, arguments) \
    HOOK(int, name, parameters) { return made(event, folder, path, NEXT(name) arguments); }

typedef const char *text;
MAKER(creat, WROTE, CWD, path, (text path, int mode), (path, mode))
MAKER(creat64, WROTE, CWD, path, (text path, int mode), (path, mode))
MAKER(mkdir, WROTE, CWD, path, (text path, int mode), (path, mode))
MAKER(mkdirat, WROTE, at, path, (int at, text path, int mode), (at, path, mode))
MAKER(mkstemp, WROTE, CWD, path, (char *path), (path))
MAKER(mkstemp64, WROTE, CWD, path, (char *path), (path))
MAKER(mkostemp, WROTE, CWD, path, (char *path, int flags), (path, flags))
MAKER(mkostemp64, WROTE, CWD, path, (char *path, int flags), (path, flags))
MAKER(mkstemps, WROTE, CWD, path, (char *path, int suffix), (path, suffix))
MAKER(mkstemps64, WROTE, CWD, path, (char *path, int suffix), (path, suffix))
MAKER(rename, MOVED, CWD, to, (text from, text to), (from, to))
MAKER(renameat, MOVED, at, to, (int old, text from, int at, text to), (old, from, at, to))
MAKER(renameat2, MOVED, at, to, (int old, text from, int at, text to, unsigned flags),
      (old, from, at, to, flags))

// A new link is not new content: what is read through it is an input like any other.
MAKER(link, LINKED, CWD, to, (text from, text to), (from, to))
MAKER(linkat, LINKED, at, to, (int old, text from, int at, text to, int flags),
      (old, from, at, to, flags))
MAKER(symlink, LINKED, CWD, to, (text from, text to), (from, to))
MAKER(symlinkat, LINKED, at, to, (text from, int at, text to), (from, at, to))

// Rust and libuv make some calls this way.
EXPORT long hook_syscall(long number, long a, long b, long c, long d, long e, long f)
    __asm__("syscall");
long hook_syscall(long number, long a, long b, long c, long d, long e, long f) {
    enum { OPENAT2 = 437, FACCESSAT2 = 439 };  // newer than some headers
    long result = with_errno(raw6(number, a, b, c, d, e, f));
    switch (number) {
    case SYS_open:
        note_open(CWD, (text)a, b, result);
        break;
    case SYS_openat:
        note_open(a, (text)b, c, result);
        break;
    case OPENAT2:
        if (result >= 0 || errno == ENOENT) note_open(a, (text)b, *(uint64_t *)c, result);
        break;
    case SYS_stat: case SYS_lstat: case SYS_access:
        if (result >= 0 || errno == ENOENT) looked(CWD, (text)a, result);
        break;
    case SYS_newfstatat: case SYS_statx: case SYS_faccessat: case FACCESSAT2:
        if (result >= 0 || errno == ENOENT) looked(a, (text)b, result);
        break;
    case SYS_readlink:
        return followed(CWD, (text)a, (text)b, c, result);
    case SYS_readlinkat:
        return followed(a, (text)b, (text)c, d, result);
    case SYS_getdents: case SYS_getdents64:
        if (result > 0) note_path(LISTED, a, "");
        break;
    case SYS_rename:
        return made(MOVED, CWD, (text)b, result);
    case SYS_renameat: case SYS_renameat2:
        return made(MOVED, c, (text)d, result);
    }
    return result;
}
