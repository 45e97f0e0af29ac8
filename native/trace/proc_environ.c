// Notices reads of /proc/PID/environ, and lets a restored copy change what that file shows.
#include "trace.h"

#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

// Asks the kernel which file is open, because a relative path or a link may have led to it. Not
// inlined, so that opening other files needs little stack.
__attribute__((noinline)) static int is_environ(int fd) {
    char path[PATH_MAX];
    long size = folder_path(fd, path, sizeof path - 1);
    path[size] = 0;
    return size && strstr(path, "/proc/") && !strcmp(strrchr(path, '/'), "/environ");
}

// Logs a scan if `fd`, which the code at `caller` has just opened, is the environment of a process.
void note_if_environ(long fd, const void *caller) {
    struct stat info;
    if (RAW(SYS_fstat, fd, &info) || info.st_mode != (S_IFREG | S_IRUSR) || info.st_size) return;
    if (!is_environ(fd)) return;
    note_exposure(caller);
    // Code that does not contain the path, such as Python's or cat's, opens it for someone else.
    if (!library_contains(caller, "/proc/self/environ")) {
        note_name(SCANNED, "a reader of /proc/self/environ");
        return;
    }
    text library = library_at(caller).name;
    note_name(SCANNED_BY, *library ? library : (text)getauxval(AT_EXECFN));
}

// Makes /proc/PID/environ show `size` bytes at `block`. `stat` has the numbers of /proc/self/stat,
// indexed as in proc(5). Returns 0 or an errno.
//
// Without privileges, the kernel only lets a process set all its memory bounds at once, including
// the end of the heap. If another thread has moved that end meanwhile, the kernel now has the wrong
// one. The result is then EAGAIN, and the process must not be used.
EXPORT int ray_ckpt_set_proc_environ(const char *block, size_t size, const uint64_t *stat) {
    struct prctl_mm_map bounds = {
        .start_code = stat[26],
        .end_code = stat[27],
        .start_stack = stat[28],
        .start_data = stat[45],
        .end_data = stat[46],
        .start_brk = stat[47],
        .arg_start = stat[48],
        .arg_end = stat[49],
        .env_start = (uintptr_t)block,
        .env_end = (uintptr_t)block + size,
        .exe_fd = -1,
    };
    void *heap_end = sbrk(0);
    bounds.brk = RAW(SYS_brk, 0);
    long result = RAW(SYS_prctl, PR_SET_MM, PR_SET_MM_MAP, &bounds, sizeof bounds, 0);
    return sbrk(0) == heap_end ? -result : EAGAIN;
}
