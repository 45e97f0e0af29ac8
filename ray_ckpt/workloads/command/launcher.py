"""The main function of `ray-ckpt launch`."""

from typing import NoReturn

from ray_ckpt.workloads.command.public import PublicPort
from ray_ckpt.workloads.command.workload import CommandServer, StartFailed
from ray_ckpt.workloads.server.backend import Server
from ray_ckpt.workloads.server.launcher import ForegroundStarter, exit_after
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec

_DRAIN_SECONDS = 30


class _CommandStarter(ForegroundStarter):
    address: tuple[str, int] | None  # from --listen
    # None if this launch only captures and publishes a snapshot, and so serves no clients.
    public: PublicPort | None = None

    def bind(self, server: Server) -> None:
        assert isinstance(server, CommandServer)
        if not self.spec.options.publishing:
            self.public = server.public = PublicPort(self.address, self.spec.port)


def main(spec: ServerSpec, address: tuple[str, int] | None) -> NoReturn:
    def run(progress: Progress) -> int:
        # `roots` are folders whose path changes between launches. Only Ray Serve has any.
        starter = _CommandStarter(spec, progress, roots={})
        starter.address = address
        try:
            status = starter.run_to_end()
        except StartFailed as error:
            progress.say(f"error: {error}")
            return error.status
        if starter.public and starter.public.relay:
            starter.public.relay.drain(_DRAIN_SECONDS)  # its last answers may still be on the way
        return status

    exit_after("ray-ckpt", run)
