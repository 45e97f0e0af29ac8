"""SGLang's own launcher as a supervised child, for an owner that cannot become it."""

import http.client
import os
from contextlib import closing
from typing import Any, NoReturn

from ray_ckpt.engine.info import CheckpointInfo
from ray_ckpt.engine.tree import Tree
from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import NotCapturable
from ray_ckpt.snapshot.launch import Launch
from sglang_ext.command import Command
from sglang_ext.errors import ServerExited
from sglang_ext.listen import LOOPBACK, free_port
from sglang_ext.plan import fresh_sys_path


class PlainServer(Workload):
    """Start it with the mode "off": it needs the host's network."""

    name = "SGLang"

    def __init__(self, command: Command) -> None:
        self.port = free_port()
        self._argv = [*command.plain, "--host", LOOPBACK, "--port", str(self.port)]

    def launch(self) -> Launch:
        return Launch(
            argv=self._argv, env=dict(os.environ), cwd=os.getcwd(), sys_path=fresh_sys_path()
        )

    def initialize(self, tree: Tree) -> None:
        while not self._healthy():
            if (status := tree.wait(0.25)) is not None:
                raise ServerExited(status)

    def warmup(self, tree: Tree) -> None:
        """SGLang has done its own."""

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        """It listens already."""

    def _never(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotCapturable("SGLang runs without ray-ckpt's hooks.")

    identity = canary = quiesce = resume = _never

    def _healthy(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=60)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False
