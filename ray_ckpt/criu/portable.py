"""Takes out of CRIU's images what belongs to the capturing pod and would fail in another.

The numbers are those of the fields in CRIU's images/*.proto.
"""

import glob
import os
from collections.abc import Callable, Collection

from ray_ckpt.criu import protobuf
from ray_ckpt.criu.protobuf import Message

_LSM_TYPE, _SELINUX = 6, 1
_THREAD_CORE, _CREDS, _PROCESS_LABEL, _SOCKET_CREATE_LABEL, _SOCKET_LABEL = 5, 10, 15, 16, 5
_INET_SOCKET, _INODE, _SOURCE_PORT, _SOURCE_ADDRESS = 4, 2, 7, 11
_REGULAR_FILE, _FLAGS = 3, 2


def drop_selinux_labels(folder: str) -> None:
    """Each pod has its own label, and may set no other. Without one, a copy inherits its pod's."""
    with open(f"{folder}/inventory.img", "rb") as file:
        inventory = protobuf.decode(file.read()[8:])  # one message, after a magic and a size
    if _SELINUX not in inventory.get(_LSM_TYPE, []):
        return

    def of_process(creds: Message) -> None:
        creds.pop(_PROCESS_LABEL, None)
        creds.pop(_SOCKET_CREATE_LABEL, None)

    edit(folder, "core-*.img", [_THREAD_CORE, _CREDS], of_process)
    edit(folder, "fdinfo-*.img", [], lambda descriptor: descriptor.pop(_SOCKET_LABEL, None))


def drop_ports(folder: str, inodes: Collection[int]) -> None:
    """Leave these sockets unbound, so that the kernel gives each copy a port of its own."""

    def unbind(sock: Message) -> None:
        if protobuf.number(sock, _INODE) in inodes:
            sock[_SOURCE_PORT], sock[_SOURCE_ADDRESS] = [0], [0] * len(sock[_SOURCE_ADDRESS])

    if inodes:
        edit(folder, "files.img", [_INET_SOCKET], unbind)


def drop_nofollow(folder: str) -> None:
    """CRIU opens a file that we hand it through a link in /proc, with the flags that it had."""

    def follow(file: Message) -> None:
        file[_FLAGS] = [protobuf.number(file, _FLAGS) & ~os.O_NOFOLLOW]

    edit(folder, "files.img", [_REGULAR_FILE], follow)


def edit(folder: str, images: str, fields: list[int], change: Callable[[Message], object]) -> None:
    """Call `change` on each message that lies down this path of fields."""

    def edited(data: int | bytes, path: list[int]) -> bytes:
        message = protobuf.decode(data)
        if not path:
            change(message)
        elif path[0] in message:
            message[path[0]] = [edited(inner, path[1:]) for inner in message[path[0]]]
        return b"".join(_encode(field, it) for field, values in message.items() for it in values)

    for name in glob.glob(images, root_dir=folder):
        magic, messages = protobuf.read_image(f"{folder}/{name}")
        protobuf.write_image(f"{folder}/{name}", magic, [edited(it, fields) for it in messages])


def _encode(field: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return protobuf.encode({field: value})
    head = protobuf.encode({field: len(value)})
    return bytes([head[0] | 2]) + head[1:] + value  # the wire type of bytes
