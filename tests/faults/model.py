"""What the engines of a fault run hold."""

import hashlib
import mmap
import os


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Model:
    """Its canary looks at no memory, or it would hide a wrong restore from the run."""

    def __init__(self):
        with open("data.txt", "rb") as file:
            self.weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.heap = bytearray(os.urandom(4 << 20))
        self.token = digest(self.heap)

    def canary(self):
        return os.environ["KERNEL"]  # another value makes a node on which no snapshot restores

    def answer(self):
        return {"weights": digest(self.weights), "heap": digest(self.heap), "token": self.token}


class GpuModel(Model):
    """Both parts are on the simulated GPU."""

    def __init__(self):
        from tests.gpu.programs import Cuda

        super().__init__()
        self.cuda, self.parts = Cuda(), {}
        for name in ("weights", "heap"):
            data = bytes(getattr(self, name))
            self.parts[name] = self.cuda.malloc(len(data)), len(data)
            self.cuda.write(self.parts[name][0], data)
        self.weights.close()

    def work(self):
        """Afterwards the GPU's memory is partly the snapshot's, and partly not."""
        self.cuda.cudaSetDevice(0)
        self.heap[:64] = change = os.urandom(64)
        self.cuda.write(self.parts["heap"][0], change)
        self.token = digest(self.heap)

    def answer(self):
        self.cuda.cudaSetDevice(0)
        found = {name: digest(self.cuda.read(*part)) for name, part in self.parts.items()}
        return {**found, "token": self.token}
