"""Divides SGLang's command line into what goes into a snapshot and what belongs to one launch."""

import os
from collections.abc import Iterator, Mapping, Sequence

from ray_ckpt.workloads.server import hub, plan, several_gpus
from ray_ckpt.workloads.server.backend import Backend
from ray_ckpt.workloads.server.flags import Flags
from ray_ckpt.workloads.server.plan import Plan
from sglang_ext import flags as sglang_flags
from sglang_ext import plugin, refusals

SGLANG = Backend(
    kind="sglang", name="SGLang", main_module="sglang.cli.main", versions="0.5.17 and 1.0.1"
)
WARMUP_PATHS = {"text": "/generate", "input_ids": "/generate"}

_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"


def make(argv: Sequence[str], warmup: str | None, roots: dict[str, str]) -> Plan:
    """Raises WrongFlags or Declined for what is better left to SGLang's own launcher."""
    requests = plan.read_warmup(warmup, WARMUP_PATHS)
    env = dict(os.environ)
    flags = sglang_flags.parse(argv)
    refusals.check(flags, env)
    tls = plan.tls(flags, sglang_flags.TLS)
    repos = hub.resolve(models(flags), env)

    model = flags.model()
    fixed = flags.without((*sglang_flags.PER_LAUNCH, "model_path"))
    words = [f"--model-path={model}", *fixed.words(), *sglang_flags.FEATURES_THROUGH_CPU]
    withheld = plan.withhold(env, _ADMIN_KEY)
    env |= {"SGLANG_HOST_IP": "127.0.0.1", plugin.SWITCH: "1"}
    if env.get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] += f",{plugin.NAME}"
    collector = flags.text("otlp_traces_endpoint") or "localhost:4317"
    is_tracing = flags.given("enable_trace")
    launch = plan.launch("sglang_ext.inside.boot", env, roots, collector if is_tracing else None)

    keyed = fixed.without(sglang_flags.REVISIONS)  # the commits in `repos` take their place
    values = {"model_path": model, **keyed.by_name()}
    identity = plan.identity(SGLANG, values, repos, launch, requests) | keyed.sequence()
    host = flags.text("host")
    admin_key = flags.text("admin_api_key")
    if admin_key is None and not identity["SGLang"].startswith("0."):  # 0.x ignores the variable
        admin_key = withheld[_ADMIN_KEY] or None
    fields = {
        "host": "127.0.0.1" if host is None else host,
        "port": flags.number("port", 30000),
        "api_key": flags.text("api_key"),
        "admin_api_key": admin_key,
        "random_seed": flags.number("random_seed", int.from_bytes(os.urandom(4)) >> 2),
    }
    shown = flags.without((*sglang_flags.SECRETS, sglang_flags.STORAGE_CREDENTIALS))
    ranks = flags.number("tp_size", 1) * sglang_flags.whole_models(flags)
    return Plan(
        model=model,
        identity=identity,
        launch=launch,
        flags=words,
        ranks=ranks,
        data_parallel_size=flags.number("dp_size", 1) * flags.number("attn_dp_size", 1),
        changes=_changes(flags, env) if ranks > 1 and _is_on_gpus(flags, env) else None,
        repos=repos,
        download_dir=flags.text("download_dir"),
        warmup=requests,
        fields=fields,
        tls=tls,
        withheld=withheld,
        shown_flags=shown.words(),
    )


def models(flags: Flags) -> Iterator[hub.Named]:
    """Every model, tokenizer and adapter that the flags name."""
    revision = flags.text("revision") or "main"
    yield flags.model(), revision
    if tokenizer := flags.text("tokenizer_path"):
        yield tokenizer, revision
    if draft := flags.text("speculative_draft_model_path"):
        yield draft, flags.text("speculative_draft_model_revision") or "main"
    for adapter in flags.values("lora_paths"):
        yield hub.adapter_path(adapter, "lora_path"), "main"


def _is_on_gpus(flags: Flags, env: Mapping[str, str]) -> bool:
    device = flags.text("device")
    return device != "cpu" if device else several_gpus.are_visible(env)


def _changes(flags: Flags, env: Mapping[str, str]) -> several_gpus.Changes:
    """inside/symmetric_memory.py turns off what has no flag.

    SGLang sets NCCL_CUMEM_ENABLE and NCCL_NVLS_ENABLE itself, but it keeps values that are set
    already, unless it is given one of the flags that are a conflict here.
    """
    return several_gpus.Changes(
        flags=[*sglang_flags.NO_OWN_COLLECTIVES],
        env={},
        turned_off="SGLang's own all-reduce, FlashInfer's fused all-reduce, and multicast",
        conflict=refusals.asks_for_sharing(flags, env),
    )
