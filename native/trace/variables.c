// Hooks for reading environment variables.
#include "trace.h"

#include <string.h>
#include <sys/auxv.h>

static char *logged_getenv(text name) {
    note_variable(name);
    return (char *)find_variable(name);
}

static char *logged_secure_getenv(text name) {
    return getauxval(AT_SECURE) ? NULL : logged_getenv(name);
}

HOOK(char *, getenv, (text name)) {
    return logged_getenv(name);
}

HOOK(char *, secure_getenv, (text name)) {
    return logged_secure_getenv(name);
}

typedef void *find_symbol(void *library, text name);

// The dlsym behind our hook. dlvsym, which has no hook, finds glibc's. That finds the next one,
// which may belong to another preloaded library.
static find_symbol *next_dlsym(void) {
    static find_symbol *next;
    if (!next) {
        find_symbol *of_glibc = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        next = of_glibc(RTLD_NEXT, "dlsym");
    }
    return next;
}

// Like dlsym for getenv or secure_getenv, but gives our function in place of glibc's.
static void *find_getenv(void *library, text name) {
    void *found = next_dlsym()(library, name);
    if (!found || !strstr(library_at(found).name, "/libc.so")) return found;
    return strcmp(name, "getenv") ? logged_secure_getenv : logged_getenv;
}

// A lookup in one library, as in ctypes.CDLL("libc.so.6").getenv, skips preloaded libraries. And
// code that looks up `environ` can read any variable without calling a function.
__attribute__((used)) void *before_dlsym(void *library, text name) {
    if (!strcmp(name, "environ") || !strcmp(name, "_environ") || !strcmp(name, "__environ")) {
        note_name(SCANNED, "a reader of C's environ");
        note_exposure(NULL);
    }
    int is_getenv = !strcmp(name, "getenv") || !strcmp(name, "secure_getenv");
    return is_getenv && library != RTLD_NEXT && library != RTLD_DEFAULT ? find_getenv : next_dlsym();
}

JUMPING_HOOK(dlsym);  // RTLD_NEXT and RTLD_DEFAULT depend on the caller
