"""A counter that lives only on the GPU. Each UDP datagram increments it and gets the new value.

    ray-ckpt run -- python examples/udp_counter.py 10000

It needs only the NVIDIA driver, and knows nothing of ray-ckpt.
"""

import ctypes
import socket
import sys

cuda = ctypes.CDLL("libcuda.so.1")
SIZE = ctypes.c_size_t(8)


def call(name: str, *args: object) -> None:
    if status := getattr(cuda, name)(*args):
        sys.exit(f"{name} failed with CUDA error {status}")


def increment(counter: ctypes.c_uint64) -> int:
    value = ctypes.c_uint64()
    call("cuMemcpyDtoH_v2", ctypes.byref(value), counter, SIZE)
    value.value += 1
    call("cuMemcpyHtoD_v2", counter, ctypes.byref(value), SIZE)
    return value.value


def main(port: int) -> None:
    context, counter = ctypes.c_void_p(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(counter), SIZE)
    call("cuMemcpyHtoD_v2", counter, ctypes.byref(ctypes.c_uint64(100)), SIZE)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", port))
        print(f"Counting on port {server.getsockname()[1]}", flush=True)
        while True:
            _, client = server.recvfrom(64)
            server.sendto(b"%d\n" % increment(counter), client)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10000)
