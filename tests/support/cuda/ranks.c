/* What the driver knows of several ranks: their communicators, multicast objects, and the kernels
 * that wait for other processes. Such a kernel can also be captured in a graph. */
#include "simulated.h"

static struct membership *memberships;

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
int run_collective(void *stream, const struct collective *kernel) {
  int status = cuStreamSynchronize(stream) ?: begin_kernel(kernel);
  if (status) return status;
  status = kernel->run(kernel);
  process.waiting_kernels--;
  return status;
}

EXPORT int simulated_launch(void *stream, struct collective kernel) {
  return is_captured(stream) ? capture_collective(stream, kernel) : run_collective(stream, &kernel);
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
