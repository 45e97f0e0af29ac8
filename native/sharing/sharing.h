/* The sharing library, which is preloaded into an engine that sees a GPU. It records what ties a
 * process to others: its NCCL communicators, and what the allocator library sees it share.
 *
 * Start reading at hooks.c. ray_ckpt/gpu/inside/sharing.py reads the record. */
#ifndef RC_SHARING_H
#define RC_SHARING_H

#include <stdbool.h>

/* The bits of rc_sharing_kinds. ray_ckpt/gpu/ties.py has the same, and names their markers. */
enum kind {
  NCCL_RANKS = 1,    /* it has made a communicator with several ranks */
  SHARED_MEMORY = 2, /* it has offered GPU memory to another process, or mapped another's */
  MULTICAST = 4,     /* it has made or joined a multicast object */
  UNLISTED = 8,      /* it may have a communicator that the record lacks */
};

/* record.c. `maker` is the address of the NCCL function that made the communicator. */
void rc_sharing_record(enum kind kind);
void record_communicator(void *const *out, const void *maker); /* NCCL may set *out later */
void record_settle(bool failed); /* read each `out` that NCCL has set since */
void record_forget(const void *communicator);

#endif
