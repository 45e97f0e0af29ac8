// Appends records to $RAY_CKPT_TRACE/log. Recording ends when that folder is gone.
#include "trace.h"

#include <limits.h>
#include <stdint.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

enum { UNKNOWN, ON, FOLDER_GONE, OFF };  // a restored copy finds the folder gone, until it is told to stop
enum { ABSENT, REGULAR, FOLDER, SPECIAL };
// The size of the table of logged records, and the longest tick of the file clock in nanoseconds.
enum { SLOTS = 1 << 15, PROBES = 8, TICK = 10 * 1000 * 1000 };

// Three strings follow each record: the folder at which a relative path starts, the path, and the
// target of a link. HEADER in ray_ckpt/inputs/inside/log.py has the same layout.
struct record {
    uint8_t event, type;
    uint16_t base_size, path_size, target_size;
    uint64_t inode, size, changed, device;
    uint32_t mode, flags;
    uint64_t pid, time;
};

extern struct next __start_hooks[] __attribute__((visibility("hidden")));
extern struct next __stop_hooks[] __attribute__((visibility("hidden")));

static int state;
static int was_exposed;  // see note_exposure
static char folder_name[512], log_path[512], lost_path[512];
static uint64_t seen[SLOTS];  // the hashes of records already logged, to skip repeats

const char *find_variable(const char *name) {
    size_t size = strlen(name);
    for (char **entry = environ; size && entry && *entry; entry++)
        if (!strncmp(*entry, name, size) && (*entry)[size] == '=') return *entry + size + 1;
    return NULL;
}

int recording(void) {
    int now = __atomic_load_n(&state, __ATOMIC_ACQUIRE);
    if (now != UNKNOWN || !environ) return now == ON;
    const char *folder = find_variable("RAY_CKPT_TRACE");
    size_t size = folder ? strlen(folder) : 0;
    now = size && size < sizeof log_path - sizeof "/lost" ? ON : OFF;
    if (now == ON) {
        memcpy(folder_name, folder, size + 1);
        memcpy(mempcpy(log_path, folder, size), "/log", sizeof "/log");
        memcpy(mempcpy(lost_path, folder, size), "/lost", sizeof "/lost");
    }
    __atomic_store_n(&state, now, __ATOMIC_RELEASE);
    return now == ON;
}

// Whether this process is recording, or is a restored copy that has not been told to stop yet.
static int may_note(void) {
    return recording() || __atomic_load_n(&state, __ATOMIC_ACQUIRE) == FOLDER_GONE;
}

const char *log_folder(void) {
    return folder_name;
}

static uint64_t clock_now(clockid_t clock) {
    struct timespec time = {0};
    RAW(SYS_clock_gettime, clock, &time);
    return nanoseconds(time);
}

// The slot in which to remember this hash, or NULL if it is there already.
static uint64_t *slot_for(uint64_t hash) {
    uint64_t *slot = NULL;
    for (int probe = 0; probe < PROBES; probe++) {
        slot = &seen[((hash >> 32) + probe) % SLOTS];
        uint64_t stored = __atomic_load_n(slot, __ATOMIC_RELAXED);
        if (stored == hash) return NULL;
        if (!stored) break;
    }
    return slot;
}

// Marks the log as incomplete, so that the capture fails. mkdir needs no descriptor or free block.
static void report_loss(void) {
    RAW(SYS_mkdir, lost_path, 0700);
}

static void append(struct record *record, const char *base, const char *path, const char *target) {
    struct iovec parts[] = {
        {record, offsetof(struct record, pid)},
        {(void *)base, record->base_size},
        {(void *)path, record->path_size},
        {(void *)target, record->target_size},
    };
    uint64_t hash = HASH_START;
    for (int at = 0; at < 4; at++) hash = hash_more(hash, parts[at].iov_base, parts[at].iov_len);
    uint64_t *slot = slot_for(hash);
    if (!slot) return;
    record->pid = RAW(SYS_getpid, 0);
    record->time = clock_now(CLOCK_REALTIME);
    parts[0].iov_len = sizeof *record;
    long size = sizeof *record + record->base_size + record->path_size + record->target_size;
    long fd = RAW(SYS_open, log_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd == -ENOENT || fd == -EACCES) {  // after a recording, other users cannot enter the run folder
        __atomic_store_n(&state, FOLDER_GONE, __ATOMIC_RELEASE);
        return;
    }
    if (fd < 0 || RAW(SYS_writev, fd, parts, 4) != size) report_loss();
    if (fd >= 0) RAW(SYS_close, fd);
    // The meaning of these events depends on their process and their time, so repeats are logged.
    int is_always_logged = record->event == LISTED || record->event == REMOVED || record->event == CONNECTED;
    if (!is_always_logged) __atomic_store_n(slot, hash, __ATOMIC_RELAXED);
}

// Makes a restored copy log even what its original logged, to show what after_restore() reads.
EXPORT void ray_ckpt_record_afresh(void) {
    memset(seen, 0, sizeof seen);
    if (*folder_name) __atomic_store_n(&state, ON, __ATOMIC_RELEASE);
}

// A restored copy calls this. It may never log again, and so never notice that the folder is gone.
EXPORT void ray_ckpt_stop_recording(void) {
    __atomic_store_n(&state, OFF, __ATOMIC_RELEASE);
}

// Writes the path of a folder's descriptor, or of the working folder, with no final NUL. Returns
// its length, or 0 if it has no absolute path.
long folder_path(int folder, char *path, size_t room) {
    char link[32] = "/proc/self/fd/", *end = link + strlen(link);
    long size;
    if (folder == AT_FDCWD) {
        size = RAW(SYS_getcwd, path, room) - 1;
    } else {
        for (int rest = folder; rest > 9; rest /= 10) end++;
        for (int rest = folder; *end != '/'; rest /= 10) *end-- = '0' + rest % 10;
        size = RAW(SYS_readlink, link, path, room);
    }
    return size > 0 && path[0] == '/' ? size : 0;
}

// Not inlined, so that logging an absolute path needs little stack.
__attribute__((noinline)) static void append_relative(struct record *record, int folder,
                                                      const char *path, const char *target) {
    char base[PATH_MAX];
    record->base_size = folder_path(folder, base, sizeof base);
    record->flags |= folder == AT_FDCWD ? 0 : FROM_FD;
    if (record->base_size) append(record, base, path, target);
}

static void stamp(struct record *record, int folder, const char *path) {
    struct stat info = {0};
    if (RAW(SYS_newfstatat, folder, path, &info, *path ? 0 : AT_EMPTY_PATH)) return;
    record->type = S_ISREG(info.st_mode) ? REGULAR : S_ISDIR(info.st_mode) ? FOLDER : SPECIAL;
    record->inode = info.st_ino;
    record->device = info.st_dev;
    if (record->event != ASKED) record->mode = info.st_mode;
    record->size = info.st_size;
    record->changed = nanoseconds(info.st_ctim);
}

static int is_never_logged(const char *path) {
    return !strncmp(path, "/proc/", 6) || !strncmp(path, "/sys/", 5) || !strcmp(path, log_path);
}

static void note(struct record record, int folder, const char *path, int fd, const char *target) {
    if (!recording() || !path || is_never_logged(path)) return;
    enum event event = record.event;
    size_t size = strnlen(path, PATH_MAX);
    if (size == PATH_MAX || (!size && event != LISTED)) return;
    record.path_size = size;
    if (event != MISSED) stamp(&record, fd < 0 ? folder : fd, fd < 0 ? path : "");
    // A second write within one clock tick may leave ctime unchanged. So if the file has just
    // changed, wait for the tick to pass before the program reads it. Any later write then shows.
    if (event == READ && record.type == REGULAR && strncmp(path, "/dev/shm/tmp/", 13) &&
        record.changed - clock_now(CLOCK_REALTIME_COARSE) < TICK) {
        RAW(SYS_nanosleep, &(struct timespec){.tv_nsec = TICK});
        stamp(&record, fd < 0 ? folder : fd, fd < 0 ? path : "");
    }
    if (*path == '/')
        append(&record, "", path, target);
    else
        append_relative(&record, folder, path, target);
}

void note_flagged(enum event event, int folder, const char *path, int flags) {
    note((struct record){.event = event, .flags = flags}, folder, path, -1, "");
}

void note_path(enum event event, int folder, const char *path) {
    note_flagged(event, folder, path, 0);
}

void note_access(int folder, const char *path, int mode, long result) {
    note_look(folder, path, result);
    if (!mode || (result < 0 && errno != EACCES && errno != EROFS)) return;
    struct record record = {.event = ASKED, .mode = mode, .flags = result < 0 ? DENIED : 0};
    note(record, folder, path, -1, "");
}

void note_argument(const char *text) {
    struct record record = {.event = ARGUMENT, .path_size = strnlen(text, PATH_MAX)};
    append_relative(&record, AT_FDCWD, text, "");
}

// A failed lookup is logged as MISSED without another stat, as the file may have appeared since.
void note_look(int folder, const char *path, long result) {
    if (was_readable(result))
        note_path(result < 0 && errno == ENOENT ? MISSED : LOOKED, folder, path);
}

void note_link(enum event event, int folder, const char *path, const char *target, size_t size) {
    if (size < PATH_MAX)
        note((struct record){.event = event, .target_size = size}, folder, path, -1, target);
}

void note_open(int folder, const char *path, int flags, int existed, long result,
               const void *caller) {
    if (result >= 0 && may_note()) note_if_environ(result, caller);
    if (!recording() || !was_readable(result) || (flags & O_TMPFILE) == O_TMPFILE) return;
    int mode = flags & O_ACCMODE, exclusive = flags & O_CREAT && flags & O_EXCL;
    if (result < 0) {
        if (errno == EACCES)
            note_access(folder, path, mode == O_RDONLY ? R_OK : W_OK, result);
        else if (errno == EEXIST || !(flags & O_CREAT))
            note_look(folder, path, result);
        return;
    }
    struct record record = {.event = mode == O_WRONLY ? APPENDED : mode == O_RDWR ? UPDATED : READ};
    if (exclusive || flags & O_TRUNC) record.event = WROTE;
    if (!existed && record.event == READ) record.event = UPDATED;
    record.flags = !existed ? CREATED : flags & O_CREAT ? CREATES : 0;
    // Code that makes temporary files adds O_NOFOLLOW. It just tries another name if one is taken,
    // so it does not depend on the file's absence.
    if (exclusive && !(flags & O_NOFOLLOW)) record.flags |= EXCLUSIVE;
    note(record, folder, path, result, "");
}

void note_name(enum event event, const char *name) {
    if (!recording() || !name) return;
    struct record record = {.event = event, .path_size = strnlen(name, PATH_MAX)};
    append(&record, "", name, "");
}

// A restored copy runs for a moment with the variables of the capture, and has no log. So its
// reads are remembered in the table of hashes, for ray_ckpt_was_read.
void note_variable(const char *name) {
    note_name(VARIABLE, name);
    if (__atomic_load_n(&state, __ATOMIC_ACQUIRE) != FOLDER_GONE) return;
    uint64_t hash = hash_more(HASH_START, name, strlen(name)), *slot = slot_for(hash);
    if (slot) __atomic_store_n(slot, hash, __ATOMIC_SEQ_CST);
}

// Whether getenv was asked for this variable after the log's folder had gone.
EXPORT int ray_ckpt_was_read(const char *name) {
    return !slot_for(hash_more(HASH_START, name, strlen(name)));
}

// NVIDIA's driver sets itself up again during a restore, and may run nvidia-modprobe for that.
static int is_gpu_driver(const void *code) {
    const char *library = library_at(code).name;
    return strstr(library, "/libcuda.so") || strstr(library, "/libnvidia-");
}

// Call this where the whole environment is exposed to code whose reads we cannot see, such as a new
// child process. A restored copy that still has the variables of the capture remembers that.
// `caller` is the address of the code that did so, or NULL if it is not known.
void note_exposure(const void *caller) {
    if (!may_note() || RAW(SYS_access, folder_name, F_OK) != -ENOENT) return;
    if (!caller || !is_gpu_driver(caller)) __atomic_store_n(&was_exposed, 1, __ATOMIC_SEQ_CST);
}

// Whether the whole environment was exposed after the log's folder had gone.
EXPORT int ray_ckpt_was_exposed(void) {
    return __atomic_load_n(&was_exposed, __ATOMIC_SEQ_CST);
}

void note_address(enum event event, const char *address, const char *library) {
    struct record record = {.event = event, .inode = RAW(SYS_gettid, 0)};
    record.path_size = strlen(address);
    record.target_size = strlen(library);
    append(&record, "", address, library);
}

__attribute__((constructor)) static void start(void) {
    int saved = errno;
    for (struct next *next = __start_hooks; next < __stop_hooks; next++) resolve(next);
    if (recording()) find_python();
    dlerror();  // clear the errors for functions that this glibc lacks
    if (recording()) {
        note_name(BEGAN, "");
        note_path(RAN, AT_FDCWD, (const char *)getauxval(AT_EXECFN));
        note_libraries();
    }
    hide_added_variables();
    errno = saved;
}
