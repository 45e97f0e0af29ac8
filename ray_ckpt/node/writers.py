"""Finds out whether anyone except this user and root could change what a path leads to.

Access control lists need no check of their own. If one lets another user write a file, the kernel
sets the group's write bit in that file's mode, and that bit is checked.
"""

import errno
import os
import stat
from contextlib import suppress

_MOST_LINKS = 40  # as in the kernel
_OTHERS_MAY_ENTER = stat.S_IXGRP | stat.S_IXOTH


def other_writer(path: str) -> str | None:
    """Say how another user could change or replace `path`, or return None if no one could.

    The path is absolute, and need not exist. Every folder and link on the way to it counts,
    since whoever can write a folder can rename what is in it.
    """
    current, status = "/", os.lstat("/")
    pending = path.split("/")[::-1]
    links = 0
    while pending:
        if (name := pending.pop()) in ("", "."):
            continue
        if problem := _problem_of_parent(current, status):
            return problem
        child = os.path.normpath(os.path.join(current, name))
        try:
            child_status = os.lstat(child)
        except FileNotFoundError:
            return None
        if not stat.S_ISLNK(child_status.st_mode):
            current, status = child, child_status
            continue
        # In a sticky folder such as /tmp, the owner of a link can replace it.
        if status.st_mode & stat.S_ISVTX and (problem := _other_owner(child, child_status)):
            return problem
        links += 1
        if links > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        target = os.readlink(child)
        pending += target.split("/")[::-1]
        if os.path.isabs(target):
            current, status = "/", os.lstat("/")
    return _other_owner(current, status) or _open_permissions(current, status)


def other_writer_in(folder: str) -> str | None:
    """Like other_writer, for a folder and for the files that are directly in it."""
    if problem := other_writer(folder):
        return problem
    with suppress(FileNotFoundError, NotADirectoryError):
        if os.stat(folder).st_mode & _OTHERS_MAY_ENTER:
            names = os.listdir(folder)
            return next(filter(None, (other_writer(f"{folder}/{name}") for name in names)), None)
    return None


def _problem_of_parent(folder: str, status: os.stat_result) -> str | None:
    if problem := _other_owner(folder, status):
        return problem
    if status.st_mode & stat.S_ISVTX:  # others may add entries, but cannot rename ours
        return None
    problem = _open_permissions(folder, status)
    if problem and not status.st_mode & stat.S_IWOTH and _has_private_group(folder, status):
        return None
    return problem


def _other_owner(path: str, status: os.stat_result) -> str | None:
    if status.st_uid in (0, os.geteuid()):
        return None
    return f"{path} belongs to the user {status.st_uid}"


def _open_permissions(path: str, status: os.stat_result) -> str | None:
    if status.st_mode & stat.S_IWOTH:
        return f"any user can write {path}"
    if not status.st_mode & stat.S_IWGRP:
        return None
    if _has_acl(path):
        return f"an ACL lets others write {path}"
    return f"the group {status.st_gid} can write {path}"


def _has_acl(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _has_private_group(folder: str, status: os.stat_result) -> bool:
    """Whether this user is alone in the folder's group.

    Many distributions give each user such a group and a umask of 002, so that every folder that
    the user makes is group-writable. Root's group never counts: containers put any user in it.
    """
    import grp
    import pwd

    if status.st_gid == 0 or _has_acl(folder):
        return False
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
        group = grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    if group.gr_name != user:
        return False
    primary_members = [entry.pw_name for entry in pwd.getpwall() if entry.pw_gid == status.st_gid]
    return {*group.gr_mem, *primary_members} <= {user}
