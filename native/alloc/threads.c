/* Pauses the threads that wait for the driver's lock, while we unlock it to map or unmap memory.
 *
 * The driver maps nothing while it is locked, and an unlock wakes every thread that has called it
 * since. So each sleeping thread gets a signal, and those inside the driver wait in the handler. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "alloc.h"

#define FRAMES 8 /* the handler's, the C library's, and then its caller's */

static uintptr_t driver_start, driver_size;
static int number, paused, answered;

static void pause_if_in_driver(int unused) {
  void *frames[FRAMES];
  int error = errno, depth = backtrace(frames, FRAMES);
  bool inside = false;
  for (int i = 0; i < depth; i++) inside |= (uintptr_t)frames[i] - driver_start < driver_size;
  __atomic_add_fetch(&answered, 1, __ATOMIC_RELEASE);
  while (inside && __atomic_load_n(&paused, __ATOMIC_ACQUIRE))
    syscall(SYS_futex, &paused, FUTEX_WAIT_PRIVATE, 1, NULL, NULL, 0);
  errno = error, (void)unused;
}

static int find_driver_code(struct dl_phdr_info *library, size_t size, void *unused) {
  if (!strstr(library->dlpi_name, "libcuda.so")) return 0;
  for (const ElfW(Phdr) *it = library->dlpi_phdr; it < library->dlpi_phdr + library->dlpi_phnum; it++)
    if (it->p_type == PT_LOAD && it->p_flags & PF_X)
      driver_start = library->dlpi_addr + it->p_vaddr, driver_size = it->p_memsz;
  return (void)size, (void)unused, 1;
}

/* Install the handler on a real-time signal that the program does not use. */
static bool install_handler(void) {
  struct sigaction now, ours = {.sa_handler = pause_if_in_driver, .sa_flags = SA_RESTART};
  void *frame;
  backtrace(&frame, 1); /* the first call loads a library, which a handler must not do */
  dl_iterate_phdr(find_driver_code, NULL);
  for (number = SIGRTMAX - 1; number >= SIGRTMIN; number--)
    if (!sigaction(number, NULL, &now) &&
        (now.sa_handler == SIG_DFL || now.sa_handler == pause_if_in_driver))
      return !sigaction(number, &ours, NULL);
  return false;
}

static const char *read_task(int thread, const char *name, char *text, size_t room) {
  snprintf(text, room, "/proc/self/task/%d/%s", thread, name);
  int fd = open(text, O_RDONLY | O_CLOEXEC);
  ssize_t size = fd < 0 ? 0 : read(fd, text, room - 1);
  if (fd >= 0) close(fd);
  text[size > 0 ? size : 0] = 0;
  return text;
}

/* Signal only threads that wait for a lock, since a signal does not disturb that wait. Leave out
 * the driver's own threads, which must keep running. */
static bool may_wait_for_driver(int thread) {
  char text[4096];
  if (atoi(read_task(thread, "syscall", text, sizeof text)) != SYS_futex) return false;
  const char *blocked = strstr(read_task(thread, "status", text, sizeof text), "SigBlk:");
  return blocked && strncmp(text, "Name:\tcuda", 10) &&
         !(strtoull(blocked + 7, NULL, 16) >> (number - 1) & 1);
}

/* Call this while the driver is locked. */
EXPORT void rc_pause_threads(void) {
  DIR *threads = install_handler() ? opendir("/proc/self/task") : NULL;
  if (!threads) return;
  int asked = answered = 0;
  __atomic_store_n(&paused, 1, __ATOMIC_RELEASE);
  for (struct dirent *entry; (entry = readdir(threads));) {
    int thread = atoi(entry->d_name);
    if (thread && may_wait_for_driver(thread))
      asked += !syscall(SYS_tgkill, getpid(), thread, number);
  }
  closedir(threads);
  /* Wait for a limited time, since a thread that has ended meanwhile never answers. */
  for (int i = 0; i < 10000 && __atomic_load_n(&answered, __ATOMIC_ACQUIRE) < asked; i++) usleep(50);
}

EXPORT void rc_unpause_threads(void) {
  __atomic_store_n(&paused, 0, __ATOMIC_RELEASE);
  syscall(SYS_futex, &paused, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
