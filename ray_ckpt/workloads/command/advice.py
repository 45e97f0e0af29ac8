"""Rewrites the lifecycle's advice in the log: a command has no hooks to put code in."""

import logging
import re

_ABOUT_HOOKS = r"(?<=\. )[^.]*\b(before_snapshot|after_restore|canary)\(\)[^.[]*\."


def install(*, as_flags: bool) -> None:
    """For a process that runs one command and no other workload."""

    def rewrite(record: logging.LogRecord) -> bool:
        text = record.getMessage().replace("read it again in after_restore(), or ", "")
        text = re.sub(_ABOUT_HOOKS, "See docs/launch.md.", text)
        text = re.sub(" or --snapshot-(ignore|version)", "", text)
        for name in ("version", "depends_on", "ignore") if as_flags else ():
            text = re.sub(rf"\b{name}=(?=[ .,]|$)", f"--{name.replace('_', '-')}", text)
        record.msg, record.args = text, ()
        return True

    logging.getLogger("ray_ckpt").addFilter(rewrite)
