"""The types of the messages between the owner and the supervisor."""

from typing import TypedDict

from ray_ckpt.node.process_settings import ProcessSettings

# A blob of memory pages: its name, size, chunk size, checksums and extents (see criu/pages.py).
PageBlob = tuple[str, int, int, bytes, bytes]
# A write to a random generator's state: PID, address, size, and the bytes or None for random ones.
Renewal = tuple[int, int, int, bytes | None]


class Config(TypedDict):
    isolated: bool
    private_network: bool
    pasta: str | None
    host_ports: list[int]
    run_dir: str
    roots: dict[str, str]
    temporary: str  # the host's temporary folder
    uid: int
    gid: int
    groups: list[int]
    settings: ProcessSettings


class RestorePlan(TypedDict):
    argv: list[str]
    linked: list[str]  # the names of the large image files, which CRIU reads in their blobs
    inherited: list[str]  # CRIU's names for the files that it gets as descriptors
    folders: dict[str, str]  # CRIU's name for each working folder, and its path
    pipes: list[str]  # CRIU's names for the original's stdout and stderr
    kernel_facts: bytes
    timeout: float


class ProcessTable(TypedDict):
    """Rows with the fields of the classes in sandbox.resources."""

    processes: list[dict[str, object]]
    files: list[dict[str, object]]
    sockets: list[dict[str, object]]
