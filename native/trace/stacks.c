// Saves the Python stack from which a data file was opened or looked at.
//
// ray_ckpt/inputs/inside/necessity.py reads these stacks, to tell a file that initialisation needs
// from one that it would do without. This is in C because extension modules open files too, and
// because no Python code may run in the middle of their calls.
#include "trace.h"

#include <pthread.h>
#include <string.h>
#include <sys/stat.h>

#include "checksum.h"

// Functions of Python's C API. They are null if this program is not Python.
static struct {
    void *(*own_thread)(void);
    void *(*thread_with_gil)(void);
    int (*take_gil)(void);
    void (*release_gil)(int);
    void *(*attribute_of_sys)(const char *);
    int (*disable_gc)(void);
    int (*enable_gc)(void);
    void *(*error)(void);
    void (*clear_error)(void);
    void *(*current_frame)(void);
    void *(*caller_of)(void *);
    void *(*code_of)(void *);
    int (*offset_in)(void *);
    void *(*build)(const char *, ...);
    int (*append)(void *, void *);
    int (*set_item)(void *, void *, void *);
    void (*keep)(void *);
    void (*drop)(void *);
} python;

static struct library interpreter;
static long process;  // our PID; a child of vfork has another, and must not touch Python

static void note_process(void) {
    process = RAW(SYS_getpid, 0);
}

void find_python(void) {
    int lacking = 0;
#define FIND(field, name) lacking |= !(python.field = dlsym(RTLD_DEFAULT, name))
    FIND(own_thread, "PyGILState_GetThisThreadState");
    if (lacking) return;
    FIND(take_gil, "PyGILState_Ensure");
    FIND(release_gil, "PyGILState_Release");
    FIND(attribute_of_sys, "PySys_GetObject");
    FIND(disable_gc, "PyGC_Disable");
    FIND(enable_gc, "PyGC_Enable");
    FIND(error, "PyErr_Occurred");
    FIND(clear_error, "PyErr_Clear");
    FIND(current_frame, "PyEval_GetFrame");
    FIND(caller_of, "PyFrame_GetBack");
    FIND(code_of, "PyFrame_GetCode");
    FIND(offset_in, "PyFrame_GetLasti");
    FIND(build, "Py_BuildValue");
    FIND(append, "PyList_Append");
    FIND(set_item, "PyDict_SetItem");
    FIND(keep, "Py_IncRef");
    FIND(drop, "Py_DecRef");
    python.thread_with_gil = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked");  // since 3.13
    if (!python.thread_with_gil) FIND(thread_with_gil, "_PyThreadState_UncheckedGet");
    if (lacking) return;
    interpreter = library_at(python.current_frame);
    pthread_atfork(NULL, NULL, note_process);
    note_process();
}

// Skip installed software, which is always needed and is most of what a program opens, and the
// log, which Python opens for each event.
static int may_be_data(const char *path) {
    if (!strncmp(path, log_folder(), strlen(log_folder()))) return 0;
    const char *suffix = strrchr(path, '.');
    if (suffix && (!strcmp(suffix, ".py") || !strcmp(suffix, ".pyc"))) return 0;
    return !strstr(path, "-packages/") && !strstr(path, "/lib/python3") &&
           strncmp(path, "/proc/", 6) && strncmp(path, "/sys/", 5);
}

static void append_new(void *list, void *item) {
    if (item) python.append(list, item);
    python.drop(item);
}

// `stacks` is a dict, so that a loop which repeats one use leaves one entry. Otherwise the stacks of
// a server's imports take over 100 MB, which then stay in the snapshot as freed memory.
static void save_stack(void *stacks, enum use use, const char *path, const struct stat *info) {
    void *frames = python.build("[]"), *frame = python.current_frame();
    if (!frames) return;
    unsigned long long digest = 0;  // of the code objects' addresses, which `frames` keeps in use
    python.keep(frame);
    while (frame) {
        void *code = python.code_of(frame);
        int offset = python.offset_in(frame);
        digest = rc_mix(rc_mix(digest + (uintptr_t)code) + offset);
        append_new(frames, python.build("(Ni)", code, offset));
        void *caller = python.caller_of(frame);
        python.drop(frame);
        frame = caller;
    }
    unsigned long long device = info->st_dev, inode = info->st_ino;
    void *key = python.build("(iyKKK)", use, path, device, inode, digest);
    if (key) python.set_item(stacks, key, frames);
    python.drop(key);
    python.drop(frames);
}

void note_stack(enum use use, int folder, const char *path, const void *caller) {
    struct stat info;
    if (!process || !recording() || !path || !may_be_data(path)) return;
    int is_interpreter = interpreter.start <= caller && caller < interpreter.end;
    void *thread = python.own_thread();
    if (!thread || process != RAW(SYS_getpid, 0)) return;
    // An extension that has released the GIL may hold a lock of its own, so taking the GIL here
    // could deadlock.
    if (!is_interpreter && python.thread_with_gil() != thread) return;
    if (RAW(SYS_newfstatat, folder, path, &info, *path ? 0 : AT_EMPTY_PATH)) return;
    if (!S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode)) return;

    int saved = errno, gil = python.take_gil();
    int collects = python.disable_gc();  // a collection would run finalizers
    // An interpreter that is starting has no frame yet, and no sys module either.
    int is_ready = !python.error() && python.current_frame();
    void *stacks = is_ready ? python.attribute_of_sys("_ray_ckpt_stacks") : NULL;
    if (stacks) {
        save_stack(stacks, use, path, &info);
        python.clear_error();
    }
    if (collects) python.enable_gc();
    python.release_gil(gil);
    errno = saved;
}
