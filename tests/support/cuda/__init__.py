"""A simulated CUDA driver, runtime, NVML and NCCL, so that the GPU logic is tested without a GPU.

A process finds them through the environment that `Simulated.environment` gives. ranks.py has a
program with several ranks.

The driver refuses to checkpoint a process that shares GPU memory (CUDA IPC, or a communicator that
is not suspended or was made with NCCL_CUMEM_ENABLE=0) or has a multicast object (NCCL makes one on
an NVSwitch node unless NCCL_NVLS_ENABLE=0). It also refuses to checkpoint a rank while another is
not locked, and to unlock one while another is not restored.
"""

import fcntl
import subprocess
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
CONTEXT_SIZE = 8 << 20
STACK_SIZE = 1024 * 8 * 8  # 1 KiB for each of 8 threads on each of 8 multiprocessors
EIGHT_GPUS = (1, 2, 3, 4, 5, 6, 7, 8)
EIGHT_OTHER_GPUS = (11, 12, 13, 14, 15, 16, 17, 18)
# How a machine's GPUs are linked: all by NVLink, with multicast; neighbours (0 and 1, 2 and 3) by
# NVLink; or none. Neighbours always share a PCIe switch, and each four GPUs a processor.
LINKS = ("nvswitch", "bridges", "pcie")


def compile_library(output: Path, *arguments: object) -> None:
    flags = ["-O2", "-std=gnu11", "-Wall", "-Werror", "-fvisibility=hidden", "-fPIC", "-shared"]
    include = f"-I{HERE.parents[2] / 'native'}"
    subprocess.run(["cc", *flags, include, "-o", output, *map(str, arguments)], check=True)


def build(folder: Path) -> Path:
    sources = [source for source in HERE.glob("*.c") if source.stem not in ("runtime", "nccl")]
    # It has no soname, so a process that loaded it by path can still load the real one by name.
    compile_library(folder / "libcuda.so.1", *sources, "-pthread", "-Wl,-Bsymbolic")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    driver = [f"-L{folder}", "-l:libcuda.so.1"]
    compile_library(folder / "libcudart.so.13", HERE / "runtime.c", "-Wl,-Bsymbolic")
    (folder / "old").mkdir()
    for place, version in ((folder, 23007), (folder / "old", 22705)):
        options = [f"-DVERSION={version}", "-O1", "-pthread", "-Wl,-soname,libnccl.so.2"]
        compile_library(place / "libnccl.so.2", HERE / "nccl.c", *options, *driver)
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
        self.nccl = str(libraries / "libnccl.so.2")  # 2.30.7, which is also found by its name
        self.old_nccl = str(libraries / "old/libnccl.so.2")  # 2.27.5, without ncclCommSuspend
        self.environment = {"LD_LIBRARY_PATH": str(libraries), "SIMULATED_GPUS": str(folder)}
        # Its memory is in files. As the driver's cache they are no inputs, as a device is none.
        self.environment["CUDA_CACHE_PATH"] = str(folder)
        self.equip()

    def equip(self, gpus=(1,), capacity=4 << 30, driver="580.1.2", links="nvswitch"):
        """Become another machine."""
        fields = [driver, capacity, LINKS.index(links), *gpus]
        (self.folder / "host").write_text(" ".join(map(str, fields)))

    @staticmethod
    def uuid(gpu):
        return "GPU-" + "-".join(f"{gpu:02x}" * count for count in (4, 2, 2, 2, 6))

    @property
    def events(self):
        return (self.folder / "events").read_text().split()

    @property
    def driver_restores(self):
        return self.events.count("restore")

    @property
    def driver_checkpoints(self):
        return self.events.count("checkpoint")

    @property
    def steps_too_early(self):
        """How often a rank was to be checkpointed or unlocked before the others were ready."""
        return self.events.count("too-early")

    @property
    def faults(self):
        """How many collectives ran in a restored process whose ranks share a GPU (Xid 109)."""
        return self.events.count("fault")

    @contextmanager
    def behaving(self, *flags):
        """busy: a kernel does not end. deaf: the lock ignores its limit. refuse: no checkpoint.

        no-pairs: a restore rejects any GPU pair. no-rdma: the GPU cannot do GPUDirect RDMA.
        no-topology: NVML cannot tell how GPUs are linked. In a process that the driver has
        restored, wrong-sums: an all-reduce leaves a rank out; resume-hangs: ncclCommResume waits;
        resume-skips-peer: it only warns that it cannot map a peer's buffer, and reports success.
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
