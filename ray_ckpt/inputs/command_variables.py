"""Decides which variables are exempt for a launched command, which has fewer exemptions.

All of a command may be installed software, so its own reads cannot be told from a library's. And
only a Python process can be given the variables of a new launch. Any other keeps those of the
capture, and may read one long after it.
"""

from ray_ckpt.inputs import exemptions, kubelet
from ray_ckpt.snapshot.launch import Launch

_ALWAYS_EXEMPT = (exemptions.TERMINAL, exemptions.REPLICA, exemptions.OURS)
_EXEMPT_IN_SCANS = (exemptions.TERMINAL, exemptions.JOB)
# Python itself reads these. The programs that PATH led to are inputs, and the home folder is a part
# of a command's lookup key.
_EXEMPT_IN_PYTHON = ("PATH", "HOME")
# Of the account's variables, these have one meaning. An application may take TEMP for a sampling
# temperature or USERNAME for a login, or find its settings through XDG_CONFIG_DIRS.
_OF_ACCOUNT = ("USER", "LOGNAME", "LNAME", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")


def why_exempt(name: str, launch: Launch, *, by_name: bool, all_count: bool) -> str | None:
    """`all_count` says that the command may use any variable without being seen to read it."""
    reason = exemptions.reason_for("variable", name)
    if reason in _ALWAYS_EXEMPT or name == "TMPDIR":  # the sandbox has a TMPDIR of its own
        return reason
    if reason == exemptions.OF_RAY and "RAY_RAYLET_PID" in launch.env:  # in a Ray worker
        return reason
    is_harmless = not by_name or name in _OF_ACCOUNT or name in _EXEMPT_IN_PYTHON
    if reason and is_harmless and not all_count:
        return reason
    if by_name:
        return None
    if kubelet.is_service_variable(name, launch.env):
        return exemptions.REPLICA
    reason = exemptions.reason_for("scanned variable", name)
    return reason if reason in _EXEMPT_IN_SCANS else None
