"""Decides at capture how each copy gets new generators, or that the engine cannot be copied."""

import fnmatch
from collections.abc import Collection, Iterator

from ray_ckpt.errors import NotCapturable
from ray_ckpt.native import library_path
from ray_ckpt.node import elf
from ray_ckpt.randomness import (
    abseil,
    chacha,
    draws,
    dump,
    forks,
    java,
    libraries,
    node,
    openssl,
    twister,
)
from ray_ckpt.randomness.draws import Action, Site
from ray_ckpt.randomness.dump import DumpedProcess
from ray_ckpt.randomness.generator import Generator, Write
from ray_ckpt.sandbox.resources import Resources
from ray_ckpt.sandbox.supervisor.messages import Renewal
from ray_ckpt.snapshot.launch import Launch

_ALLOW = "random:"  # in `ignore`, before the name of a program or library
_SMALLEST_SEED = 4  # a shorter draw only tests that the kernel has the call
_SMALLEST_KEY = 16  # a generator for keys takes at least this many bytes
_LARGEST_HASH_SEED = 24  # CPython's

_UNKNOWN = "took entropy for what may be a random generator that ray-ckpt cannot renew"
_UNWATCHED = (
    "may hold a random generator that ray-ckpt cannot see, because it is linked statically or "
    "does not load LD_PRELOAD"
)
_PYTHON = (
    "has random generators that ray-ckpt renews only in Python 3.11 or later, started without -E, "
    "-I or -S and with PYTHONPATH passed on"
)
_NODE = "keeps random bytes that ray-ckpt cannot renew, because it did not take NODE_OPTIONS"


def preload(run_folder: str) -> list[str]:
    """The libraries that must come first in the LD_PRELOAD of an engine that is to be captured."""
    node.install(run_folder)
    return [library_path("entropy")]


def renewals(
    resources: Resources, launch: Launch, with_agent: Collection[int], folder: str
) -> list[Renewal]:
    """The writes that renew the generators in CRIU's images, which are in `folder`.

    `with_agent` has the PIDs of the Python processes, whose own generators their agents renew.
    Raises NotCapturable if copies might still repeat each other.
    """
    held = {name: file.path for name, (_, file) in resources.held.items()}
    allowed = [it.removeprefix(_ALLOW) for it in launch.ignore if it.startswith(_ALLOW)]
    writes: dict[tuple[int, int], Renewal] = {}
    doubts: dict[str, str] = {}
    try:
        threads = dump.thread_ids(folder)
        for process in dump.processes(folder, held, launch):
            survey = _Survey(process, threads, has_agent=process.pid in with_agent)
            for write in survey.writes():
                writes[process.pid, write.address] = (process.pid, *write)
            for path, doubt in survey.doubts():
                name = libraries.name_of(path)
                if not any(fnmatch.fnmatchcase(name, pattern) for pattern in allowed):
                    doubts.setdefault(name, doubt)
    except (ValueError, LookupError, FileNotFoundError) as error:
        raise NotCapturable(
            f"its random generators cannot be renewed, because CRIU's images have an unknown form "
            f"({error}).",
            fix="Install a supported CRIU with `ray-ckpt setup`.",
        ) from error
    if doubts:
        causes = "; ".join(f"{name} {doubt}" for name, doubt in sorted(doubts.items()))
        entries = " and ".join(f"'{_ALLOW}{name}'" for name in sorted(doubts))
        raise NotCapturable(
            f"{causes}. Copies could then repeat each other's keys, tokens or identifiers.",
            fix=lambda front_end: (
                f"If that does no harm, name {entries} in the {front_end.spell('ignore')} option."
            ),
        )
    return list(writes.values())


class _Survey:
    """The generators found in one process, and the entropy that may have seeded unknown ones."""

    def __init__(self, process: DumpedProcess, threads: set[int], *, has_agent: bool) -> None:
        self._process = process
        self._draws = draws.read(process)
        self._is_go = not has_agent and elf.is_go(process.program)
        sites = self._draws.sites if self._draws else []
        self._sites = [
            site for site in sites if not (has_agent and libraries.is_renewed_by_agent(site.path))
        ]

        needles = {*openssl.NEEDLES, *(it for site in self._sites for it in site.samples)}
        round_keys = abseil.needles(process, self._sites)
        needles.update(round_keys)
        twisters = twister.candidates(self._sites)
        needles.update(twisters)
        if self._is_go:
            needles.update(chacha.GO_NEEDLES)
        if self._draws and self._draws.is_node:
            needles.add(node.NEEDLE)
        if any(libraries.name_of(site.path) == java.LIBRARY for site in self._sites):
            needles.update(java.NEEDLES)
        self._found = found = process.find(needles)
        self._generators: list[Generator] = [
            *openssl.find(process, found, threads),
            *forks.wiped_pages(process, sites),
            *forks.handlers(process, sites),
            *abseil.find(process, found, round_keys),
            *chacha.in_rust(process, found, self._sites),
            *chacha.in_go(process, found, threads),
            *node.find(process, found),
        ]
        self._twister_seeds = set()
        for draw, generator in twister.find(process, found, twisters):
            self._twister_seeds.add(draw)
            self._generators.append(generator)

    def writes(self) -> Iterator[Write]:
        for generator in self._generators:
            yield from generator.writes
        if self._draws:
            yield Write(self._draws.stop_flag, 1, b"\1")

    def doubts(self) -> Iterator[tuple[str, str]]:
        """The path of each program or library that may repeat itself in copies, and why."""
        program = self._process.program
        # Go's crypto/rand asks the kernel each time.
        if not self._draws and not self._is_go and not libraries.is_accepted(program):
            yield program, _UNWATCHED
        is_like_node = libraries.name_of(program) == "bun" or (self._draws and self._draws.is_node)
        if is_like_node and not self._found[node.NEEDLE]:
            yield program, _NODE
        for path in {area.path for area in self._process.areas}:
            if libraries.has_unwatched_random_device(path):
                yield path, _UNWATCHED
        for site in self._sites:
            if site.took_entropy and not self._is_explained(site):
                yield site.path, _PYTHON if libraries.is_python(site.path) else _UNKNOWN

    def _is_explained(self, site: Site) -> bool:
        """Whether the entropy that this site took is harmless, or seeded a generator we renew."""
        if libraries.is_accepted(site.path):
            return True
        if libraries.name_of(site.path) == java.LIBRARY:
            return not java.has_seeded_generator(self._found)
        if site.samples and site.has_all_samples and self._twister_seeds.issuperset(site.samples):
            return True
        if site.action == Action.DREW_IN_CPP:
            return False
        is_renewed = any(generator.path == site.path for generator in self._generators)
        if site.action == Action.OPENED_DEVICE:
            # The CUDA runtime opens /dev/urandom, and is linked into many libraries and programs.
            return is_renewed or libraries.has_cuda_runtime(site.path)
        if site.action == Action.SEEDED_LIBC:
            return False
        if site.detail < _SMALLEST_SEED or self._is_hash_seed(site):
            return True
        if libraries.is_rust(site.path):  # its hash tables take 16 or 64 bytes
            return site.detail != chacha.KEY_SIZE or (is_renewed and site.has_all_samples)
        if is_renewed and site.detail >= _SMALLEST_KEY:
            return True
        return site.path != self._process.program and libraries.has_cuda_runtime(site.path)

    def _is_hash_seed(self, site: Site) -> bool:
        """A hash table keeps its short seed as it was drawn. A generator changes it."""
        assert self._draws
        table = self._draws.addresses
        is_kept = (any(at not in table for at in self._found[it]) for it in site.samples)
        return site.detail <= _LARGEST_HASH_SEED and bool(site.samples) and all(is_kept)
