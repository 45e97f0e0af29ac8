"""What a check has found to differ from a snapshot's inputs."""

from typing import NamedTuple

IGNORE_ADVICE = "If it is meant to differ, name it in ignore= or --snapshot-ignore"
RENEW_ADVICE = (
    "If it is meant to differ, read it again in after_restore(), or name it in ignore= or "
    "--snapshot-ignore"
)


class Change(NamedTuple):
    text: str
    # Whether each replica may have a value of its own, as of a credential or a pod's name.
    per_replica: bool = False
