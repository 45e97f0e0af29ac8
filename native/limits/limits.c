// A library that is preloaded into CRIU, so that it can dump the processes of another user.
//
// CRIU reads a process's resource limits with prlimit. For another user's process, such as a worker
// of nginx, the kernel allows that only with CAP_SYS_RESOURCE, which containers lack by default.
// Anyone may read the same numbers in /proc/PID/limits, so a refused call is answered from there.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

enum { NAME_WIDTH = 26 };  // of the table's first column, whose names contain spaces

static uint64_t number(const char *word) {
    return *word == 'u' ? UINT64_MAX : strtoull(word, NULL, 10);  // "unlimited"
}

// Writes the soft and the hard limit. The table has a heading, and then a row for each kind.
static int read_limit(int pid, int kind, uint64_t limit[2]) {
    char path[32], row[256] = "", soft[32], hard[32];
    snprintf(path, sizeof path, "/proc/%d/limits", pid);
    FILE *table = fopen(path, "re");
    if (!table) return 0;
    int rows = 0;
    while (rows < kind + 2 && fgets(row, sizeof row, table)) rows++;
    fclose(table);
    if (rows < kind + 2 || sscanf(row + NAME_WIDTH, "%31s %31s", soft, hard) != 2) return 0;
    limit[0] = number(soft);
    limit[1] = number(hard);
    return 1;
}

// CRIU makes the call through syscall(), and not through glibc's prlimit().
__attribute__((visibility("default"))) long hook_syscall(long call, long a, long b, long c, long d,
                                                         long e, long f) __asm__("syscall");
long hook_syscall(long call, long a, long b, long c, long d, long e, long f) {
    static long (*next)(long, ...);
    if (!next) next = dlsym(RTLD_NEXT, "syscall");
    long result = next(call, a, b, c, d, e, f);
    if (call != SYS_prlimit64 || result == 0 || errno != EPERM || c || !d) return result;
    if (read_limit(a, b, (uint64_t *)d)) return 0;
    errno = EPERM;
    return result;
}
