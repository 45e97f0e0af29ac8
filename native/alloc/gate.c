/* The gate, at which a program's threads wait while its GPU memory is being moved, or is away.
 *
 * Every call that can use GPU memory passes it. The driver's own lock cannot do this job, since it
 * would stop our calls too. A thread that waits here holds none of the driver's locks.
 *
 * Our work would break a running capture of a CUDA graph. So the gate closes only once the captures
 * have ended. Meanwhile it admits all calls except those that would begin another. */
#include "alloc.h"

#include <unistd.h>

#include "libraries.h"

enum { NOT_CAPTURING = 401, CAPTURE_UNMATCHED = 903, CAPTURE_WRONG_THREAD = 908 };

struct capture {
  LIST_ENTRY(capture) link;
  void *stream;
  pthread_t thread; /* that began it */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Atomic enum { OPEN, CLOSING, CLOSED } state;
static _Atomic int inside; /* how many calls have passed the gate and not returned */
static _Atomic bool admits_nccl;
static LIST_HEAD(, capture) captures;
static int excluders; /* how many threads are between captures_exclude and captures_allow */
static __thread int depth __attribute__((tls_model("initial-exec")));

static void forget_parent(void) {
  pthread_mutex_init(&lock, NULL);
  pthread_cond_init(&changed, NULL);
  LIST_INIT(&captures);
  state = OPEN;
  inside = excluders = 0;
}

__attribute__((constructor)) static void start(void) { pthread_atfork(NULL, NULL, forget_parent); }

/* A thread that is cancelled here would keep the lock. CUDA's calls are no cancellation points. */
static void wait_for_change(void) {
  int before;
  pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before);
  pthread_cond_wait(&changed, &lock);
  pthread_setcancelstate(before, NULL);
}

static bool is_this_thread_capturing(void) {
  struct capture *capture;
  LIST_FOREACH(capture, &captures, link)
    if (pthread_equal(capture->thread, pthread_self())) return true;
  return false;
}

static bool may_pass(enum passage passage) {
  if (state != CLOSING) return state == OPEN;
  return passage == BEGINS_CAPTURE ? is_this_thread_capturing() : !LIST_EMPTY(&captures);
}

/* In an engine, the code that opens the gate is Python, and needs the interpreter's lock. Returns
 * what PyEval_RestoreThread takes, or NULL if this thread did not have that lock. */
static void *release_python(void) {
  typedef void *get_state(void);
  if (keeper_folder()) return NULL;
  get_state *with_lock = next_dlsym()(RTLD_DEFAULT, "PyThreadState_GetUnchecked")
                             ?: next_dlsym()(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
  get_state *of_thread = next_dlsym()(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
  get_state *release = next_dlsym()(RTLD_DEFAULT, "PyEval_SaveThread");
  dlerror();
  if (!with_lock || !of_thread || !release) return NULL;
  return with_lock() && with_lock() == of_thread() ? release() : NULL;
}

/* Counts this thread as inside if it may pass. */
static bool try_to_pass(enum passage passage, bool waits) {
  pthread_mutex_lock(&lock);
  while (waits && !may_pass(passage)) wait_for_change();
  bool passes = may_pass(passage);
  inside += passes;
  pthread_mutex_unlock(&lock);
  return passes;
}

static void wait_to_pass(enum passage passage) {
  while (!try_to_pass(passage, false)) {
    void *python = release_python();
    try_to_pass(passage, true);
    if (!python) return;
    inside--; /* getting Python's lock back can take long, and must not keep the gate from closing */
    ((void (*)(void *))next_dlsym()(RTLD_DEFAULT, "PyEval_RestoreThread"))(python);
  }
}

int gate_enter(enum passage passage) {
  if (depth++) return 0;
  inside++;
  if (state == OPEN) return 0;
  if (admits_nccl && passage == USES_MEMORY && is_called_by("libnccl.so")) return 0;
  inside--;
  wait_to_pass(passage);
  return 0;
}

void gate_leave(int *unused) {
  if (!--depth) inside--;
  (void)unused;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return nanoseconds(time) / 1e9;
}

/* Returns 0 once no call is inside. After NOT_READY, the gate is open. */
int gate_close(double seconds) {
  pthread_mutex_lock(&lock);
  int status = is_this_thread_capturing() ? CAPTURE_UNSUPPORTED : 0;
  while (!status && state != OPEN) wait_for_change();
  if (!status) state = CLOSING;
  for (double end = now() + seconds; !status && (inside || !LIST_EMPTY(&captures));) {
    pthread_mutex_unlock(&lock);
    usleep(50);
    pthread_mutex_lock(&lock);
    if (now() > end) status = NOT_READY;
  }
  if (status != CAPTURE_UNSUPPORTED) state = status ? OPEN : CLOSED;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return status;
}

void gate_open(void) {
  pthread_mutex_lock(&lock);
  state = OPEN;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

/* ncclCommSuspend and ncclCommResume copy NCCL's own buffers, perhaps on a thread of NCCL's. While
 * `admits` is set, new calls from NCCL pass the closed gate, except for launches. */
EXPORT void rc_gate_admit_nccl(int admits) { admits_nccl = admits; }

bool captures_exclude(void) {
  pthread_mutex_lock(&lock);
  bool is_none_running = LIST_EMPTY(&captures);
  excluders += is_none_running;
  pthread_mutex_unlock(&lock);
  return is_none_running;
}

void captures_allow(void) {
  pthread_mutex_lock(&lock);
  if (!--excluders && !LIST_EMPTY(&captures)) pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
}

static void *before_capture(void *stream) {
  struct capture *capture = new_zeroed(sizeof *capture);
  capture->stream = stream;
  capture->thread = pthread_self();
  pthread_mutex_lock(&lock);
  LIST_INSERT_HEAD(&captures, capture, link);
  pthread_cond_broadcast(&changed); /* a closing gate admits calls again */
  while (excluders) wait_for_change();
  pthread_mutex_unlock(&lock);
  return stream;
}

/* Threads' own default streams all have the same handle. */
void captures_end(void *stream) {
  struct capture *capture;
  pthread_mutex_lock(&lock);
  LIST_FOREACH(capture, &captures, link)
    if (capture->stream == stream &&
        (stream != THREADS_STREAM || pthread_equal(capture->thread, pthread_self())))
      break;
  if (capture) LIST_REMOVE(capture, link);
  pthread_mutex_unlock(&lock);
  if (capture) free_deferred();
  free(capture);
}

static int began(void *stream, int status) {
  if (status) captures_end(stream);
  return status;
}

/* After any other status the capture is over, even if it failed. */
static int ended(void *stream, int status) {
  if (status != NOT_CAPTURING && status != CAPTURE_UNMATCHED && status != CAPTURE_WRONG_THREAD)
    captures_end(stream);
  return status;
}

#define BEGIN_CAPTURE(name, default_stream, parameters, arguments) \
  DRIVER_HOOK(TAKE_NOTHING, name, parameters) {                    \
    PASS_GATE(BEGINS_CAPTURE);                                     \
    void *captured = before_capture(stream ?: default_stream);     \
    return began(captured, REAL(name) arguments);                  \
  }

#define CAPTURE_HOOKS(suffix, default_stream)                                                     \
  BEGIN_CAPTURE(cuStreamBeginCapture##suffix, default_stream, (void *stream), (stream))           \
  BEGIN_CAPTURE(cuStreamBeginCapture_v2##suffix, default_stream, (void *stream, int mode),        \
                (stream, mode))                                                                   \
  BEGIN_CAPTURE(cuStreamBeginCaptureToGraph##suffix, default_stream,                              \
                (void *stream, void *graph, void *nodes, void *edges, size_t count, int mode),    \
                (stream, graph, nodes, edges, count, mode))                                       \
  DRIVER_HOOK(TAKE_NOTHING, cuStreamEndCapture##suffix, (void *stream, void **graph)) {           \
    PASS_GATE(USES_MEMORY);                                                                       \
    return ended(stream ?: default_stream, REAL(cuStreamEndCapture##suffix)(stream, graph));      \
  }

CAPTURE_HOOKS(, LEGACY_STREAM)
CAPTURE_HOOKS(_ptsz, THREADS_STREAM)
