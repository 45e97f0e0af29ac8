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
    // Files in the sandbox's private /dev/shm are never inputs.
    if (log.st_dev == info->st_dev && !strncmp(log_folder(), "/dev/shm/", 9)) return;
    // The copy is named old-INODE-CTIME, with both numbers in hexadecimal.
    char name[600], *end = stpcpy(stpcpy(name, log_folder()), "/old-");
    end = stpcpy(put_hex(end, info->st_ino, 16), "-");
    *put_hex(end, nanoseconds(info->st_ctim), 16) = 0;
    if (!RAW(SYS_access, name, F_OK)) return;
    // Closing any descriptor of a file drops the process's POSIX locks on it, such as SQLite's. So
    // a child with its own descriptor table reads the file, with all signals blocked, while we
    // wait. The child opens the copy too, because a dump must never find a copy open: snapshots do
    // not contain them.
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

// Saves a copy of a file that is about to be opened for writing. Returns 0 if the file is absent,
// and 1 if it exists or these flags make that irrelevant.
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
