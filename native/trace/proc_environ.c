// Notices reads of /proc/PID/environ, and lets a restored copy change what that file shows.
#include "trace.h"

#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>

enum { PAGE = 4096, ATTEMPTS = 1000 };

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
    // A caller that lacks the path as a constant, such as Python or cat, was given it by other
    // code. We cannot tell which, so the scan has no known reader.
    if (!library_contains(caller, "/proc/self/environ")) {
        note_name(SCANNED, "a reader of /proc/self/environ");
        return;
    }
    text library = library_at(caller).name;
    note_name(SCANNED_BY, *library ? library : (text)getauxval(AT_EXECFN));
}

static uintptr_t page_end(uintptr_t address) {
    return (address + PAGE - 1) / PAGE * PAGE;
}

// Whether a heap that once reached from `start` to `end` has lost its last page.
static int has_shrunk(uintptr_t start, uintptr_t end) {
    return end > page_end(start) && RAW(SYS_msync, end - PAGE, PAGE, MS_ASYNC) != 0;
}

// Maps a guard page at the end of the heap, and returns its address, or 0 if the heap keeps moving.
//
// The kernel lets the heap grow only to one page before another mapping. So while the guard is
// there, the heap cannot grow, and malloc uses mmap instead. If the heap shrinks, it cannot get its
// last page back, so has_shrunk notices that whatever other threads do afterwards.
static uintptr_t guard_heap(uintptr_t start) {
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uintptr_t end = page_end(RAW(SYS_brk, 0));
        long guard = RAW(SYS_mmap, end, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (guard == (long)end && !has_shrunk(start, end)) return end;
        if (guard > 0) RAW(SYS_munmap, guard, PAGE);
    }
    return 0;
}

// Makes /proc/PID/environ show `size` bytes at `block`. `stat` has the numbers of /proc/self/stat,
// indexed as in proc(5). Returns 0 or an errno. After an error, the process must not be used.
//
// Without privileges, the kernel only lets a process set all its memory bounds at once, including
// the end of the heap. If another thread moved that end after we had read it, the kernel would get
// a wrong one, which would corrupt the heap. A guard page prevents that, or gives the error EAGAIN.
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
    // This is rounded up to a whole page, so a move within the last page does no harm.
    bounds.brk = guard_heap(bounds.start_brk);
    if (!bounds.brk) return EAGAIN;
    long result = RAW(SYS_prctl, PR_SET_MM, PR_SET_MM_MAP, &bounds, sizeof bounds, 0);
    if (has_shrunk(bounds.start_brk, bounds.brk)) result = -EAGAIN;
    RAW(SYS_munmap, bounds.brk, PAGE);
    return -result;
}
