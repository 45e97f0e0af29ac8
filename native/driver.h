/* The few parts of the CUDA driver API that our libraries call, so that they build without a CUDA
 * toolkit. Functions carry the names that libcuda.so.1 exports. */
#ifndef RC_DRIVER_H
#define RC_DRIVER_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define HUGE_PAGE ((size_t)2 << 20) /* the granularity of the driver's mappings */

enum { CU_PINNED = 1, CU_ON_DEVICE = 1, CU_POSIX_FD = 1, CU_VIRTUAL_RDMA = 110 };
enum { CU_READ = 1, CU_READ_WRITE = 3 };

struct cu_properties { /* CUmemAllocationProp */
  int type, handle_types, location_type, device;
  void *win32;
  unsigned char flags[8]; /* compressionType, gpuDirectRDMACapable, and two bytes of usage */
};

struct cu_access { /* CUmemAccessDesc */
  int location_type, device, flags;
};

#endif
