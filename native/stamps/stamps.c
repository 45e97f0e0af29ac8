// Stats thousands of files in one call, several times faster than Python can. The result for each
// is a "stamp", which changes whenever the file's content does. See ray_ckpt/inputs/digests.py.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ABSENT, REGULAR, FOLDER, SPECIAL, UNREADABLE };
enum { THREADS = 4, PATHS_FOR_A_THREAD = 500 };

struct stamp {
    uint64_t type, size, changed, rest;  // `changed` is ctime; `rest` hashes inode, mtime and path
};

// The paths that one thread handles.
struct share {
    const char *paths;
    struct stamp *stamps;
    uint64_t count;
};

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static uint64_t nanoseconds(struct statx_timestamp time) {
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Other files below a folder named `lib`, as in /var/lib, may be data.
static int is_installed_library(const char *path) {
    if (!strstr(path, "/lib/")) return 0;
    const char *name = strrchr(path, '/'), *suffix = strrchr(name, '.');
    return strstr(path, "/lib/python3") || strstr(name, ".so.") || (suffix && !strcmp(suffix, ".so"));
}

// Stamp the file at `path`, which can also be reached as `name` from the descriptor `folder`.
static void stat_one(struct stamp *stamp, const char *path, int folder, const char *name) {
    struct statx info;
    // An NFS client answers a stat from its cache for up to a minute, so force it to ask the
    // server. Installed packages are excepted, because asking about all their files is too slow.
    int freshness = is_installed_library(path) ? AT_STATX_SYNC_AS_STAT : AT_STATX_FORCE_SYNC;
    if (statx(folder, name, freshness, STATX_BASIC_STATS, &info)) {
        int absent = errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG;
        stamp->type = absent ? ABSENT : UNREADABLE;
        return;
    }
    stamp->type = S_ISREG(info.stx_mode) ? REGULAR : S_ISDIR(info.stx_mode) ? FOLDER : SPECIAL;
    stamp->size = info.stx_size;
    stamp->changed = nanoseconds(info.stx_ctime);
    // Each container sees its image's files under another device number, so leave that out, unless
    // the times are too coarse to tell two file systems apart.
    uint64_t device = (uint64_t)info.stx_dev_major << 32 | info.stx_dev_minor;
    uint64_t rest = mix(info.stx_ctime.tv_nsec ? 0 : device, info.stx_ino);
    rest = mix(rest, nanoseconds(info.stx_mtime));
    while (*path) rest = (rest ^ (unsigned char)*path++) * 0x100000001b3;
    stamp->rest = rest;
}

// Most of the time goes into walking long paths, so nearby files are reached through one open
// descriptor of their folder.
static void *stamp_share(void *argument) {
    struct share *share = argument;
    char opened[PATH_MAX];
    size_t size = 0;
    int folder = -1;
    const char *path = share->paths;
    for (uint64_t at = 0; at < share->count; at++) {
        const char *next = path + strlen(path) + 1, *slash = strrchr(path, '/');
        size_t parent = slash ? slash + 1 - path : 0;
        int within = folder >= 0 && !strncmp(path, opened, size) && parent - size < 32;
        if (!within && parent && parent < PATH_MAX && at + 1 < share->count &&
            !strncmp(path, next, parent)) {
            if (folder >= 0) close(folder);
            size = parent;
            *(char *)mempcpy(opened, path, size) = 0;
            folder = open(opened, O_PATH | O_DIRECTORY | O_CLOEXEC);
            within = folder >= 0;
        }
        within = within && path[size] && path[size] != '/';
        stat_one(&share->stamps[at], path, within ? folder : AT_FDCWD, within ? path + size : path);
        path = next;
    }
    if (folder >= 0) close(folder);
    return NULL;
}

// `paths` contains `count` strings, one after the other. `stamps` must start out as zeros.
__attribute__((visibility("default"))) void rc_stamps(const char *paths, uint64_t count,
                                                      struct stamp *stamps) {
    struct share shares[THREADS];
    pthread_t threads[THREADS];
    int started[THREADS];
    uint64_t each = count / THREADS + PATHS_FOR_A_THREAD;
    for (int at = 0; at < THREADS; at++) {
        struct share *share = &shares[at];
        *share = (struct share){paths, stamps, count < each ? count : each};
        for (uint64_t left = share->count; left; left--) paths += strlen(paths) + 1;
        stamps += share->count;
        count -= share->count;
        started[at] = count && !pthread_create(&threads[at], NULL, stamp_share, share);
        if (!started[at]) stamp_share(share);
    }
    for (int at = 0; at < THREADS; at++)
        if (started[at]) pthread_join(threads[at], NULL);
}
