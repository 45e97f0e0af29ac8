/* What the simulated NCCL and the simulated driver tell each other. */
#include <stdbool.h>
#include <stdint.h>

#define MAX_RANKS 8

/* One process's part in a communicator. The driver refuses checkpoints because of it. */
struct membership {
  struct membership *next;
  int rank, count;
  _Atomic int *states; /* each rank's checkpoint state, in memory that all ranks share */
  bool maps_peers;     /* it has mapped GPU memory of the other ranks */
  bool shares_gpu;     /* two of the ranks are on one GPU */
};

/* A kernel that waits for other processes. `run` does its work, and returns a CUDA status. */
struct collective {
  int (*run)(const struct collective *);
  struct membership *member;
  uint64_t from, to, count;
};

int simulated_join(struct membership *);
int simulated_leave(struct membership *);
int simulated_launch(void *stream, struct collective);
bool simulated_flag_after_restore(const char *name);
