/* The simulated machine, shared by all processes: its GPUs, their memory, and NVML. */
#include "simulated.h"

#include <dirent.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>

/* These stand for ioctls, so they go past libraries that record which files a program opens. */
static long raw(long call, long a, long b, long c) {
  __asm__ volatile("syscall" : "+a"(call) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
  return call < 0 ? -1 : call;
}

static int open_raw(const char *folder, const char *name, int flags) {
  const char *root = getenv("SIMULATED_GPUS");
  char path[512];
  snprintf(path, sizeof path, "%s/%s/%s", root ? root : "/nonexistent", folder, name);
  return raw(SYS_open, (long)path, flags | O_CLOEXEC, 0600);
}

bool read_host(struct host *host) {
  char text[256] = {0}, *at;
  int fd = open_raw(".", "host", O_RDONLY), length;
  if (fd < 0) return false;
  bool valid = read(fd, text, sizeof text - 1) > 0;
  close(fd);
  *host = (struct host){0};
  int fields = sscanf(text, "%31s %lu %d%n", host->version, &host->capacity, &host->links, &length);
  if (!valid || fields != 3) return false;
  for (at = text + length; host->count < MAX_GPUS; host->count++)
    if (!(host->gpus[host->count] = strtol(at, &at, 10))) break;
  return true;
}

bool flag(const char *name) {
  int fd = open_raw("flags", name, O_RDONLY);
  return fd >= 0 && !close(fd);
}

void note(const char *event) {
  int fd = open_raw(".", "events", O_WRONLY | O_APPEND | O_CREAT);
  dprintf(fd, "%s\n", event);
  close(fd);
}

void open_control(void) {
  if (!process.control) process.control = open_raw("dev", "nvidiactl", O_RDONLY);
}

struct user {
  uint64_t pid, size, instance;
};

/* With `users`, also list each allocation under the PID that made it. */
static uint64_t memory_used(int gpu, struct user *users, unsigned *count) {
  unsigned room = users ? *count : 0, listed = 0, pid;
  int folder = open_raw("memory", ".", O_RDONLY | O_DIRECTORY);
  char *entries = malloc(1 << 20);
  uint64_t used = 0;
  struct stat file;
  int turn = open_raw(".", "host", O_RDONLY);
  flock(turn, LOCK_EX); /* or another's test for use would look like use */
  char *end = entries + raw(SYS_getdents64, folder, (long)entries, 1 << 20);
  for (struct dirent *entry = (void *)entries; (char *)entry < end;
       entry = (void *)entry + entry->d_reclen) {
    int fd = atoi(entry->d_name) == gpu ? open_raw("memory", entry->d_name, O_RDONLY) : -1;
    if (fd < 0) continue;
    if (!fstat(fd, &file) && file.st_size) { /* an empty one is still being made */
      bool in_use = flock(fd, LOCK_EX | LOCK_NB);
      if (in_use) used += file.st_size;
      else unlinkat(folder, entry->d_name, 0);
      if (in_use && listed < room && sscanf(entry->d_name, "%*d-%u", &pid) == 1)
        users[listed++] = (struct user){pid, file.st_size, 0};
    }
    close(fd);
  }
  close(turn);
  if (users) *count = listed;
  close(folder);
  free(entries);
  return used;
}

/* Counting takes long with thousands of allocations, so count again only when it may matter. */
static bool has_room(int gpu, size_t size) {
  static uint64_t used[256], counted[256];
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  uint64_t tick = now.tv_sec * 10 + now.tv_nsec / 100000000, capacity = process.host.capacity;
  if (tick != counted[gpu] || size > 8 * HUGE_PAGE || used[gpu] + size > capacity)
    used[gpu] = memory_used(gpu, NULL, NULL), counted[gpu] = tick;
  return size <= capacity && used[gpu] + size <= capacity && (used[gpu] += size);
}

int open_memory(const struct memory *memory) {
  int fd = open_raw("memory", memory->name, O_RDWR);
  flock(fd, LOCK_SH);
  return fd;
}

/* As on a real GPU, the mapping shows in /proc but the CPU cannot use it. */
void *map_memory(const struct memory *memory, uint64_t address, size_t size) {
  int fd = open_raw("memory", memory->name, O_RDONLY);
  flock(fd, LOCK_SH);
  void *at = mmap((void *)address, size, PROT_NONE, MAP_SHARED | (address ? MAP_FIXED : 0), fd, 0);
  madvise(at, size, MADV_DONTFORK);
  close(fd);
  return at;
}

int back_memory(struct memory *memory) {
  uint64_t unique;
  REQUIRE(has_room(memory->gpu, memory->size), OUT_OF_MEMORY);
  REQUIRE(getrandom(&unique, sizeof unique, 0) == sizeof unique, INVALID_VALUE);
  snprintf(memory->name, sizeof memory->name, "%d-%d-%lx", memory->gpu, getpid(), unique);
  int fd = open_raw("memory", memory->name, O_RDWR | O_CREAT | O_EXCL);
  REQUIRE(fd >= 0 && !flock(fd, LOCK_SH) && !ftruncate(fd, memory->size), INVALID_VALUE);
  for (size_t at = HUGE_PAGE; at <= memory->size; at += HUGE_PAGE) /* fresh memory is not zero */
    REQUIRE(pwrite(fd, &unique, 8, at - 8) == 8, OUT_OF_MEMORY);
  memory->anchor = map_memory(memory, 0, 4096);
  return close(fd);
}

int adopt_memory(struct memory *memory, int fd) {
  char link[32], path[512] = {0};
  struct stat file;
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  REQUIRE(readlink(link, path, sizeof path - 1) > 0 && !fstat(fd, &file), INVALID_VALUE);
  REQUIRE(strstr(path, "/memory/"), INVALID_VALUE);
  snprintf(memory->name, sizeof memory->name, "%s", strrchr(path, '/') + 1);
  memory->gpu = atoi(memory->name), memory->size = file.st_size;
  REQUIRE(ordinal_of(memory->gpu) >= 0, INVALID_DEVICE);
  memory->anchor = map_memory(memory, 0, 4096);
  return 0;
}

enum { NVML_INVALID_ARGUMENT = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6,
       NVML_INSUFFICIENT_SIZE = 7, NVML_DRIVER_NOT_LOADED = 9 };

#define READ_HOST \
  struct host host; \
  REQUIRE(read_host(&host), NVML_DRIVER_NOT_LOADED)

EXPORT const char *nvmlErrorString(int code) { return code ? "Simulated error" : "Success"; }

EXPORT int nvmlInit_v2(void) {
  READ_HOST;
  open_control();
  return 0;
}

EXPORT int nvmlInitWithFlags(unsigned flags) { return flags ? NVML_INVALID_ARGUMENT : nvmlInit_v2(); }

EXPORT int nvmlSystemGetDriverVersion(char *text, unsigned size) {
  READ_HOST;
  snprintf(text, size, "%s", host.version);
  return 0;
}

EXPORT int nvmlDeviceGetCount_v2(unsigned *count) {
  READ_HOST;
  *count = host.count;
  return 0;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *gpu) {
  READ_HOST;
  REQUIRE(index < (unsigned)host.count, NVML_INVALID_ARGUMENT);
  *gpu = host.gpus[index];
  return 0;
}

EXPORT int nvmlDeviceGetUUID(intptr_t gpu, char *text, unsigned size) {
  unsigned x = gpu * 0x101;
  snprintf(text, size, "GPU-%04x%04x-%04x-%04x-%04x-%04x%04x%04x", x, x, x, x, x, x, x, x);
  return 0;
}

EXPORT int nvmlDeviceGetHandleByUUID(const char *uuid, intptr_t *gpu) {
  char text[64];
  READ_HOST;
  for (int i = 0; i < host.count; i++)
    if (!nvmlDeviceGetUUID(*gpu = host.gpus[i], text, sizeof text) && !strcmp(text, uuid)) return 0;
  return NVML_NOT_FOUND;
}

EXPORT int nvmlDeviceGetName(intptr_t gpu, char *text, unsigned size) {
  REQUIRE(gpu, NVML_INVALID_ARGUMENT);
  snprintf(text, size, "Simulated GPU");
  return 0;
}

/* A bit for each level of the machine at which two GPUs' places differ, or 0 for a bad pair. */
static int distance(const struct host *host, intptr_t one, intptr_t other) {
  int found = 0, bits = 0;
  for (int i = 0; i < host->count; i++)
    if (host->gpus[i] == one || host->gpus[i] == other) found++, bits ^= i;
  return found == 2 ? bits : 0;
}

/* Two GPUs share a PCIe switch, and four a processor. */
EXPORT int nvmlDeviceGetTopologyCommonAncestor(intptr_t one, intptr_t other, int *level) {
  enum { ONE_SWITCH = 10, PROCESSOR = 40, SYSTEM = 50 };
  READ_HOST;
  int bits = distance(&host, one, other);
  REQUIRE(bits, NVML_INVALID_ARGUMENT);
  REQUIRE(!flag("no-topology"), NVML_NOT_SUPPORTED);
  *level = bits < 2 ? ONE_SWITCH : bits < 4 ? PROCESSOR : SYSTEM;
  return 0;
}

EXPORT int nvmlDeviceGetP2PStatus(intptr_t one, intptr_t other, int capability, int *status) {
  enum { OVER_NVLINK = 2, OK = 0, TOPOLOGY_NOT_SUPPORTED = 3, UNSUPPORTED = 5 };
  READ_HOST;
  int bits = distance(&host, one, other);
  REQUIRE(bits && capability >= 0 && capability <= 4, NVML_INVALID_ARGUMENT);
  REQUIRE(!flag("no-topology"), NVML_NOT_SUPPORTED);
  bool has_nvlink = host.links == NVSWITCH || (host.links == BRIDGES && bits < 2);
  if (capability == OVER_NVLINK) *status = has_nvlink ? OK : UNSUPPORTED;
  else *status = has_nvlink || bits < 4 ? OK : TOPOLOGY_NOT_SUPPORTED;
  return 0;
}

EXPORT int nvmlDeviceGetMemoryInfo(intptr_t gpu, uint64_t memory[3]) {
  READ_HOST;
  memory[0] = host.capacity, memory[2] = memory_used(gpu, NULL, NULL);
  memory[1] = memory[2] < memory[0] ? memory[0] - memory[2] : 0;
  return 0;
}

EXPORT int cuMemGetInfo_v2(uint64_t *free, uint64_t *total) {
  ENTER(true);
  uint64_t used = memory_used(process.gpus[current - process.contexts], NULL, NULL);
  *total = process.host.capacity, *free = used < *total ? *total - used : 0;
  return 0;
}

EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(intptr_t gpu, unsigned *count,
                                                   struct user *users) {
  struct user all[512];
  unsigned found = 512, space = *count;
  memory_used(gpu, all, &found);
  *count = found;
  REQUIRE(found <= space, NVML_INSUFFICIENT_SIZE);
  for (unsigned i = 0; i < found; i++) users[i] = all[i];
  return 0;
}
