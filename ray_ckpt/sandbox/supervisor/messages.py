"""What the owner and the supervisor send each other. The supervisor imports it only for mypy."""

from typing import TypedDict

from ray_ckpt.node.process_settings import ProcessSettings

PageBlob = tuple[str, int, int, bytes, bytes]  # name, size, chunk size, checksums, extents
# A write that renews a random generator: PID, address, size, and the bytes or None for random ones.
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
    linked: list[str]  # the large images, which CRIU reads in place
    inherited: list[str]  # CRIU's names for the files that it gets as descriptors
    folders: dict[str, str]  # the same for working folders, with their paths
    pipes: list[str]
    kernel_facts: bytes
    timeout: float


class ProcessTable(TypedDict):
    """Rows with the fields of the classes in sandbox.resources."""

    processes: list[dict[str, object]]
    files: list[dict[str, object]]
    sockets: list[dict[str, object]]
