/* The kernels. All but the scan run the very code of the real ones, one lane after the other. */
#include "simulated.h"

#include "checksum.h"
#include "fingerprint.h"
#include "packing.h"

#define LANES for (unsigned lane = 0; lane < RC_LANES; lane++)
#define MACHINE_CODE "simulated machine code for "

static rc_quad chunk[RC_CHUNK / 16];
static uint32_t packed[RC_CHUNK / 4];

static void read_chunk(const struct launch *launch, size_t block) {
  transfer(false, launch->pointers[0] + block * RC_CHUNK, chunk, RC_CHUNK);
}

static void scan(const struct launch *launch) {
  static const char zeros[RC_CHUNK];
  for (size_t block = 0; block < launch->blocks; block++) {
    read_chunk(launch, block);
    ((uint64_t *)launch->pointers[1])[block] = rc_sum(chunk, RC_CHUNK);
    ((char *)launch->pointers[2])[block] = memcmp(chunk, zeros, RC_CHUNK) != 0;
  }
}

static void fingerprint(const struct launch *launch) {
  rc_quad key[RC_KEY_QUADS];
  transfer(false, launch->pointers[1], key, sizeof key);
  for (size_t block = 0; block < launch->blocks; block++) {
    uint64_t *sums = memset((char *)launch->pointers[2] + 32 * block, 0, 32);
    read_chunk(launch, block);
    LANES rc_fingerprint_lane(sums, chunk, key, lane);
  }
}

static void pack(const struct launch *launch) {
  for (size_t block = 0; block < launch->blocks; block++) {
    uint32_t *size = (uint32_t *)launch->pointers[2] + block;
    rc_plan plan;
    read_chunk(launch, block);
    memset(packed, getpid(), sizeof packed); /* what it does not write differs between captures */
    LANES rc_pack_sample(&plan, chunk, lane);
    LANES rc_pack_count(&plan, chunk, lane);
    LANES *size = rc_pack_write(&plan, chunk, packed, lane);
    transfer(true, launch->pointers[1] + block * RC_CHUNK, packed, RC_CHUNK);
  }
}

static void unpack(const struct launch *launch) {
  for (size_t block = 0; block < launch->blocks; block++) {
    const uint64_t *job = (uint64_t *)launch->pointers[0] + 3 * block;
    transfer(false, job[0], packed, job[1]);
    memset(chunk, 0xA5, sizeof chunk);
    LANES rc_unpack_lane(packed, job[1], chunk, lane);
    transfer(true, job[2], chunk, RC_CHUNK);
  }
}

/* The tests' own kernel: add a number to each 64-bit word. */
static void add(const struct launch *launch) {
  size_t count = launch->blocks * RC_LANES;
  uint64_t *words = malloc(8 * count);
  transfer(false, launch->pointers[0], words, 8 * count);
  for (size_t i = 0; i < count; i++) words[i] += launch->pointers[1];
  transfer(true, launch->pointers[0], words, 8 * count);
  free(words);
}

/* For each pointer, the bytes that a block uses there: positive on the GPU, negative pinned. */
static const struct kernel {
  const char *code;
  void (*run)(const struct launch *);
  int bytes[3];
} kernels[] = {
    {MACHINE_CODE "rc_scan", scan, {RC_CHUNK, -8, -1}},
    {MACHINE_CODE "rc_fingerprint", fingerprint, {RC_CHUNK, 1, -32}},
    {MACHINE_CODE "rc_pack", pack, {RC_CHUNK, RC_CHUNK, -4}},
    {MACHINE_CODE "rc_unpack", unpack, {-24}},
    {MACHINE_CODE "add_to_words", add, {8 * RC_LANES}},
};

#define EACH_KERNEL for (const struct kernel *kernel = kernels; kernel < kernels + 5; kernel++)
#define NAME(kernel) ((kernel)->code + strlen(MACHINE_CODE))

struct module {
  const struct kernel *kernel;
  struct context *context;
};

EXPORT int cuLinkCreate_v2(unsigned options, int *names, void **values, struct module **link) {
  ENTER(true);
  REQUIRE(!options && !names && !values, INVALID_VALUE);
  *link = calloc(1, sizeof **link);
  return 0;
}

EXPORT int cuLinkAddData_v2(struct module *link, int type, const char *data, size_t size) {
  ENTER(true);
  REQUIRE(type == 1 && size && !data[size - 1], INVALID_IMAGE);
  const char *entry = strstr(data, ".entry ");
  EACH_KERNEL if (entry && !strncmp(entry + 7, NAME(kernel), strlen(NAME(kernel))))
    link->kernel = kernel;
  return link->kernel ? 0 : INVALID_IMAGE;
}

EXPORT int cuLinkComplete(struct module *link, const void **code, size_t *size) {
  ENTER(true);
  REQUIRE(link->kernel, INVALID_IMAGE);
  *code = link->kernel->code, *size = strlen(link->kernel->code) + 1;
  return 0;
}

EXPORT int cuLinkDestroy(struct module *link) {
  free(link);
  return 0;
}

EXPORT int cuModuleLoadData(struct module **module, const char *image) {
  ENTER(true);
  EACH_KERNEL if (!strcmp(image, kernel->code) || (kernel->run == add && strstr(image, NAME(kernel)))) {
    *(*module = malloc(sizeof **module)) = (struct module){kernel, current};
    return 0;
  }
  return INVALID_IMAGE;
}

EXPORT int cuModuleUnload(struct module *module) {
  ENTER(true);
  REQUIRE(module->context == current, INVALID_VALUE);
  free(module);
  return 0;
}

EXPORT int cuModuleGetFunction(struct module **function, struct module *module, char *name) {
  ENTER(true);
  *function = module;
  return strcmp(name, NAME(module->kernel)) ? NOT_FOUND : 0;
}

EXPORT int cuLaunchKernel(struct module *function, unsigned blocks, unsigned grid_y,
                          unsigned grid_z, unsigned threads, unsigned block_y, unsigned block_z,
                          unsigned shared, struct stream *stream, uint64_t **arguments,
                          void **extra) {
  ENTER(true);
  REQUIRE(function->context == current && blocks && threads == RC_LANES, INVALID_VALUE);
  REQUIRE(grid_y * grid_z * block_y * block_z == 1 && !shared && !extra, INVALID_VALUE);
  struct launch launch = {function->kernel->run, blocks};
  for (int i = 0; i < 3 && function->kernel->bytes[i]; i++) {
    int64_t bytes = (int64_t)function->kernel->bytes[i] * blocks;
    uint64_t at = launch.pointers[i] = *arguments[i];
    REQUIRE(bytes > 0 ? accessible(at, bytes) : pinned((char *)at, -bytes, true), ILLEGAL_ADDRESS);
  }
  if (launch.run == add) launch.pointers[1] = *arguments[1];
  return enqueue_kernel(stream, launch);
}
