"""Connects a private network to the outside through pasta, which needs no change to the host."""

import os

from ray_ckpt.process.init import linux
from ray_ckpt.process.init.children import Children

# Fixed, so that a restored socket finds its address, and link-local, so that they hide no host.
ADDRESS, HOST, RESOLVER = "169.254.2.1", "169.254.2.2", "169.254.2.3"


class WayOut:
    """Starts pasta at once, so that it comes up beside the restore."""

    def __init__(
        self, children: Children, pasta: str, host_network: int, host_ports: list[int], run_dir: str
    ) -> None:
        self._children, self._run_dir = children, run_dir
        self._log = os.memfd_create("pasta")
        argv = [pasta, "--quiet", "--config-net", "--ipv4-only", "--runas", "0:0"]
        argv += ["--address", ADDRESS, "--netmask", "24", "--gateway", HOST]
        argv += ["--dns-forward", RESOLVER, "--no-netns-quit", "--netns", "/proc/1/ns/net"]
        for ports in ("--tcp-ports", "--udp-ports", "--udp-ns"):
            argv += [ports, "none"]
        argv += ["--tcp-ns", ",".join(map(str, host_ports)) or "none"]
        output = (self._log, self._log)
        self._pid = children.start(argv, {}, output, lambda: linux.setns(host_network))

    def wait(self) -> str | None:
        """Why there is no way out, if so. pasta goes into the background once it is ready."""
        if self._children.wait(self._pid, 20) != 0:
            said = os.pread(self._log, 4096, 0).decode(errors="replace").split("\n")
            return "pasta failed: " + ("; ".join(filter(None, said)) or "it did not answer")
        self._forward_resolver()
        return None

    def _forward_resolver(self) -> None:
        """A resolver on the host's loopback (systemd's, Docker's) is out of reach by its address."""
        try:
            with open("/etc/resolv.conf") as settings:
                lines = settings.readlines()
        except OSError:
            return
        servers = [line for line in lines if line.startswith("nameserver")]
        if servers and servers[0].split()[-1].startswith("127."):
            ours = f"{self._run_dir}/roots/resolv.conf"
            with open(ours, "w") as settings:
                settings.writelines(line for line in lines if line not in servers)
                settings.write(f"\nnameserver {RESOLVER}\n")
            os.chmod(ours, 0o644)
            linux.mount(ours, "/etc/resolv.conf", flags=linux.BIND)
