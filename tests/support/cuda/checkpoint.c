/* The checkpoint calls. As in the real driver, another process asks over an abstract socket that
 * stays open through a checkpoint, and device memory waits in one populated anonymous mapping. */
#include "simulated.h"

#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

enum { GET_STATE, LOCK, CHECKPOINT, RESTORE, UNLOCK };

struct request {
  int verb;
  unsigned timeout, pair_count;
  unsigned char pairs[MAX_GPUS][2][16];
};

static char *staging;
static size_t staged;

static int checkpoint(void) {
  REQUIRE(!maps_peers() && !process.multicast_objects && !flag("refuse"), NOT_SUPPORTED);
  staged = 4096;
  for (struct mapping *m = process.mappings; m; m = m->next) {
    REQUIRE(!m->managed && !m->memory->imported && !m->memory->exported, NOT_SUPPORTED);
    REQUIRE(m->memory->references <= 2, NOT_SUPPORTED); /* a mapping, and perhaps a handle */
    staged += m->size;
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS;
  char *at = staging = mmap(NULL, staged, PROT_READ | PROT_WRITE, flags | MAP_POPULATE, -1, 0);
  REQUIRE(staging != MAP_FAILED, OUT_OF_MEMORY);
  for (struct mapping *m = process.mappings; m; at += m->size, m = m->next) {
    transfer(false, m->address, at, m->size);
    mmap((void *)m->address, m->size, PROT_NONE, flags | MAP_FIXED | MAP_NORESERVE, -1, 0);
    munmap(m->memory->anchor, 4096);
  }
  close(process.control);
  process.control = 0;
  note("checkpoint");
  return 0;
}

/* Where each GPU goes. Pairs must be a whole permutation; without any, GPUs go by position. */
static int destinations(const struct request *request, const struct host *now, int moved[256]) {
  const struct host *then = &process.host;
  bool taken[256] = {0};
  REQUIRE(now->count == then->count && !strcmp(now->version, then->version), INVALID_VALUE);
  REQUIRE(!request->pair_count || !flag("no-pairs"), INVALID_VALUE);
  REQUIRE(!request->pair_count || atoi(now->version) >= 580, INVALID_VALUE);
  REQUIRE(!request->pair_count || request->pair_count == (unsigned)now->count, INVALID_VALUE);
  for (int i = 0; i < now->count; i++)
    if (request->pair_count) moved[request->pairs[i][0][0]] = request->pairs[i][1][0];
    else moved[then->gpus[i]] = now->gpus[i];
  for (int i = 0; i < now->count; i++) taken[moved[then->gpus[i]]] = true;
  for (int i = 0; i < now->count; i++) REQUIRE(taken[now->gpus[i]], INVALID_VALUE);
  return 0;
}

static int restore(const struct request *request) {
  struct host now;
  int moved[256] = {0};
  note("restore");
  REQUIRE(read_host(&now) && !destinations(request, &now, moved), INVALID_VALUE);
  process.host = now;
  process.was_restored = true;
  for (int i = 0; i < process.count; i++) process.gpus[i] = moved[process.gpus[i]];
  open_control();
  char *at = staging;
  for (struct mapping *m = process.mappings; m; at += m->size, m = m->next) {
    m->memory->gpu = moved[m->memory->gpu];
    REQUIRE(!back_memory(m->memory), OUT_OF_MEMORY);
    map_memory(m->memory, m->address, m->size);
    transfer(true, m->address, at, m->size);
  }
  return munmap(staging, staged);
}

/* All ranks must be locked before one is checkpointed, and restored before one is unlocked. */
static bool is_too_early(int verb) {
  bool early = verb == CHECKPOINT ? another_rank_is(RUNNING)
               : verb == UNLOCK   ? another_rank_is(CHECKPOINTED)
                                  : false;
  if (early) note("too-early");
  return early;
}

/* Takes the process's lock. For LOCK, it first waits until no kernel runs, or returns false. */
static bool take_lock(const struct request *request) {
  for (unsigned waited = 10;; waited += 10) {
    pthread_mutex_lock(&process.lock);
    if (request->verb != LOCK || !(flag("busy") || process.waiting_kernels)) return true;
    pthread_mutex_unlock(&process.lock);
    if (request->timeout && waited >= request->timeout && !flag("deaf")) return false;
    usleep(10000);
  }
}

/* Returns an error, or for GET_STATE the negated state. */
static int perform(const struct request *request) {
  static const int from[] = {0, RUNNING, LOCKED, CHECKPOINTED, LOCKED};
  static const int to[] = {0, LOCKED, CHECKPOINTED, LOCKED, RUNNING};
  int verb = request->verb, status = 0;
  if (verb == GET_STATE) return -process.state;
  REQUIRE(take_lock(request), NOT_READY);
  if (process.state != from[verb] || is_too_early(verb)) status = ILLEGAL_STATE;
  else if (verb == LOCK) run_all_streams();
  else if (verb == CHECKPOINT) status = checkpoint();
  else if (verb == RESTORE && (status = restore(request))) process.state = FAILED; /* for good */
  if (!status) process.state = to[verb];
  tell_ranks_our_state();
  pthread_cond_broadcast(&process.changed);
  pthread_mutex_unlock(&process.lock);
  return status;
}

static socklen_t address_of(int pid, struct sockaddr_un *address) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  struct stat namespace;
  syscall(SYS_stat, "/proc/self/ns/pid", &namespace);
  int length = sprintf(address->sun_path + 1, "cuda-uvmfd-%lu-%d", namespace.st_ino, pid);
  return offsetof(struct sockaddr_un, sun_path) + length + 2;
}

static void *answer(void *listener) {
  struct request request;
  for (;;) {
    int fd = accept4((intptr_t)listener, NULL, NULL, SOCK_CLOEXEC), status;
    if (fd < 0 && errno != EINTR) return NULL;
    if (recv(fd, &request, sizeof request, 0) == sizeof request)
      status = perform(&request), send(fd, &status, sizeof status, MSG_NOSIGNAL);
    close(fd);
  }
}

int listen_for_checkpoints(void) {
  struct sockaddr_un address;
  sigset_t all, before;
  pthread_t thread;
  intptr_t fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  socklen_t size = address_of(getpid(), &address);
  if (bind(fd, (struct sockaddr *)&address, size) || listen(fd, 4)) return -1;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int status = pthread_create(&thread, NULL, answer, (void *)fd);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return status;
}

static int ask(int pid, struct request request) {
  struct sockaddr_un address;
  int status = NOT_INITIALIZED;
  REQUIRE(process.initialised && !process.forked, NOT_INITIALIZED);
  if (pid == getpid()) return perform(&request);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  socklen_t size = address_of(pid, &address);
  if (!connect(fd, (struct sockaddr *)&address, size) && send(fd, &request, sizeof request, 0) > 0)
    recv(fd, &status, sizeof status, 0);
  close(fd);
  return status;
}

static bool zero_from(const unsigned char *arguments, int start) {
  while (arguments && start < 64)
    if (arguments[start++]) return false;
  return true;
}

EXPORT int cuCheckpointProcessGetState(int pid, int *state) {
  int status = ask(pid, (struct request){.verb = GET_STATE});
  return status > 0 ? status : (*state = -status, 0);
}

EXPORT int cuCheckpointProcessLock(int pid, void *arguments) {
  REQUIRE(zero_from(arguments, 4), INVALID_VALUE);
  return ask(pid, (struct request){.verb = LOCK, arguments ? *(unsigned *)arguments : 0});
}

EXPORT int cuCheckpointProcessCheckpoint(int pid, void *arguments) {
  REQUIRE(zero_from(arguments, 0), INVALID_VALUE);
  return ask(pid, (struct request){.verb = CHECKPOINT});
}

EXPORT int cuCheckpointProcessRestore(int pid, void *arguments) {
  struct request request = {.verb = RESTORE};
  const struct {
    void *pairs;
    unsigned count;
  } *given = arguments;
  REQUIRE(zero_from(arguments, 12) && (!given || given->count <= MAX_GPUS), INVALID_VALUE);
  if (given) memcpy(request.pairs, given->pairs, 32 * (request.pair_count = given->count));
  return ask(pid, request);
}

EXPORT int cuCheckpointProcessUnlock(int pid, void *arguments) {
  REQUIRE(zero_from(arguments, 0), INVALID_VALUE);
  return ask(pid, (struct request){.verb = UNLOCK});
}
