"""Removes from CRIU's images what belongs to the capturing pod, and would fail in another.

The constants are field numbers and values from CRIU's images/*.proto.
"""

import glob
import os
from collections.abc import Callable, Collection

from ray_ckpt.criu import control_sockets, protobuf
from ray_ckpt.criu.protobuf import Message
from ray_ckpt.sandbox.resources import is_control_socket

_LSM_TYPE, _SELINUX = 6, 1
_THREAD_CORE, _CREDS, _PROCESS_LABEL, _SOCKET_CREATE_LABEL, _SOCKET_LABEL = 5, 10, 15, 16, 5
_INET_SOCKET, _INODE, _SOURCE_PORT, _SOURCE_ADDRESS = 4, 2, 7, 11
_REGULAR_FILE, _FLAGS = 3, 2
_UNIX_SOCKET, _NAME, _STATE, _CONNECTED, _DELETED = 16, 11, 4, 1, 15


def drop_selinux_labels(folder: str) -> None:
    """Remove the labels, so that a copy inherits its own pod's. A pod may not set another's."""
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
            sock[_SOURCE_PORT] = [0]
            sock[_SOURCE_ADDRESS] = [0] * len(sock[_SOURCE_ADDRESS])

    if inodes:
        edit(folder, "files.img", [_INET_SOCKET], unbind)


def move_control_sockets(folder: str) -> list[str]:
    """Give the control sockets the paths that control_sockets.py expects. Returns their own."""
    paths: list[str] = []

    def move(sock: Message) -> None:
        name = sock[_NAME][0]
        path = os.fsdecode(name).rstrip("\0") if isinstance(name, bytes) else ""
        if is_control_socket(path) and protobuf.number(sock, _STATE) != _CONNECTED:
            sock[_NAME] = [os.fsencode(control_sockets.path_in_image(len(paths))) + b"\0"]
            sock.pop(_DELETED, None)  # another server on the capturing node had taken the path
            paths.append(path)

    edit(folder, "files.img", [_UNIX_SOCKET], move)
    return paths


def drop_nofollow(folder: str) -> None:
    """Clear O_NOFOLLOW, or CRIU could not reopen a passed descriptor by its link in /proc."""

    def follow(file: Message) -> None:
        file[_FLAGS] = [protobuf.number(file, _FLAGS) & ~os.O_NOFOLLOW]

    edit(folder, "files.img", [_REGULAR_FILE], follow)


def edit(folder: str, images: str, fields: list[int], change: Callable[[Message], object]) -> None:
    """Rewrite the matching images, calling `change` on each message nested under `fields`."""

    def edited(data: int | bytes, path: list[int]) -> bytes:
        message = protobuf.decode(data)
        if not path:
            change(message)
        elif path[0] in message:
            message[path[0]] = [edited(inner, path[1:]) for inner in message[path[0]]]
        return protobuf.encode_message(message)

    for name in glob.glob(images, root_dir=folder):
        magic, messages = protobuf.read_image(f"{folder}/{name}")
        protobuf.write_image(f"{folder}/{name}", magic, [edited(it, fields) for it in messages])
