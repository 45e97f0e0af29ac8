"""A mixed pool. The other CPUs are this one, with another /proc/cpuinfo."""

from ray_ckpt.node import cpu
from tests.support.scripted import Script

OLDER = "sse4_2 avx avx2 avx512f xsave xsavec hypervisor"


def test_a_snapshot_serves_cpus_with_more_instructions_but_not_more_registers(monkeypatch):
    def become(flags, vendor="GenuineIntel"):
        monkeypatch.setattr(cpu, "_first_processor", lambda: {"flags": flags, "vendor_id": vendor})

    script = Script("")
    become(f"{OLDER} avx512_vnni")
    script.capture()
    become(f"{OLDER} avx512_vnni avx512_bf16 gfni")
    script.restore()
    become(OLDER)
    assert "this CPU lacks avx512_vnni" in script.miss()[0]
    script.restore()  # it was no duplicate of the first
    become(f"{OLDER} amx_tile")
    assert "CPU features differ (amx_tile)" in script.miss()[0]
    family = cpu.family()
    become(f"{OLDER} amx_tile", "AuthenticAMD")
    assert cpu.family() != family
