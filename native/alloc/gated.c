/* The calls that we pass on unchanged, once the gate is open: those that start work on GPU memory,
 * and those that would fail or mislead while an address has no memory.
 *
 * None has a floating-point parameter, or more than 16 others. On x86-64, passing 16 words on thus
 * works for all of them: the words beyond a function's own are read from the stack, and ignored. */
#include "alloc.h"

typedef uint64_t word;
#define PARAMETERS                                                                         \
  (word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, \
   word l, word m, word n, word o, word p)
#define ARGUMENTS (a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)

#define PASSED_ON(passage, name)           \
  DRIVER_HOOK(GATE_IT, name, PARAMETERS) { \
    PASS_GATE(passage);                    \
    return REAL(name) ARGUMENTS;           \
  }

/* A name that ends in _ptsz or _ptds is for code that has a default stream in each thread. */
#define GATED(name) PASSED_ON(USES_MEMORY, name)
#define SYNC(name) GATED(name) GATED(name##_ptds)
#define ASYNC(name) GATED(name) GATED(name##_ptsz)
#define TWO_ASYNC(name) ASYNC(name) ASYNC(name##_v2)
#define TWO_GATED(name) GATED(name) GATED(name##_v2)
#define LAUNCH(name) PASSED_ON(LAUNCHES, name) PASSED_ON(LAUNCHES, name##_ptsz)

LAUNCH(cuLaunchKernel)
LAUNCH(cuLaunchKernelEx)
LAUNCH(cuLaunchCooperativeKernel)
LAUNCH(cuLaunchHostFunc)
LAUNCH(cuGraphLaunch)
PASSED_ON(LAUNCHES, cuLaunch)
PASSED_ON(LAUNCHES, cuLaunchGrid)
PASSED_ON(LAUNCHES, cuLaunchGridAsync)
PASSED_ON(LAUNCHES, cuLaunchCooperativeKernelMultiDevice)

/* pointers.c has the copies that may go from one GPU to another. */
SYNC(cuMemcpyHtoD_v2)
SYNC(cuMemcpyDtoH_v2)
SYNC(cuMemcpyAtoD_v2)
SYNC(cuMemcpyDtoA_v2)
SYNC(cuMemcpyAtoA_v2)
SYNC(cuMemcpyAtoH_v2)
SYNC(cuMemcpyHtoA_v2)
SYNC(cuMemcpy3D_v2)
SYNC(cuMemcpyPeer)
SYNC(cuMemcpy3DPeer)
ASYNC(cuMemcpyHtoDAsync_v2)
ASYNC(cuMemcpyDtoHAsync_v2)
ASYNC(cuMemcpyAtoHAsync_v2)
ASYNC(cuMemcpyHtoAAsync_v2)
ASYNC(cuMemcpy3DAsync_v2)
ASYNC(cuMemcpyPeerAsync)
ASYNC(cuMemcpy3DPeerAsync)
TWO_ASYNC(cuMemcpyBatchAsync)
TWO_ASYNC(cuMemcpy3DBatchAsync)
ASYNC(cuMemBatchDecompressAsync)

#define MEMSET(shape) SYNC(cuMemset##shape##_v2) ASYNC(cuMemset##shape##Async)
MEMSET(D8)
MEMSET(D16)
MEMSET(D32)
MEMSET(D2D8)
MEMSET(D2D16)
MEMSET(D2D32)

TWO_ASYNC(cuStreamWaitValue32)
TWO_ASYNC(cuStreamWaitValue64)
TWO_ASYNC(cuStreamWriteValue32)
TWO_ASYNC(cuStreamWriteValue64)
TWO_ASYNC(cuStreamBatchMemOp)

#define NODE(kind) \
  GATED(cuGraphAdd##kind) GATED(cuGraph##kind##SetParams) GATED(cuGraphExec##kind##SetParams)
NODE(Node)
NODE(MemcpyNode)
NODE(MemsetNode)
NODE(BatchMemOpNode)
GATED(cuGraphAddNode_v2)
GATED(cuGraphAddChildGraphNode)
GATED(cuGraphExecChildGraphNodeSetParams)
GATED(cuGraphClone)
TWO_GATED(cuGraphInstantiate)
GATED(cuGraphInstantiateWithFlags)
ASYNC(cuGraphInstantiateWithParams)
TWO_GATED(cuGraphExecUpdate)
ASYNC(cuGraphUpload)

GATED(cuTensorMapEncodeTiled)
GATED(cuTensorMapEncodeIm2col)
GATED(cuTensorMapEncodeIm2colWide)
GATED(cuTensorMapReplaceAddress)
GATED(cuTexObjectCreate)
GATED(cuTexRefSetAddress_v2)
GATED(cuTexRefSetAddress2D_v2)
GATED(cuTexRefSetAddress2D_v3)
GATED(cuMemGetAccess)
GATED(cuMemGetInfo_v2)
GATED(cuCtxGetLimit) /* a sleep sets the stack limit to 0, and back */
GATED(cuCtxSetLimit)

/* The driver's lock does not stop the calls that ask whether work has ended, and they crash a
 * process that is checkpointed. JAX makes one every few seconds. pools.c has those that wait for
 * the work. */
ASYNC(cuStreamQuery)
GATED(cuEventQuery)
TWO_GATED(cuEventElapsedTime)
ASYNC(cuEventRecord)
ASYNC(cuEventRecordWithFlags)
ASYNC(cuStreamWaitEvent)

/* Hooks without a name, for such calls that a later driver adds. */
#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define SPARES(X) EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) /* 0 to 31, in octal */

static int(*spare_functions[32]) PARAMETERS;

#define DEFINE_SPARE(index)                  \
  static int spare_##index PARAMETERS {      \
    PASS_GATE(LAUNCHES);                     \
    return spare_functions[index] ARGUMENTS; \
  }
SPARES(DEFINE_SPARE)

void *gated_version_of(void *real) {
#define LIST_SPARE(index) spare_##index,
  static void *const hooks[] = {SPARES(LIST_SPARE)};
  for (size_t i = 0; i < sizeof hooks / sizeof *hooks; i++) {
    void *taken = __sync_val_compare_and_swap(&spare_functions[i], NULL, real);
    if (!taken || taken == real) return hooks[i];
  }
  return NULL;
}
