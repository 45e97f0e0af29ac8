"""What NVML says of this host's GPUs. It needs no CUDA context.

Every restore uses NVML, so these few calls go through ctypes: importing pynvml would slow it down.
"""

import ctypes as C
import os
from collections.abc import Collection, Mapping

import msgspec

from ray_ckpt.errors import Unsupported
from ray_ckpt.gpu.structures import NvmlMemory, NvmlProcess

_NAME = "libnvidia-ml.so.1"
_MOST_PROCESSES = 1024  # on one GPU
_NOT_AVAILABLE = 2**64 - 1
_PEER_READS = 0  # NVML_P2P_CAPS_INDEX_READ
_PEER_NVLINK = 2  # NVML_P2P_CAPS_INDEX_NVLINK
_PEER_OK = 0  # NVML_P2P_STATUS_OK
# Each nvmlGpuTopologyLevel_t, under the name that `nvidia-smi topo -m` has for it.
_PCIE_PATHS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}


class Gpu(msgspec.Struct, frozen=True):
    uuid: str
    model: str


class Nvml:
    """We never shut NVML down: without persistence mode, that would de-initialise the GPU."""

    def __init__(self, env: Mapping[str, str]) -> None:
        """Raises Unsupported if the engine, started under `env`, would find no driver."""
        folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
        paths = (os.path.join(folder, _NAME) for folder in folders)
        try:
            self._library = C.CDLL(next(filter(os.path.exists, paths), _NAME))
        except OSError as error:
            raise Unsupported(f"No NVIDIA driver was found ({error}).") from None
        self._library.nvmlErrorString.restype = C.c_char_p
        self._call("nvmlInit_v2")

    def driver_version(self) -> str:
        return self._text("nvmlSystemGetDriverVersion")

    def gpus(self) -> list[Gpu]:
        """All GPUs that the kernel driver exposes, in PCI order."""
        count = C.c_uint()
        handle = C.c_void_p()
        found = []
        self._call("nvmlDeviceGetCount_v2", C.byref(count))
        for index in range(count.value):
            # A container's device rules hide a GPU from CUDA, but leave it in this count.
            if self._library.nvmlDeviceGetHandleByIndex_v2(index, C.byref(handle)) == 0:
                uuid = self._text("nvmlDeviceGetUUID", handle)
                found.append(Gpu(uuid, self._text("nvmlDeviceGetName", handle)))
        return found

    def memory(self, uuid: str) -> NvmlMemory:
        memory = NvmlMemory()
        self._call("nvmlDeviceGetMemoryInfo", self._handle(uuid), C.byref(memory))
        return memory

    def free(self, uuid: str) -> int:
        return int(self.memory(uuid).free)

    def used_by(self, uuid: str, pids: Collection[int]) -> int:
        """The bytes that these processes use on a GPU, or 0 if NVML cannot tell."""
        rows = (NvmlProcess * _MOST_PROCESSES)()
        count = C.c_uint(len(rows))
        try:
            gpu = self._handle(uuid)
            self._call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, C.byref(count), rows)
        except Unsupported:
            return 0
        sizes = (row.usedGpuMemory for row in rows[: count.value] if row.pid in pids)
        return sum(size for size in sizes if size != _NOT_AVAILABLE)

    def link(self, one: str, other: str) -> str:
        """Describe how two GPUs are linked, in words that do not say which GPUs they are.

        NCCL does not use PCIe between GPUs that have NVLink, so their PCIe path is left out.
        """
        pair = self._handle(one), self._handle(other)
        if self._number("nvmlDeviceGetP2PStatus", *pair, _PEER_NVLINK) == _PEER_OK:
            return "NVLink"
        level = self._number("nvmlDeviceGetTopologyCommonAncestor", *pair)
        path = "PCIe" if level is None else f"PCIe {_PCIE_PATHS.get(level, level)}"
        if self._number("nvmlDeviceGetP2PStatus", *pair, _PEER_READS) == _PEER_OK:
            return path
        return f"{path} without peer access"

    def _number(self, name: str, *args: object) -> int | None:
        """Return None if NVML cannot answer, as in some virtual machines."""
        number = C.c_int()
        return None if getattr(self._library, name)(*args, C.byref(number)) else number.value

    def _handle(self, uuid: str) -> C.c_void_p:
        handle = C.c_void_p()
        self._call("nvmlDeviceGetHandleByUUID", uuid.encode(), C.byref(handle))
        return handle

    def _text(self, name: str, *args: object) -> str:
        text = C.create_string_buffer(96)
        self._call(name, *args, text, len(text))
        return text.value.decode()

    def _call(self, name: str, *args: object) -> None:
        if code := getattr(self._library, name)(*args):
            reason = self._library.nvmlErrorString(code).decode()
            raise Unsupported(
                f"{name} failed: {reason} ({code}).", fix="Check that nvidia-smi works."
            )
