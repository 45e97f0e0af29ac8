/* What the driver knows of several ranks: their communicators, multicast objects, and the kernels
 * that wait for other processes. Such a kernel can also be captured in a graph. */
#include "simulated.h"

#define MAX_NODES 16

static struct membership *memberships;

static struct graph {
  void *stream;
  int count;
  struct collective nodes[MAX_NODES];
} *capturing;

EXPORT int simulated_join(struct membership *member) {
  ENTER(true);
  member->next = memberships;
  memberships = member;
  return 0;
}

EXPORT int simulated_leave(struct membership *member) {
  ENTER(false);
  struct membership **link = &memberships;
  while (*link != member) link = &(*link)->next;
  *link = member->next;
  member->states[member->rank] = NOT_A_RANK;
  return 0;
}

EXPORT bool simulated_flag_after_restore(const char *name) {
  return process.was_restored && flag(name);
}

bool maps_peers(void) {
  for (struct membership *member = memberships; member; member = member->next)
    if (member->maps_peers) return true;
  return false;
}

bool another_rank_is(int state) {
  for (struct membership *member = memberships; member; member = member->next)
    for (int rank = 0; rank < member->count; rank++)
      if (rank != member->rank && member->states[rank] == state) return true;
  return false;
}

void tell_ranks_our_state(void) {
  for (struct membership *member = memberships; member; member = member->next)
    member->states[member->rank] = process.state;
}

static int begin_kernel(const struct collective *kernel) {
  ENTER(true);
  if (process.was_restored && kernel->member->shares_gpu) { /* a real GPU reports Xid 109 */
    note("fault");
    return LAUNCH_FAILED;
  }
  process.waiting_kernels++;
  return 0;
}

/* Unlike other work, a collective runs at once, in the calling thread and without our lock. */
static int run(void *stream, const struct collective *kernel) {
  int status = cuStreamSynchronize(stream) ?: begin_kernel(kernel);
  if (status) return status;
  status = kernel->run(kernel);
  process.waiting_kernels--;
  return status;
}

EXPORT int simulated_launch(void *stream, struct collective kernel) {
  if (!capturing || capturing->stream != stream) return run(stream, &kernel);
  REQUIRE(capturing->count < MAX_NODES, OUT_OF_MEMORY);
  capturing->nodes[capturing->count++] = kernel;
  return 0;
}

EXPORT int cuStreamBeginCapture_v2(void *stream, int mode) {
  ENTER(true);
  REQUIRE(stream, CAPTURE_UNSUPPORTED);
  REQUIRE(mode >= 0 && mode <= 2, INVALID_VALUE);
  REQUIRE(!capturing, ILLEGAL_STATE);
  capturing = calloc(1, sizeof *capturing);
  capturing->stream = stream;
  return 0;
}

EXPORT int cuStreamEndCapture(void *stream, struct graph **graph) {
  ENTER(true);
  REQUIRE(capturing && capturing->stream == stream, ILLEGAL_STATE);
  *graph = capturing;
  capturing = NULL;
  return 0;
}

EXPORT int cuGraphInstantiateWithFlags(struct graph **executable, struct graph *graph,
                                       uint64_t flags) {
  ENTER(true);
  REQUIRE(graph && !flags, INVALID_VALUE);
  *executable = graph;
  return 0;
}

EXPORT int cuGraphLaunch(struct graph *graph, void *stream) {
  int status = 0;
  for (int node = 0; node < graph->count && !status; node++)
    status = run(stream, &graph->nodes[node]);
  return status;
}

/* The object has no memory here. It only prevents checkpoints, until cuMemRelease. */
EXPORT int cuMulticastCreate(struct memory **handle, const unsigned *device_count) {
  ENTER(false);
  REQUIRE(process.host.links == NVSWITCH, NOT_SUPPORTED);
  REQUIRE(*device_count > 1, INVALID_VALUE);
  *handle = malloc(sizeof **handle);
  **handle = (struct memory){.references = 1, .multicast = true};
  process.multicast_objects++;
  return 0;
}
