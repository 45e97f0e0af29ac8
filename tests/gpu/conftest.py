import ctypes.util
import glob
import os
import sys

import pytest

from ray_ckpt.gpu.devices import Devices
from tests.support import cuda
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def simulated_libraries(tmp_path_factory):
    """Each folder that imports this fixture runs it again, and a build takes seconds."""
    if not (folder := tmp_path_factory.getbasetemp() / "simulated-driver").exists():
        folder.mkdir()
        cuda.build(folder)
    return folder


@pytest.fixture
def simulated(simulated_libraries, tmp_path, monkeypatch):
    """Processes started from here on find a simulated GPU."""
    machine = cuda.Simulated(simulated_libraries, tmp_path / "gpu")
    for name, value in {**machine.environment, "TEST_CUDA_RUNTIME": machine.runtime}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return machine


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    """Either driver. A real GPU must be otherwise idle."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
    else:
        monkeypatch.setenv("TEST_CUDA_RUNTIME", real_runtime())
    return Meter()


def real_runtime():
    places = ["/usr/local/cuda/lib64", *(f"{folder}/nvidia/*/lib" for folder in sys.path)]
    found = [path for place in places for path in glob.glob(f"{place}/libcudart.so.*")]
    return found[0] if found else ctypes.util.find_library("cudart")


class Meter:
    """Memory in use on the first visible GPU, beyond what was when this was made."""

    def __init__(self):
        self._host = Devices(os.environ)
        self._idle = self.free

    @property
    def free(self):
        return self._host.free()[0]

    @property
    def used(self):
        return self._idle - self.free

    def wait_until_idle(self):
        # A real driver keeps a few pages for every process that has it open.
        eventually(lambda: self.used < 6 << 20)
