// Hooks for starting programs. If a child's environment would not preload this library, the hooks
// add the variables for it, and the child removes them again before its own code runs.
//
// A child inherits the whole environment, so every way to start one calls note_exposure.
#include "trace.h"

#include <string.h>

#define TRACE "RAY_CKPT_TRACE="
#define PRELOAD "LD_PRELOAD="
#define ADDED "RAY_CKPT_TRACE_ADDED="  // its value is the LD_PRELOAD entry to put back, if any

enum { ARGUMENTS = 64, ROOM = 2048 };

static text library = "";

static int starts(text entry, text prefix) {
    return !strncmp(entry, prefix, strlen(prefix));
}

// Runs at start: finds what children must preload, and removes the variables that a parent added.
void hide_added_variables(void) {
    Dl_info self;
    if (dladdr(&library, &self)) library = self.dli_fname;
    // native/entropy comes just before this library in LD_PRELOAD, and a child needs both.
    static char both[ROOM];
    text preloaded = find_variable("LD_PRELOAD"), ours = preloaded ? strstr(preloaded, library) : NULL;
    text entropy = ours ? strstr(preloaded, "/libray_ckpt_entropy.so:") : NULL;
    if (entropy && entropy < ours) {
        while (entropy > preloaded && entropy[-1] != ':' && entropy[-1] != ' ') entropy--;
        size_t size = ours + strlen(library) - entropy;
        if (size < sizeof both) library = memcpy(both, entropy, size);
    }
    char *original = (char *)find_variable("RAY_CKPT_TRACE_ADDED"), **kept = environ;
    if (!original) return;
    for (char **entry = environ; *entry; entry++) {
        if (starts(*entry, PRELOAD) && *original)
            *kept++ = original;
        else if (!starts(*entry, PRELOAD) && !starts(*entry, TRACE) && !starts(*entry, ADDED))
            *kept++ = *entry;
    }
    while (*kept) *kept++ = NULL;  // clear the freed slots, as unsetenv does
}

static size_t count(char *const *env) {
    size_t size = 0;
    while (env && env[size]) size++;
    return size;
}

// Returns `env`, or a `copy` of it that preloads this library. `copy` has room for four more
// entries than `env`, and `texts` for the three new strings.
static char *const *with_library(char *const *env, char **copy, char texts[3][ROOM]) {
    text preload = "";
    size_t size = 0, traced = 0;
    if (!recording() || !*library) return env;
    for (char *const *entry = env; entry && *entry; entry++) {
        if (starts(*entry, PRELOAD))
            preload = *entry;
        else if (starts(*entry, TRACE))
            traced = 1;
        else
            copy[size++] = *entry;
    }
    if (traced && strstr(preload, library)) return env;
    if (strlen(preload) + strlen(library) + sizeof ADDED + sizeof PRELOAD >= ROOM) return env;
    strcpy(stpcpy(texts[0], TRACE), log_folder());
    strcpy(stpcpy(texts[1], ADDED), preload);
    char *end = stpcpy(stpcpy(texts[2], PRELOAD), library);
    if (*preload) strcpy(stpcpy(end, ":"), preload + strlen(PRELOAD));
    for (int at = 0; at < 3; at++) copy[size++] = texts[at];
    copy[size] = NULL;
    return copy;
}

// A program that loads this library also logs itself. This covers static and missing programs.
static void note_program(text name, int on_path, char *const *argv) {
    if (!recording() || !name) return;
    if (on_path && !strchr(name, '/')) {
        note_name(PROGRAM, name);
    } else {
        show_host_file(AT_FDCWD, name);
        note_path(RAN, AT_FDCWD, name);
    }
    for (int at = 1; argv && argv[0] && argv[at] && at < ARGUMENTS; at++) note_argument(argv[at]);
}

#define PREPARE(name, on_path)                       \
    char *copy[count(env) + 4], texts[3][ROOM];      \
    note_program(name, on_path, argv);               \
    env = with_library(env, copy, texts)

#define EXEC(hook, on_path)                                              \
    HOOK(int, hook, (text name, char *const *argv, char *const *env)) {  \
        PREPARE(name, on_path);                                          \
        note_exposure(NULL); /* after vfork, this is the parent's memory */ \
        return NEXT(hook)(name, argv, env);                              \
    }
EXEC(execve, 0)
EXEC(execvpe, 1)

HOOK(int, execv, (text path, char *const *argv)) {
    return hook_execve(path, argv, environ);
}

HOOK(int, execvp, (text name, char *const *argv)) {
    return hook_execvpe(name, argv, environ);
}

// Wraps a call that starts a child. A thread may be saved in the middle of that call, and then
// starts the child in each restored copy. So the exposure is noted after the call too. The child
// does not note it, because another thread may have held the dynamic linker's lock at the fork.
#define STARTING_CHILD(call)                           \
    ({                                                 \
        long parent = RAW(SYS_getpid, 0);              \
        note_exposure(CALLER);                         \
        int result = call;                             \
        if (RAW(SYS_getpid, 0) == parent) note_exposure(CALLER); \
        result;                                        \
    })

HOOK(int, fork, (void)) {
    return STARTING_CHILD(NEXT(fork)());
}

HOOK(int, forkpty, (int *terminal, char *name, void *settings, void *size)) {
    return STARTING_CHILD(NEXT(forkpty)(terminal, name, settings, size));
}

HOOK(int, clone, (void *run, void *stack, int flags, void *data, void *id, void *tls, void *child_id)) {
    return STARTING_CHILD(NEXT(clone)(run, stack, flags, data, id, tls, child_id));
}

DECLARE_NEXT(vfork);

// Notes the exposure here too, because the child may go on to call execl, which has no hook.
__attribute__((used)) void *before_vfork(void) {
    note_exposure(NULL);
    return resolve(&next_vfork);
}

JUMPING_HOOK(vfork);  // the child uses the parent's stack, and would overwrite a hook's frame

#define SPAWN(hook, on_path)                                                                        \
    HOOK(int, hook, (void *pid, text name, void *actions, void *how, char *const *argv, char *const *env)) { \
        PREPARE(name, on_path);                                                                     \
        return STARTING_CHILD(NEXT(hook)(pid, name, actions, how, argv, env));                      \
    }
SPAWN(posix_spawn, 0)
SPAWN(posix_spawnp, 1)

HOOK(int, posix_spawn_file_actions_addchdir_np, (void *actions, text path)) {
    note_path(ENTERED, AT_FDCWD, path);
    return NEXT(posix_spawn_file_actions_addchdir_np)(actions, path);
}

// These start a shell from within glibc, past our hooks. Log the command, as it may name variables.
HOOK(int, system, (text command)) {
    if (recording() && command) note_argument(command);
    note_exposure(CALLER);
    return NEXT(system)(command);
}

HOOK(void *, popen, (text command, text mode)) {
    if (recording() && command) note_argument(command);
    note_exposure(CALLER);
    return NEXT(popen)(command, mode);
}
