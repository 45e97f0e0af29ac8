// Looks at thousands of files in one call, which takes Python several times as long.
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

enum { ABSENT, REGULAR, FOLDER, SPECIAL, UNREADABLE };

struct stamp {
    uint64_t type, size, changed, rest;
};

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 32;
}

static uint64_t nanoseconds(struct timespec time) {
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// `paths` holds `count` strings, one after the other. `stamps` starts out as zeros.
__attribute__((visibility("default"))) void rc_stamps(const char *paths, uint64_t count,
                                                      struct stamp *stamps) {
    for (struct stamp *stamp = stamps; stamp < stamps + count; stamp++) {
        const char *path = paths;
        paths += strlen(path) + 1;
        struct stat info;
        if (stat(path, &info)) {
            int absent = errno == ENOENT || errno == ENOTDIR || errno == ENAMETOOLONG;
            stamp->type = absent ? ABSENT : UNREADABLE;
            continue;
        }
        stamp->type = S_ISREG(info.st_mode) ? REGULAR : S_ISDIR(info.st_mode) ? FOLDER : SPECIAL;
        stamp->size = info.st_size;
        stamp->changed = nanoseconds(info.st_ctim);
        // Each container sees its image under another device number. That number is needed only
        // where times are too coarse to tell two file systems apart.
        uint64_t rest = mix(info.st_ctim.tv_nsec ? 0 : info.st_dev, info.st_ino);
        rest = mix(rest, nanoseconds(info.st_mtim));
        while (*path) rest = (rest ^ (unsigned char)*path++) * 0x100000001b3;
        stamp->rest = rest;
    }
}
