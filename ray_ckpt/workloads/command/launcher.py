"""The main function of `ray-ckpt launch`."""

from typing import NoReturn

from ray_ckpt.settings import Options
from ray_ckpt.workloads.command.public import PublicPort
from ray_ckpt.workloads.command.spec import Spec
from ray_ckpt.workloads.command.workload import CommandServer, StartFailed
from ray_ckpt.workloads.server import launcher
from ray_ckpt.workloads.server.progress import Progress

_DRAIN_SECONDS = 30


def main(spec: Spec, address: tuple[str, int] | None, options: Options) -> NoReturn:
    def run(shown: Progress) -> int:
        server = CommandServer(spec, shown, ignore=options.ignore)
        if not options.publishing:
            server.public = PublicPort(address, spec.port)
        try:
            status = launcher.serve(server, options, shown)
        except StartFailed as error:
            shown.say(f"error: {error}")
            return error.status
        if server.public and server.public.relay:
            server.public.relay.drain(_DRAIN_SECONDS)
        return status

    launcher.exit_after("ray-ckpt", run)
