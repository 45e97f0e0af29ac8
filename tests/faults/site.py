"""Where a fault run takes place: stores, nodes and owners, in a mount namespace of its own."""

import hashlib
import json
import os
import queue
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from ray_ckpt.process.init import linux
from ray_ckpt.process.init.children import descendants
from ray_ckpt.store import checking, collect, inventory
from ray_ckpt.store.repository import Repository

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
    def __init__(self, top, bucket):
        self.bucket, self.disk, self.temporary = bucket, top / "disk", top / "tmp"
        self.data = {store: top / f"{store}.weights" for store in ("local", "s3")}
        self.urls = {"local": str(self.disk / "store"), "s3": bucket.url}
        self._spared, self._nodes = set(alive(os.getpid())), 0
        linux.adopt_orphans()
        linux.unshare(linux.NEWNS)
        # Nothing reaches the host, but a mount that escapes from a sandbox shows here.
        linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
        linux.mount("", "/", flags=linux.RECURSIVE | MS_SHARED)
        for folder in (self.disk, self.temporary, Path("/dev/shm")):
            folder.mkdir(exist_ok=True)
            linux.mount("tmpfs", str(folder), "tmpfs", options="size=256m,mode=700")
        self._mounts = self._mounted()

    def new_node(self):
        self._nodes += 1
        return self.disk / f"node-{self._nodes}"

    def repository(self, store):
        return Repository(self.urls[store], self.bucket.options if store == "s3" else {})

    def check_snapshots(self, store):
        """Whatever can be seen is whole."""
        repository = self.repository(store)
        for item in inventory.survey(repository.catalog):
            if item.state != "unfinished" and (harm := checking.verify(repository, item.folder)):
                raise Broken(f"half-visible snapshot {item.folder}: {harm}")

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

    def check_files(self, store):
        """After a garbage collection, one snapshot is all that the store holds."""
        catalog = self.repository(store).catalog
        policy = collect.Policy(keep=1, grace=0, unfinished_after=0)
        collect.carry_out(catalog, collect.plan(inventory.survey(catalog), policy, in_place=True))
        kept = (*(item.folder for item in inventory.survey(catalog)), "_logs/")
        if store == "s3":
            names = self.bucket.files() + self.bucket.open_uploads()
        else:
            root = self.disk / "store"
            names = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
        left = [name for name in names if not name.startswith(kept)]
        left += [str(path) for path in self.disk.glob("node-*/**/_limbo/*")]
        if left or len(kept) != 2:
            raise Broken(f"leaked files: {left}, beside {kept}")

    def forget_nodes(self):
        for node in self.disk.glob("node-*"):
            shutil.rmtree(node)

    def _mounted(self):
        return {line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()}


class Owner:
    """One run of owner.py. Each answer that it reports is checked."""

    def __init__(self, site, store, node, mode, *flags, store_timeout=60):
        self.messages = queue.Queue()
        self._weights = hashlib.sha256(site.data[store].read_bytes()).hexdigest()
        env = os.environ | site.bucket.environment
        env |= {"RAY_CKPT_STORE": site.urls[store], "RAY_CKPT_STORE_TIMEOUT": str(store_timeout)}
        env |= {"RAY_CKPT_CACHE_DIR": str(node), "TMPDIR": str(site.temporary)}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tests.faults.owner", site.data[store], mode, *flags],
            cwd=Path(__file__).parents[2],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.output, self.outcomes, self.last = [], [], None
        threading.Thread(target=self._read, daemon=True).start()

    def follow(self, on_pause=None):
        """Wait for the end, and return the last outcome: None if the owner died before one."""
        try:
            while (message := self._next()) is not None:
                if "paused" in message:
                    on_pause(message)
                elif "outcome" in message:
                    self.outcomes.append(self._checked(message["outcome"]))
                elif (last := message)["descriptors"]:
                    raise Broken(f"leaked descriptors: {last['descriptors']}")
                else:
                    self.last = last
            if self.process.wait() not in (0, -9):
                raise Broken(f"crash of the owner: {''.join(self.output)[-2000:]}")
        finally:
            self.process.kill()
            self.process.wait()
            with suppress(OSError):
                self.process.stdin.close()
        return self.outcomes[-1] if self.outcomes else None

    def go_on(self):
        with suppress(OSError):
            os.write(self.process.stdin.fileno(), b"\n")

    def _checked(self, outcome):
        if outcome["origin"] == "error":
            return outcome
        if outcome["weights"] != self._weights or outcome["heap"] != outcome["token"]:
            raise Broken(f"wrong answer: {outcome}")
        return outcome

    def _next(self):
        try:
            return self.messages.get(timeout=PATIENCE)
        except queue.Empty:
            raise Broken(
                f"hang: {alive(self.process.pid)} {''.join(self.output)[-2000:]}"
            ) from None

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith(b'{"'):
                    self.messages.put(json.loads(line))
                else:
                    self.output.append(line.decode(errors="replace"))
        self.messages.put(None)
