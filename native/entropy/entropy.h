// A preloaded library that notes which code in a process asks the kernel for entropy.
//
// The notes stay in the process's own memory, so a fork inherits them and an exec drops them, just
// like the generators that they describe. ray_ckpt/randomness/draws.py reads them from the dump.
#pragma once
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

enum action {
    DREW = 1,          // called getrandom or the like
    OPENED_DEVICE,     // opened /dev/urandom or /dev/random
    SEEDED_LIBC,       // passed entropy to srand or the like
    MARKED_FOR_WIPE,   // `detail` is the address of memory that it marked with MADV_WIPEONFORK
    WATCHES_FORKS,     // `detail` is the address of its handler for the child of a fork
    DREW_IN_CPP,       // called std::random_device
};

// notes.c. `caller` is an address in the code that took the action.
void note(enum action action, const void *caller, uint64_t detail);
void note_draw(enum action action, const void *caller, const void *data, size_t size);
int was_drawn(uint32_t word);

// node.c. If this process is Node.js, make it load our script. Returns whether it is.
int prepare_node(void);

// hooks.c. Looks up the real function behind each hook.
void resolve_hooks(void);
