"""A simulated CUDA driver, runtime and NVML, so that the GPU logic is tested without a GPU.

A process finds them through the environment that `Simulated.environment` gives.
"""

import fcntl
import subprocess
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
CONTEXT_SIZE = 8 << 20
STACK_SIZE = 1024 * 8 * 8  # 1 KiB for each of 8 threads on each of 8 multiprocessors


def compile_library(output: Path, *arguments: object) -> None:
    flags = ["-O2", "-std=gnu11", "-Wall", "-Werror", "-fvisibility=hidden", "-fPIC", "-shared"]
    include = f"-I{HERE.parents[2] / 'native'}"
    subprocess.run(["cc", *flags, include, "-o", output, *map(str, arguments)], check=True)


def build(folder: Path) -> Path:
    sources = [source for source in HERE.glob("*.c") if source.name != "runtime.c"]
    # It has no soname, so a process that loaded it by path can still load the real one by name.
    compile_library(folder / "libcuda.so.1", *sources, "-pthread")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    driver = [f"-L{folder}", "-l:libcuda.so.1"]
    compile_library(folder / "libcudart.so.13", HERE / "runtime.c", *driver)
    return folder


class Simulated:
    """A machine with GPUs. A GPU is a number, and its UUID repeats that byte."""

    def __init__(self, libraries: Path, folder: Path) -> None:
        self.folder = folder
        for name in ("dev", "flags", "memory"):
            (folder / name).mkdir(parents=True)
        (folder / "dev/nvidiactl").touch()
        (folder / "events").touch()
        self.runtime = str(libraries / "libcudart.so.13")
        self.environment = {"LD_LIBRARY_PATH": str(libraries), "SIMULATED_GPUS": str(folder)}
        # Its memory is in files. As the driver's cache they are no inputs, as a device is none.
        self.environment["CUDA_CACHE_PATH"] = str(folder)
        self.equip()

    def equip(self, gpus=(1,), capacity=4 << 30, driver="580.1.2"):
        """Become another machine."""
        (self.folder / "host").write_text(" ".join(map(str, [driver, capacity, *gpus])))

    @staticmethod
    def uuid(gpu):
        return "GPU-" + "-".join(f"{gpu:02x}" * count for count in (4, 2, 2, 2, 6))

    @property
    def events(self):
        return (self.folder / "events").read_text().split()

    @property
    def driver_restores(self):
        return self.events.count("restore")

    @contextmanager
    def behaving(self, *flags):
        """busy: a kernel does not end. deaf: the lock ignores its limit. refuse: no checkpoint.

        no-pairs: a restore rejects any GPU pair. no-rdma: the GPU cannot do GPUDirect RDMA.
        """
        paths = [self.folder / "flags" / flag for flag in flags]
        for path in paths:
            path.touch()
        try:
            yield
        finally:
            for path in paths:
                path.unlink()

    @contextmanager
    def occupied(self, size, gpu=1):
        """Another program holds this much memory."""
        with open(self.folder / f"memory/{gpu}-other", "wb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(size)
            yield
