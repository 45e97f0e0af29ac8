/* The sockets of one rank of the simulated NCCL. They are of the kinds that NCCL keeps open, so that
 * CRIU must save and restore the same. Each function returns whether it succeeded. */
#include <netinet/in.h>
#include <stdio.h>
#include <sys/un.h>
#include <unistd.h>

/* This is in memory that all ranks share. */
struct ports {
  in_port_t of_rank[MAX_RANKS];
  in_port_t common; /* all ranks listen on it, as NCCL's do for its diagnostics */
};

struct sockets {
  struct ports *ports;
  int rank, count;
  int listener, common_listener;
  int to_next, from_previous; /* the ranks form a ring of TCP connections */
  int proxy;                  /* an abstract socket, on which NCCL passes descriptors */
};

/* If `*port` is 0, the kernel chooses one and it is written there. */
static bool listen_on(int *fd, in_port_t *port, int is_common) {
  struct sockaddr_in address = {AF_INET, *port, {htonl(INADDR_LOOPBACK)}};
  *fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (setsockopt(*fd, SOL_SOCKET, SO_REUSEPORT, &is_common, sizeof is_common) ||
      bind(*fd, &address, sizeof address) || listen(*fd, 1) ||
      getsockname(*fd, &address, &(socklen_t){sizeof address}))
    return false;
  *port = address.sin_port;
  return true;
}

static struct sockaddr_un proxy_address(const struct sockets *its, int rank) {
  struct sockaddr_un address = {AF_UNIX};
  sprintf(address.sun_path + 1, "tmp/nccl-socket-%d-%x", rank, its->ports->of_rank[rank]);
  return address;
}

static int next_rank(const struct sockets *its) { return (its->rank + 1) % its->count; }

static bool make_ring(const struct sockets *its, int *to_next, int *from_previous) {
  in_port_t port = its->ports->of_rank[next_rank(its)];
  struct sockaddr_in address = {AF_INET, port, {htonl(INADDR_LOOPBACK)}};
  *to_next = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(*to_next, &address, sizeof address)) return false;
  *from_previous = accept4(its->listener, NULL, NULL, SOCK_CLOEXEC);
  return *from_previous >= 0;
}

static bool listen_for_ranks(struct sockets *its) {
  if (!listen_on(&its->listener, &its->ports->of_rank[its->rank], false)) return false;
  if (!its->rank && !listen_on(&its->common_listener, &its->ports->common, true)) return false;
  struct sockaddr_un address = proxy_address(its, its->rank);
  its->proxy = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  return !bind(its->proxy, &address, sizeof address);
}

/* Call this once all ranks listen. */
static bool connect_to_ranks(struct sockets *its) {
  if (its->rank && !listen_on(&its->common_listener, &its->ports->common, true)) return false;
  return make_ring(its, &its->to_next, &its->from_previous);
}

/* As ncclCommResume does, use a new connection, the one that was kept, and the abstract socket. */
static inline bool use_sockets(const struct sockets *its) {
  struct sockaddr_un proxy = proxy_address(its, next_rank(its));
  int to_next, from_previous;
  char byte = 0;
  return make_ring(its, &to_next, &from_previous) && !close(to_next) && !close(from_previous) &&
         send(its->to_next, &byte, 1, MSG_NOSIGNAL) == 1 &&
         recv(its->from_previous, &byte, 1, 0) == 1 &&
         sendto(its->proxy, &byte, 1, 0, &proxy, sizeof proxy) == 1 &&
         recv(its->proxy, &byte, 1, 0) == 1;
}

static void close_sockets(const struct sockets *its) {
  int all[] = {its->listener, its->common_listener, its->to_next, its->from_previous, its->proxy};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) close(all[i]);
}
