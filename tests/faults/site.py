"""Where a fault run takes place: stores and nodes, in a mount namespace of its own."""

import multiprocessing
import multiprocessing.forkserver
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from ray_ckpt.sandbox.supervisor import linux
from ray_ckpt.sandbox.supervisor.children import descendants
from ray_ckpt.store import garbage, inventory
from ray_ckpt.store.chunks.directory import places
from ray_ckpt.store.repository import Repository
from ray_ckpt.store.verify import find_problems
from tests.support import cuda
from tests.support.s3 import Bucket
from tests.workloads.command.launches import compile_server

PROJECT = Path(__file__).parents[2]
PATIENCE = 180  # seconds after which anything counts as a hang
MS_SHARED = 1 << 20


class Broken(AssertionError):
    """A promise did not hold. The first word says which kind."""


def alive(root):
    """The name of each living process below `root`."""
    found = {}
    for pid in descendants(root):
        with suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition("(")[2].rpartition(") ")
            if not rest.startswith("Z"):
                found[pid] = name
    return found


class Site:
    def __init__(self, top, s3_server):
        self.top, self.s3_server = top, s3_server
        self.disk, self.temporary = top / "disk", top / "tmp"
        self._places, self._nodes = {}, 0
        linux.adopt_orphans()
        linux.unshare(linux.NEWNS)
        # Nothing reaches the host, but a mount that escapes from a sandbox shows here.
        linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
        linux.mount("", "/", flags=linux.RECURSIVE | MS_SHARED)
        for folder in (self.disk, self.temporary, Path("/dev/shm"), top / "gpu"):
            folder.mkdir(exist_ok=True)
            linux.mount("tmpfs", str(folder), "tmpfs", options="size=384m,mode=700")
        self.gpu = cuda.Simulated(cuda.build(top / "gpu"), top / "gpu/memory")
        self.gpu_environment = {**self.gpu.environment, "TEST_CUDA_RUNTIME": self.gpu.runtime}
        self.server = str(compile_server(top / "server"))
        self.environment = {"TMPDIR": str(self.temporary), "PYTHONPATH": str(PROJECT)}
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["tests.faults.owner"])
        multiprocessing.forkserver.ensure_running()
        self._mounts, self._spared = self._mounted(), set(alive(os.getpid()))

    def place(self, name):
        if name not in self._places:
            self._places[name] = Place(self, *name.split())
        return self._places[name]

    def new_node(self):
        self._nodes += 1
        return self.disk / f"node-{self._nodes}"

    def close(self):
        for place in self._places.values():
            if place.bucket:
                place.bucket.close()

    def check_host(self):
        deadline = time.monotonic() + 30
        while left := {p: n for p, n in alive(os.getpid()).items() if p not in self._spared}:
            if time.monotonic() > deadline:
                for pid in left:
                    with suppress(ProcessLookupError):
                        os.kill(pid, 9)
                raise Broken(f"leaked processes: {left}")
            time.sleep(0.02)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if mounts := self._mounted() - self._mounts:
            raise Broken(f"leaked mounts: {mounts}")
        if files := [*self.temporary.iterdir(), *Path("/dev/shm").iterdir()]:
            raise Broken(f"leaked files: {files}")

    def forget_nodes(self):
        for node in self.disk.glob("node-*"):
            shutil.rmtree(node)

    def _mounted(self):
        return {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}


class Place:
    """One kind of engine, with its data and a store of its own."""

    def __init__(self, site, subject, store):
        self.site, self.subject = site, subject
        self.data = site.top / f"{subject}-{store}/data.txt"
        self.data.parent.mkdir()
        self.bucket = Bucket(site.s3_server) if store == "s3" else None
        self.folder = site.disk / f"{subject}-store"
        self.environment = {**site.environment, "KERNEL": "old", "RAY_CKPT_STORE": str(self.folder)}
        self.environment |= self.bucket.environment if self.bucket else {}
        self.environment |= site.gpu_environment if subject == "gpu" else {}
        self.stocked = None  # the folder of the snapshot that fits the data
        # Not through the relay, so that a gc goes on while the relay holds an owner's request.
        self._direct = (
            {**self.bucket.options, "endpoint_url": site.s3_server.endpoint} if self.bucket else {}
        )
        self._shared = os.urandom(2 << 20)

    @property
    def repository(self):
        """A new one, as each command has: an old one remembers indexes that a fault deleted."""
        return Repository(self.environment["RAY_CKPT_STORE"], self._direct)

    def release(self, in_place=True):
        """New data, of which the first chunk is that of every release."""
        is_word = self.subject == "launch"
        file = self.data if in_place else self.data.with_suffix(".new")
        file.write_bytes(
            os.urandom(8).hex().encode() if is_word else self._shared + os.urandom(2 << 20)
        )
        file.replace(self.data)
        self.stocked = None

    def files(self):
        if self.bucket:
            return self.bucket.files()
        return [str(it.relative_to(self.folder)) for it in self.folder.rglob("*") if it.is_file()]

    def manifests(self):
        """Newest first."""
        return list(self.repository.manifests())

    def collect(self, **policy):
        catalog, policy = self.repository.catalog, garbage.Policy(grace=0, **policy)
        items = inventory.list_items(catalog)
        removals = garbage.plan(items, policy, lambda _: {}, in_place=not self.bucket)
        garbage.carry_out(catalog, removals, policy, dry_run=False)

    def check_snapshots(self):
        """Whatever can be seen is whole."""
        for item in inventory.list_items(self.repository.catalog):
            if item.state != "unfinished" and (harm := find_problems(self.repository, item.folder)):
                raise Broken(f"half-visible snapshot {item.folder}: {harm}")

    def check_files(self):
        """After a garbage collection, one snapshot is all that the store holds."""
        self.collect(keep=1, unfinished_after=0)
        catalog, names = self.repository.catalog, self.files()
        folders = [name.removesuffix("/manifest") for name in names if name.endswith("/manifest")]
        mapped = (folder for folder in folders if f"{folder}/chunks" in names)
        chunks = [it for folder in mapped for it in catalog.chunks.read_map(folder).chunks()]
        # After a repair, gc may keep an older copy of a chunk beside the one that the map names.
        chunks += places(catalog.chunks.entries(), {it.address for it in chunks}).values()
        shared = {it.file for it in chunks}
        kept = (*folders, "_logs/", *(f"_chunks/{file.name}." for file in shared))
        left = [name for name in names if not name.startswith(kept)]
        left += self.bucket.open_uploads() if self.bucket else []
        left += [str(path) for path in self.site.disk.glob("node-*/**/_limbo/*")]
        if left:
            raise Broken(f"leaked files: {left}, beside {kept}")
        if len(folders) != 1:
            raise Broken(f"not one snapshot in the store: {folders}")
        self.stocked = folders[0]
