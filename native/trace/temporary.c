// An engine has its own /dev/shm and temporary folder, so that copies share nothing by accident.
// What it looks for there and the host has is linked in on demand, also after recording has ended.
#include "trace.h"

#include <dirent.h>
#include <limits.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

#define SHM "/dev/shm/"
#define OURS SHM ".ray-ckpt"

// The host's counterparts of SHM; see sandbox/supervisor/namespaces.py.
static const char *const HOSTS[] = {OURS "/roots/.temporary/", OURS "/roots/.shm/"};

// Each name is shown once, so that it stays away when the program deletes it.
static int is_first_time(const char *path) {
    char mark[] = OURS "/shown/0123456789abcdef";
    uint64_t hash = 0xcbf29ce484222325;
    while (*path) hash = (hash ^ (unsigned char)*path++) * 0x100000001b3;
    for (int at = 0; at < 16; at++) mark[sizeof mark - 2 - at] = "0123456789abcdef"[hash >> 4 * at & 15];
    RAW(SYS_mkdir, OURS "/shown", 0700);
    return !RAW(SYS_mkdir, mark, 0700);
}

static int find_on_host(const char *path, char *host, struct stat *info) {
    for (size_t at = 0; at < sizeof HOSTS / sizeof *HOSTS; at++) {
        strcpy(stpcpy(host, HOSTS[at]), path + strlen(SHM));
        if (!RAW(SYS_stat, host, info)) return 1;
    }
    return 0;
}

// A folder is made anew, so that what the program adds to it stays private.
static int show(const char *path) {
    char host[PATH_MAX + 64];
    struct stat info;
    // torch's compile cache must travel in the snapshot.
    if (strstr(path, "/torchinductor_") || !RAW(SYS_lstat, path, &info)) return 0;
    if (!find_on_host(path, host, &info) || !is_first_time(path)) return 0;
    return !(S_ISDIR(info.st_mode) ? RAW(SYS_mkdir, path, 0777) : RAW(SYS_symlink, host, path));
}

static int make_absolute(int folder, const char *path, char *whole) {
    size_t size = *path == '/' ? 0 : folder_path(folder, whole, PATH_MAX - 1);
    if (size) whole[size++] = '/';
    if (size + strnlen(path, PATH_MAX) >= PATH_MAX) return 0;
    strcpy(whole + size, path);
    return !strncmp(whole, SHM, strlen(SHM)) && strncmp(whole, OURS, strlen(OURS));
}

// A relative path costs a system call, so only initialisation pays for those.
static int may_be_private(const char *path) {
    return path && (*path == '/' ? !strncmp(path, SHM, strlen(SHM)) : recording());
}

__attribute__((noinline)) static int show_each_part(int folder, const char *path) {
    char whole[PATH_MAX];
    int shown = 0;
    if (!make_absolute(folder, path, whole)) return 0;
    for (char *end = whole + strlen(SHM); (end = strchr(end, '/')); *end++ = '/') {
        *end = 0;
        shown |= show(whole);
    }
    return shown | show(whole);
}

// Whether a lookup that failed should be tried again.
int show_host_file(int folder, const char *path) {
    return may_be_private(path) && show_each_part(folder, path);
}

int is_link_to_host(int folder, const char *path) {
    static const char prefix[] = OURS "/roots/.";
    char start[sizeof prefix - 1];
    return may_be_private(path) &&
           RAW(SYS_readlinkat, folder, path, start, sizeof start) == sizeof start &&
           !memcmp(start, prefix, sizeof start);
}

// The host's file, in `room`. If that is gone, the link goes too, and its own path is returned.
const char *behind_link(int folder, const char *path, char room[PATH_MAX]) {
    struct stat info;
    long size = RAW(SYS_readlinkat, folder, path, room, PATH_MAX - 1);
    if (size < 0) return path;
    room[size] = 0;
    if (RAW(SYS_lstat, room, &info) != -ENOENT) return room;
    RAW(SYS_unlinkat, folder, path, 0);
    return path;
}

__attribute__((noinline)) static void show_entries(int folder, const char *path) {
    char whole[PATH_MAX + NAME_MAX + 2], host[PATH_MAX + 64], entries[2048] __attribute__((aligned(8)));
    struct stat info;
    if (!make_absolute(folder, path, whole) || !find_on_host(whole, host, &info)) return;
    long fd = RAW(SYS_open, host, O_RDONLY | O_DIRECTORY | O_CLOEXEC), size;
    char *end = whole + strlen(whole);
    if (end[-1] != '/') *end++ = '/';
    while (fd >= 0 && (size = RAW(SYS_getdents64, fd, entries, sizeof entries)) > 0) {
        for (struct dirent64 *entry = (void *)entries; (char *)entry < entries + size;
             entry = (void *)((char *)entry + entry->d_reclen))
            if (stpcpy(end, entry->d_name) < whole + PATH_MAX) show(whole);
    }
    if (fd >= 0) RAW(SYS_close, fd);
}

// Before a folder is listed.
void show_host_folder(int folder, const char *path) {
    if (!may_be_private(path)) return;
    show_each_part(folder, path);
    show_entries(folder, !strcmp(path, ".") ? "" : path);
}
