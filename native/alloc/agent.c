/* The native agent, which calls C functions in this process for ray_ckpt/gpu/helper/. So the Python
 * code that saves and restores GPU state works on a program that is not Python, too.
 *
 * It starts when the program starts CUDA, and listens in a folder that only the program's user can
 * enter. Each connection has a thread, and so a current CUDA context, of its own. Between two steps
 * there is no connection, so CRIU can dump the process. */
#include "alloc.h"

#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "libraries.h"

#define MAX_ARGUMENTS 12
#define MAX_CONNECTIONS 256
#define MAX_FUNCTIONS 256

enum kind {
  WORD,
  BUFFER,     /* the value is its size. Its bytes follow the request, and are sent back */
  DESCRIPTOR, /* it arrives with the request, and is closed after the call */
};

/* ray_ckpt/gpu/helper/remote.py has the same two structures. */
struct request {
  char function[48];
  void *library; /* a handle from dlopen, or NULL for the driver and the global functions */
  uint64_t values[MAX_ARGUMENTS];
  unsigned char kinds[MAX_ARGUMENTS];
  int returns_descriptor; /* if so, that goes with the reply */
};

struct reply {
  int64_t result;
  int error, is_found;
};

union with_descriptor {
  struct cmsghdr header;
  char room[CMSG_SPACE(sizeof(int))];
};

struct listener {
  const char *name;
  bool uses_one_thread;
  int fd;
  struct sockaddr_un address;
};

/* The driver may tie its lock to a thread, so there is a second socket for the calls that take
 * it. */
static struct listener listeners[] = {{.name = "agent-"},
                                      {.name = "locker-", .uses_one_thread = true}};
static bool is_started;
bool agent_listens;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int connections[MAX_CONNECTIONS]; /* for a forked child to close. An unused one is 0 */
static struct function {
  char name[48];
  void *library, *address;
} functions[MAX_FUNCTIONS];

void *rc_driver_function(const char *name);

const char *keeper_folder(void) {
  return getenv("RAY_CKPT_RUN_DIR") ? NULL : getenv("RAY_CKPT_KEEPER_DIR");
}

/* `descriptor` goes with the first byte, unless it is -1. */
static bool send_all(int connection, const void *data, size_t size, int descriptor) {
  while (size) {
    union with_descriptor control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct iovec part = {(void *)data, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    memcpy(CMSG_DATA(&control.header), &descriptor, sizeof descriptor);
    if (descriptor >= 0) message.msg_control = &control, message.msg_controllen = sizeof control;
    ssize_t sent = sendmsg(connection, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) data += sent, size -= sent, descriptor = -1;
  }
  return true;
}

static bool receive_all(int connection, void *data, size_t size, int *descriptor) {
  while (size) {
    union with_descriptor control;
    struct iovec part = {data, size};
    struct msghdr message = {NULL, 0, &part, 1, &control, sizeof control, 0};
    ssize_t got = recvmsg(connection, &message, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return false;
    if (CMSG_FIRSTHDR(&message) && control.header.cmsg_type == SCM_RIGHTS)
      memcpy(descriptor, CMSG_DATA(&control.header), sizeof *descriptor);
    data += got, size -= got;
  }
  return true;
}

/* Each function is looked up only once, since dlsym takes the linker's lock. A thread that waits at
 * the gate has that lock if it is in a library's constructor. */
EXPORT void *rc_agent_find(void *library, const char *name) {
  struct function *it = functions, *end = functions + MAX_FUNCTIONS;
  pthread_mutex_lock(&lock);
  while (it < end && it->address && (it->library != library || strcmp(it->name, name))) it++;
  bool is_drivers = !library && !strncmp(name, "cu", 2);
  void *address = it < end ? it->address : NULL;
  pthread_mutex_unlock(&lock);
  if (address) return address;
  address = is_drivers ? rc_driver_function(name) : next_dlsym()(library, name);
  pthread_mutex_lock(&lock);
  if (it < end && !it->address) {
    *it = (struct function){.library = library, .address = address};
    snprintf(it->name, sizeof it->name, "%s", name);
  }
  pthread_mutex_unlock(&lock);
  return address;
}

static struct reply call(struct request *request, const uint64_t *a) {
  request->function[sizeof request->function - 1] = 0;
  int64_t (*function)() = rc_agent_find(request->library, request->function);
  if (!function) return (struct reply){0};
  errno = 0;
  int64_t result = function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
  return (struct reply){result, errno, true};
}

static bool answer_next(int connection) {
  struct request request = {0};
  uint64_t arguments[MAX_ARGUMENTS];
  void *buffers[MAX_ARGUMENTS] = {0};
  int descriptor = -1;
  bool is_open = receive_all(connection, &request, sizeof request, &descriptor);
  for (int i = 0; i < MAX_ARGUMENTS && is_open; i++) {
    arguments[i] = request.kinds[i] == DESCRIPTOR ? (uint64_t)descriptor : request.values[i];
    if (request.kinds[i] != BUFFER) continue;
    arguments[i] = (uintptr_t)(buffers[i] = calloc(1, request.values[i] + 1)); /* it may be text */
    is_open = buffers[i] && receive_all(connection, buffers[i], request.values[i], &descriptor);
  }
  struct reply reply = is_open ? call(&request, arguments) : (struct reply){0};
  int returned = request.returns_descriptor && reply.is_found ? reply.result : -1;
  if (descriptor >= 0) close(descriptor);
  is_open = is_open && send_all(connection, &reply, sizeof reply, returned);
  for (int i = 0; i < MAX_ARGUMENTS; i++) {
    if (buffers[i]) is_open = is_open && send_all(connection, buffers[i], request.values[i], -1);
    free(buffers[i]);
  }
  return is_open;
}

/* The caller holds the lock. */
static void replace_connection(int old, int new) {
  for (int i = 0; i < MAX_CONNECTIONS; i++)
    if (connections[i] == old) return (void)(connections[i] = new);
}

static void hang_up(int connection) {
  pthread_mutex_lock(&lock);
  replace_connection(connection, 0);
  close(connection);
  pthread_mutex_unlock(&lock);
}

/* In a sandbox, only the owner reaches the folder. It may be another user than this process is. */
static bool is_trusted(int connection) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  if (!keeper_folder()) return true;
  return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) &&
         (!peer.uid || peer.uid == getuid() || peer.uid == geteuid());
}

static void *answer(void *connection) {
  if (is_trusted((intptr_t)connection))
    while (answer_next((intptr_t)connection)) continue;
  hang_up((intptr_t)connection);
  return NULL;
}

/* The program expects its signals on its own threads. */
static bool start_thread(void *(*work)(void *), void *argument) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool is_running = !pthread_create(&thread, NULL, work, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (is_running) pthread_detach(thread);
  return is_running;
}

static struct sockaddr_un address_of(int fd) {
  struct sockaddr_un address = {0};
  socklen_t size = sizeof address;
  RAW(SYS_getsockname, fd, &address, &size);
  return address;
}

/* A program may close our socket, and use its number for one of its own. */
static bool is_still_ours(const struct listener *listener) {
  struct sockaddr_un now = address_of(listener->fd);
  return listener->address.sun_family && !memcmp(&now, &listener->address, sizeof now);
}

static void *accept_all(void *data) {
  struct listener *listener = data;
  while (is_still_ours(listener)) {
    intptr_t connection = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);
    if (connection < 0) {
      usleep(10000); /* the process may be out of descriptors */
      continue;
    }
    pthread_mutex_lock(&lock);
    replace_connection(0, connection);
    pthread_mutex_unlock(&lock);
    if (listener->uses_one_thread) answer((void *)connection);
    else if (!start_thread(answer, (void *)connection)) hang_up(connection);
  }
  return NULL;
}

/* Direct system calls keep our sockets out of the record of what the engine has used. */
static int open_socket(long system_call, const char *folder, const char *name, int pid) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  size_t length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s%d", folder, name, pid);
  int fd = length < sizeof address.sun_path ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
  if (fd < 0) return -1;
  if (system_call == SYS_bind) RAW(SYS_unlink, address.sun_path); /* from before an exec */
  if (!RAW(system_call, fd, &address, sizeof address)) return fd;
  close(fd);
  return -1;
}

static bool listen_in(const char *folder, struct listener *listener) {
  listener->fd = open_socket(SYS_bind, folder, listener->name, getpid());
  if (listener->fd < 0 || RAW(SYS_listen, listener->fd, 64)) return false;
  listener->address = address_of(listener->fd);
  return start_thread(accept_all, listener);
}

/* A Python process of an engine has an agent that runs our Python code itself. */
static bool has_python_agent(const char *folder) {
  int connection = open_socket(SYS_connect, folder, "agents/", getpid());
  if (connection >= 0) close(connection);
  return connection >= 0;
}

/* The lock keeps other threads from allocating before it is known whether the agent listens. The
 * first listener starts last, since its socket shows that the agent is there. */
void agent_start(void) {
  const char *folder = getenv("RAY_CKPT_RUN_DIR") ?: keeper_folder();
  pthread_mutex_lock(&lock);
  if (folder && !is_started && !has_python_agent(folder))
    agent_listens = listen_in(folder, &listeners[1]) && listen_in(folder, &listeners[0]);
  is_started = true;
  pthread_mutex_unlock(&lock);
}

static void forget_parent(void) {
  for (int i = 0; i < 2; i++)
    if (is_started && is_still_ours(&listeners[i])) close(listeners[i].fd);
  for (int i = 0; i < MAX_CONNECTIONS; i++)
    if (connections[i]) close(connections[i]);
  memset(connections, 0, sizeof connections);
  is_started = agent_listens = false;
  pthread_mutex_unlock(&lock);
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void start(void) {
  pthread_atfork(before_fork, after_fork, forget_parent);
}

/* Call a function of another process's agent, and get the descriptor that it returns, or -1. */
int agent_fetch_descriptor(const char *folder, int pid, const char *function, uint64_t argument) {
  struct request request = {.values = {argument}, .returns_descriptor = true};
  struct reply reply;
  int connection = open_socket(SYS_connect, folder, "agent-", pid), descriptor = -1;
  if (connection < 0) return -1;
  snprintf(request.function, sizeof request.function, "%s", function);
  if (send_all(connection, &request, sizeof request, -1))
    receive_all(connection, &reply, sizeof reply, &descriptor);
  close(connection);
  return descriptor;
}

/* The helper keeps its notes about this process here, so that they are part of a snapshot. */
static void *notes;
static size_t notes_size;

EXPORT void rc_agent_remember(const void *data, size_t size) {
  free(notes);
  notes = memcpy(new_zeroed(size), data, size);
  notes_size = size;
}

/* Returns their size, and copies them unless `out` is NULL. */
EXPORT size_t rc_agent_recall(void *out) {
  if (out) memcpy(out, notes, notes_size);
  return notes_size;
}
