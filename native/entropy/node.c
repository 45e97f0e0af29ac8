// Has Node.js load ray_ckpt/randomness/node_random.cjs, which the owner has put beside this library.
//
// NODE_OPTIONS is set here and not in the launch's environment, since start scripts overwrite it.
#include "entropy.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Node's permission model would refuse to read our script, and Node would then exit.
static int restricts_files(const char *options) {
    char words[4096];
    FILE *file = fopen("/proc/self/cmdline", "re");
    if (!file) return 1;
    size_t size = fread(words, 1, sizeof words, file);
    fclose(file);
    return strstr(options, "-permission") || memmem(words, size, "-permission", 11) ||
           strstr(options, "-policy") || memmem(words, size, "-policy", 7);
}

int prepare_node(void) {
    if (!dlsym(RTLD_DEFAULT, "node_module_register")) return 0;
    Dl_info self;
    const char *slash = dladdr(prepare_node, &self) ? strrchr(self.dli_fname, '/') : NULL;
    const char *options = getenv("NODE_OPTIONS");
    char *script, *changed;
    if (!slash || restricts_files(options ? options : "")) return 1;
    int folder_size = slash - self.dli_fname;
    if (asprintf(&script, "%.*s/node_random.cjs", folder_size, self.dli_fname) < 0) return 1;
    if (!access(script, R_OK) &&
        asprintf(&changed, "--require=%s%s%s", script, options ? " " : "", options ? options : "") > 0) {
        setenv("NODE_OPTIONS", changed, 1);
        free(changed);
    }
    free(script);
    return 1;
}
