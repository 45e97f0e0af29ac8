// Hooks for the ways to make, rename and remove files, other than opening them.
#include "trace.h"

static long note_created(enum event event, int folder, text path, long result) {
    if (result >= 0) note_flagged(event, folder, path, CREATED);
    return result;
}

static long made_folder(int folder, text path, long result) {
    if (result < 0 && errno == EEXIST) note_path(MADE, folder, path);
    return note_created(MADE, folder, path, result);
}

// Log the removal of an absent file too, because a later start that found it would remove it.
static long removed(int folder, text path, long result) {
    if (result >= 0 || errno == ENOENT) note_flagged(REMOVED, folder, path, result < 0 ? DENIED : 0);
    return result;
}

long renamed(int old, text from, int folder, text to, long result) {
    if (result >= 0) {
        note_path(REMOVED, old, from);
        note_path(MOVED, folder, to);
    } else if (errno == ENOENT) {
        note_path(LOOKED, old, from);
    }
    return result;
}

// A hard link is logged as a read of the old name and a write of the new one.
static long hard_linked(int old, text from, int folder, text to, long result) {
    if (result >= 0) note_path(READ, old, from);
    return note_created(WROTE, folder, to, result);
}

// Defines a hook that makes the call, and then passes its result to `note`.
#define AFTER(name, parameters, arguments, note, ...) \
    HOOK(int, name, parameters) { return note(__VA_ARGS__, NEXT(name) arguments); }

AFTER(mkdir, (text path, int mode), (path, mode), made_folder, CWD, path)
AFTER(mkdirat, (int at, text path, int mode), (at, path, mode), made_folder, at, path)
AFTER(mkstemp, (char *path), (path), note_created, WROTE, CWD, path)
AFTER(mkstemp64, (char *path), (path), note_created, WROTE, CWD, path)
AFTER(mkostemp, (char *path, int flags), (path, flags), note_created, WROTE, CWD, path)
AFTER(mkostemp64, (char *path, int flags), (path, flags), note_created, WROTE, CWD, path)
AFTER(mkstemps, (char *path, int suffix), (path, suffix), note_created, WROTE, CWD, path)
AFTER(mkstemps64, (char *path, int suffix), (path, suffix), note_created, WROTE, CWD, path)
AFTER(symlink, (text from, text to), (from, to), note_created, LINKED, CWD, to)
AFTER(symlinkat, (text from, int at, text to), (from, at, to), note_created, LINKED, at, to)
AFTER(link, (text from, text to), (from, to), hard_linked, CWD, from, CWD, to)
AFTER(linkat, (int old, text from, int at, text to, int flags), (old, from, at, to, flags),
      hard_linked, old, from, at, to)
AFTER(rmdir, (text path), (path), removed, CWD, path)

static long note_state(int folder, text path, int flags, long result) {
    if (result >= 0) note_flagged(LOOKED, folder, path, flags);
    return result;
}

// These calls destroy a file's content or change its ctime, so save a copy of the file first.
#define AROUND(name, parameters, folder, path, result) \
    HOOK(int, name, parameters) {                      \
        keep_copy(folder, path);                       \
        return result;                                 \
    }

AROUND(unlink, (text path), CWD, path, removed(CWD, path, NEXT(unlink)(path)))
AROUND(remove, (text path), CWD, path, removed(CWD, path, NEXT(remove)(path)))
AROUND(unlinkat, (int at, text path, int flags), at, path,
       removed(at, path, NEXT(unlinkat)(at, path, flags)))
AROUND(rename, (text from, text to), CWD, to, renamed(CWD, from, CWD, to, NEXT(rename)(from, to)))
AROUND(renameat, (int old, text from, int at, text to), at, to,
       renamed(old, from, at, to, NEXT(renameat)(old, from, at, to)))
AROUND(renameat2, (int old, text from, int at, text to, unsigned flags), at, to,
       renamed(old, from, at, to, NEXT(renameat2)(old, from, at, to, flags)))
AROUND(chmod, (text path, int mode), CWD, path, note_state(CWD, path, 0, NEXT(chmod)(path, mode)))
AROUND(fchmodat, (int at, text path, int mode, int flags), at, path,
       note_state(at, path, 0, NEXT(fchmodat)(at, path, mode, flags)))
// Python's Path.touch creates the file if this call fails, hence CREATES.
AROUND(utimensat, (int at, text path, void *times, int flags), at, path,
       note_state(at, path, CREATES, NEXT(utimensat)(at, path, times, flags)))
