// Makes the host's files visible in the engine's private /dev/shm and temporary folder.
//
// Those folders are private so that copies share nothing by accident. When the engine looks for a
// name there that only the host has, we "show" it: we make a link to the host's file. This goes on
// after recording has ended.
#include "trace.h"

#include <dirent.h>
#include <limits.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>

#define SHM "/dev/shm/"
#define OURS SHM ".ray-ckpt"

// Where the host's temporary folder and /dev/shm are; see sandbox/supervisor/namespaces.py.
static const char *const HOSTS[] = {OURS "/roots/.temporary/", OURS "/roots/.shm/"};

// Each name is shown only once, so that it does not come back after the program deletes it.
static int is_first_time(const char *path) {
    char mark[] = OURS "/shown/0123456789abcdef";
    put_hex(mark + strlen(OURS "/shown/"), hash_more(HASH_START, path, strlen(path)), 16);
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

// A file is shown as a link. A folder is created, so that files added to it stay private.
static int show(const char *path) {
    char host[PATH_MAX + 64];
    struct stat info;
    // PyTorch's compile cache must be in the snapshot, so the host's is not shown.
    if (strstr(path, "/torchinductor_") || !RAW(SYS_lstat, path, &info)) return 0;
    if (!find_on_host(path, host, &info) || !is_first_time(path)) return 0;
    return !(S_ISDIR(info.st_mode) ? RAW(SYS_mkdir, path, 0777) : RAW(SYS_symlink, host, path));
}

// Writes the absolute path to `whole`. Returns whether it is in the private /dev/shm.
static int make_absolute(int folder, const char *path, char *whole) {
    size_t size = *path == '/' ? 0 : folder_path(folder, whole, PATH_MAX - 1);
    if (size) whole[size++] = '/';
    if (size + strnlen(path, PATH_MAX) >= PATH_MAX) return 0;
    strcpy(whole + size, path);
    return !strncmp(whole, SHM, strlen(SHM)) && strncmp(whole, OURS, strlen(OURS));
}

// Resolving a relative path costs a system call, so that is done only during recording.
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

// Shows the host's file at `path`, if there is one. Returns whether to repeat a failed lookup.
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

// Returns the path of the host's file, written to `room`. If that file is gone, removes the link
// and returns `path`.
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

// Shows all entries of the host's folder. Call it before the folder is listed.
void show_host_folder(int folder, const char *path) {
    if (!may_be_private(path)) return;
    show_each_part(folder, path);
    show_entries(folder, !strcmp(path, ".") ? "" : path);
}
