// Keeps a copy of a small file before the program changes it. The owner can then tell a file that
// was written again with the same content from one that initialisation read and then altered.
#include "trace.h"

#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LARGEST = 16 << 20 };

static char *put_hex(char *at, uint64_t value) {
    *at++ = '-';
    for (int shift = 60; shift >= 0; shift -= 4) *at++ = "0123456789abcdef"[value >> shift & 15];
    return at;
}

struct job {
    int folder;
    const char *path, *copy;
};

static int read_into_copy(void *argument) {
    const struct job *job = argument;
    long to = RAW(SYS_open, job->copy, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (to < 0) return 0;
    long from = RAW(SYS_openat, job->folder, job->path, O_RDONLY | O_NONBLOCK);
    while (from >= 0 && RAW(SYS_sendfile, to, from, 0, LARGEST) > 0) continue;
    return 0;
}

static void copy(int folder, const char *path, const struct stat *info) {
    struct stat log;
    if (!S_ISREG(info->st_mode) || info->st_size > LARGEST) return;
    if (RAW(SYS_stat, log_folder(), &log)) return;
    if (log.st_dev == info->st_dev && !strncmp(log_folder(), "/dev/shm/", 9)) return;  // private
    char name[600], *end = stpcpy(stpcpy(name, log_folder()), "/old");
    end = put_hex(end, info->st_ino);
    *put_hex(end, info->st_ctim.tv_sec * 1000000000ull + info->st_ctim.tv_nsec) = 0;
    if (!RAW(SYS_access, name, F_OK)) return;
    // Closing a descriptor drops the POSIX locks that its table holds on the file, such as
    // SQLite's. So a child with a table of its own reads it, while we wait. It gets no signal.
    // The child opens the copy too. No snapshot holds the copies, so a dump must not find one open.
    char stack[2048] __attribute__((aligned(16)));
    uint64_t all = -1, mask;
    int saved = errno;
    RAW(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    struct job job = {folder, path, name};
    int child = clone(read_into_copy, stack + sizeof stack, CLONE_VM | CLONE_VFORK, &job);
    if (child > 0) RAW(SYS_wait4, child, 0, __WALL, 0);
    RAW(SYS_rt_sigprocmask, SIG_SETMASK, &mask, 0, sizeof mask);
    errno = saved;
}

void keep_copy(int folder, const char *path) {
    struct stat info;
    if (recording() && !RAW(SYS_newfstatat, folder, path, &info, 0)) copy(folder, path, &info);
}

// Whether the file exists, if that matters for these flags.
int before_open(int folder, const char *path, int flags) {
    struct stat info;
    if (!(flags & (O_ACCMODE | O_CREAT))) return 1;
    int keeps_content = flags & O_CREAT && !(flags & (O_TRUNC | O_EXCL));
    if (!recording() && !keeps_content) return 1;
    long failure = RAW(SYS_newfstatat, folder, path, &info, 0);
    if (failure == -ENOENT) return keeps_content && show_host_file(folder, path);
    if (!failure && recording() && (flags & O_TRUNC || !(flags & O_APPEND))) copy(folder, path, &info);
    return 1;
}
