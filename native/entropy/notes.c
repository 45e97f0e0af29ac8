// The table in which the hooks note what they see. Writing to it takes no lock and allocates
// nothing, so a hook is safe in a signal handler or an allocator.
#include "entropy.h"
#include "needle.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

enum { SITES = 512, SAMPLES = 1024, LARGEST_SAMPLE = 32, CODE_SIZE = 16 };

// One place in the code that did one thing, however often.
struct site {
    uint64_t caller;
    uint64_t detail;  // for a draw, its size. All sizes above LARGEST_SAMPLE share one site
    uint32_t action, count;
    unsigned char code[CODE_SIZE];  // the first instructions of a fork handler
};

static struct {
    char marker[16];
    void *address;  // of this table, which tells it from a stray copy of the marker
    uint32_t stopped;  // set in a restored copy, which notes nothing more
    uint32_t is_node, site_count, unused;
    struct site sites[SITES];
    struct needle samples[SITES][SAMPLES];  // the latest draws of each site
} table;

// Find or add a site. Returns NULL if the table is full or stopped.
static struct site *site_for(enum action action, const void *caller, uint64_t detail) {
    if (table.stopped) return NULL;
    uint32_t count = __atomic_load_n(&table.site_count, __ATOMIC_RELAXED);
    for (struct site *site = table.sites; site < table.sites + count && count <= SITES; site++)
        if (site->caller == (uint64_t)caller && site->detail == detail && site->action == action)
            return site;
    if (count > SITES) return NULL;
    uint32_t index = __atomic_fetch_add(&table.site_count, 1, __ATOMIC_RELAXED);
    if (index >= SITES) return NULL;  // the reader sees that the table has overflowed
    table.sites[index] = (struct site){(uint64_t)caller, detail, action, 0, {0}};
    return &table.sites[index];
}

void note(enum action action, const void *caller, uint64_t detail) {
    struct site *site = site_for(action, caller, detail);
    if (site && action == WATCHES_FORKS) {
        size_t rest_of_page = 4096 - detail % 4096;
        memcpy(site->code, (void *)detail, rest_of_page < CODE_SIZE ? rest_of_page : CODE_SIZE);
    }
}

void note_draw(enum action action, const void *caller, const void *data, size_t size) {
    struct site *site = site_for(action, caller, size > LARGEST_SAMPLE ? LARGEST_SAMPLE + 1 : size);
    if (!site) return;
    uint32_t number = __atomic_fetch_add(&site->count, 1, __ATOMIC_RELAXED);
    if (size < sizeof(uint32_t) || size > LARGEST_SAMPLE) return;
    struct needle *sample = &table.samples[site - table.sites][number % SAMPLES];
    memcpy(&sample->first_word, data, sizeof sample->first_word);
    sample->hash = needle_hash(data, size);
    sample->size = size;
}

// Whether the latest draw of some site began with this word.
int was_drawn(uint32_t word) {
    for (uint32_t index = 0; index < table.site_count && index < SITES; index++) {
        uint32_t count = table.sites[index].count;
        struct needle *latest = &table.samples[index][(count - 1) % SAMPLES];
        if (count && latest->size && latest->first_word == word) return 1;
    }
    return 0;
}

__attribute__((constructor)) static void start(void) {
    int saved = errno;
    resolve_hooks();
    memcpy(table.marker, "ray-ckpt entropy", sizeof table.marker);
    table.address = &table;
    table.is_node = prepare_node();
    dlerror();  // some of the names that we looked up are absent
    errno = saved;
}
