"""What we know about the programs and libraries that ask for entropy."""

import fnmatch
import os

from ray_ckpt.node.elf import contains

_NVIDIA = (
    "libcuda* libcublas* libcudnn* libcufft* libcufile* libcupti* libcurand* libcusolver* "
    "libcusparse* libcutensor* libnccl* libnv* nvidia-* nvshmem*"
)
# Programs and libraries that may take entropy without preventing a snapshot, listed under the
# reason why that is harmless. A pattern with a slash matches the path, and any other the name.
_ACCEPTED = {
    "They name their own handles and sockets with it.": (
        f"{_NVIDIA} */nvidia/* */nvidia_*/* libtorch* libshm libgloo* libgomp* libomp* libiomp* "
        "libuc[mpst] libuc[mpst]-* libuct_* libucc* libfabric* libibverbs* "
        "libmpi* libopen-pal* libpmix*"
    ),
    "These compilers name their temporary files with it.": (
        "libLLVM* libMLIR* libtvm* */triton/* */llvmlite/* */tilelang/* */cutlass/* */_mlir_libs/* "
        "*/deep_gemm/* */deep_ep/*"
    ),
    "They seed hash tables or the allocator with it.": (
        "libexpat* pyexpat _elementtree libxml2* */lxml/* libjson-c* libjansson* libmimalloc* "
        "libjemalloc* libtcmalloc* */pyarrow/*"
    ),
    "They keep no generator, and ask the kernel each time.": (
        "libc libstdc++* libc++* libgcc_s* libuuid* libsodium* */nacl/* libuv* */uvloop/* "
        "libsystemd* libudev* libnss_* libzmq* "
        "sh ash dash bash ksh zsh busybox"
    ),
    "They use it for DNS queries, or to seed Abseil's generators, which are renewed.": (
        "libcares* libgrpc* libabsl* */grpc/* */ray/*"
    ),
    "llama.cpp seeds a new generator for each request and for each identifier.": (
        "llama-server libllama* libmtmd*"
    ),
    "Their ThreadRng is renewed if it still exists, and they keep no other generator.": (
        "*/hf_xet/* */tokenizers/*"
    ),
}
_PATTERNS = " ".join(_ACCEPTED.values()).split()
_PYTHON = ["python*", "libpython*"]
_RENEWED_BY_AGENT = [*_PYTHON, "libc10*", "libsqlite3*", "_sqlite3"]
_COUNT_FORKS = ["libgnutls*", "libbsd*", "libcrypto*"]  # the last is LibreSSL's


def name_of(path: str) -> str:
    """The name that messages print and that `ignore` takes. A library's has no version."""
    name = os.path.basename(path).removesuffix(" (deleted)")
    return name.partition(".")[0] if name.endswith(".so") or ".so." in name else name


def is_accepted(path: str) -> bool:
    return _matches(path, _PATTERNS)


def is_nvidia(path: str) -> bool:
    return _matches(path, _NVIDIA.split()) or has_cuda_runtime(path)


def is_renewed_by_agent(path: str) -> bool:
    """In a Python process, lifecycle/inside/generators.py takes care of these."""
    return _matches(path, _RENEWED_BY_AGENT)


def is_python(path: str) -> bool:
    return _matches(path, _PYTHON)


def counts_forks(path: str) -> bool:
    """Whether its fork handler does nothing but make its generator reseed."""
    return _matches(path, _COUNT_FORKS)


def has_cuda_runtime(path: str) -> bool:
    """nvcc links a copy of libcudart into each library that it builds."""
    return contains(path, b"\0.nvFatBinSegment\0") or contains(path, b"\0cudaErrorStubLibrary\0")


def has_unwatched_random_device(path: str) -> bool:
    """Whether it has its own copy of C++'s std::random_device, which we cannot intercept."""
    message = b"random_device::random_device(const std::string&)"
    return not is_accepted(path) and contains(path, message) and not has_cuda_runtime(path)


def is_rust(path: str) -> bool:
    return contains(path, b"/rustc/") or contains(path, b"RUST_BACKTRACE")


def _matches(path: str, patterns: list[str]) -> bool:
    name = name_of(path)
    return any(fnmatch.fnmatchcase(path if "/" in it else name, it) for it in patterns)
