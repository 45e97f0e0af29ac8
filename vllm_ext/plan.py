"""Divides vLLM's command line into what goes into a snapshot and what belongs to one launch."""

import os
from collections.abc import Iterator, Sequence

import msgspec

from ray_ckpt.workloads.server import hub, plan, several_gpus
from ray_ckpt.workloads.server.backend import Backend
from ray_ckpt.workloads.server.flags import Flags
from ray_ckpt.workloads.server.plan import Plan
from vllm_ext import flags as vllm_flags
from vllm_ext import refusals

VLLM = Backend(
    kind="vllm", name="vLLM", main_module="vllm.entrypoints.cli.main", versions="0.26.0 and 0.35.0"
)

_API_KEY = "VLLM_API_KEY"
# With these, ranks share GPU memory only through NCCL. vLLM's own executor for CUDA checkpoints
# requires the first four. The others concern pipeline and context parallelism, which it refuses.
NO_OWN_COLLECTIVES = {
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": "0",
    "VLLM_USE_NCCL_SYMM_MEM": "0",
    "VLLM_PP_TRANSPORT": "nccl",
    "VLLM_USE_DIRECT_DCP_A2A": "0",
    "VLLM_USE_DIRECT_DCP_Q_GATHER": "0",
    "VLLM_USE_DIRECT_DCP_KV_GATHER": "0",
}


def make(argv: Sequence[str], warmup: str | None, roots: dict[str, str]) -> Plan:
    """Raises WrongFlags or Declined for what is better left to `vllm serve`."""
    requests = plan.read_warmup(warmup)
    env = dict(os.environ)
    flags = vllm_flags.parse(argv)
    refusals.check(flags, env)
    # Without a value, --hf-token means the token that is stored on this node.
    if any(flag.values for flag in flags.given("hf_token")):
        env["HF_TOKEN"] = flags.text("hf_token") or ""
    tls = plan.tls(flags, vllm_flags.TLS)
    repos = hub.resolve(models(flags), env)

    model = flags.model()
    fixed = flags.without((*vllm_flags.PER_LAUNCH, "model"))
    words = [model, *fixed.words(), *vllm_flags.NO_EXTENSIBLE_CACHE]
    withheld = plan.withhold(env, _API_KEY)
    if repos and not flags.given("served_model_name"):
        words += ["--served-model-name", model]  # offline, vLLM would use the folder's name
    env["VLLM_HOST_IP"] = "127.0.0.1"
    # Sending usage statistics would count as a download, and all copies would report under one id.
    env["VLLM_NO_USAGE_STATS"] = "1"
    launch = plan.launch("vllm_ext.inside.boot", env, roots, flags.text("otlp_traces_endpoint"))
    if seed := flags.number("seed", 0):
        launch = msgspec.structs.replace(launch, seeds=(seed,))

    keyed = fixed
    if any(repo.name == model for repo in repos):  # its commit takes the place of the revision
        keyed = keyed.without(["revision"])
    if not seed:  # vLLM initialises with seed 0 if it is given none
        keyed = keyed.without(["seed"])
    values = {"model": model, **keyed.by_name()}
    host = flags.text("host") or "0.0.0.0"
    # vLLM reads "None" in --api-key as no key, and then does not look at the variable either.
    api_keys = [None if key == "None" else key for key in flags.values("api_key")]
    fields = {
        "host": "" if host == "::" else host,  # vLLM's "::" takes IPv4 connections too
        "port": flags.number("port", 8000),
        "api_keys": [key for key in api_keys or [withheld[_API_KEY]] if key],
        "seed": flags.number("seed", int.from_bytes(os.urandom(4))),
    }
    engines = flags.number("data_parallel_size", 1)
    ranks = engines * vllm_flags.ranks_per_engine(flags)
    return Plan(
        model=model,
        identity=plan.identity(VLLM, values, repos, launch, requests) | keyed.sequence(),
        launch=launch,
        flags=words,
        ranks=ranks,
        data_parallel_size=engines,
        changes=_changes(flags) if ranks > 1 and several_gpus.are_visible(env) else None,
        repos=repos,
        download_dir=flags.text("download_dir"),
        warmup=requests,
        fields=fields,
        tls=tls,
        withheld=withheld,
    )


def models(flags: Flags) -> Iterator[hub.Named]:
    """Every model, tokenizer, configuration and adapter that the flags name."""
    model = flags.model()
    revision = flags.text("revision") or "main"
    yield model, revision
    yield flags.text("tokenizer") or model, flags.text("tokenizer_revision") or revision
    if config := flags.text("hf_config_path"):
        yield config, revision
    if code_revision := flags.text("code_revision"):
        yield model, code_revision
    if (generation := flags.text("generation_config") or "auto") not in ("auto", "vllm"):
        yield generation, revision
    speculative = vllm_flags.members(flags, "speculative_config")
    draft = flags.text("spec_model") or speculative.get("model")
    if draft and ("/" in draft or os.path.exists(draft)):  # "ngram" names a method, not a model
        yield draft, speculative.get("revision") or "main"
    for adapter in flags.values("lora_modules"):
        yield hub.adapter_path(adapter, "path"), "main"
    for path in vllm_flags.members(flags, "default_mm_loras").values():
        yield path, "main"


def _changes(flags: Flags) -> several_gpus.Changes:
    """inside/boot.py turns off the fused all-reduce, as a flag would replace the user's JSON."""
    return several_gpus.Changes(
        # On some GPUs, vLLM 0.35 would choose an all-to-all that shares memory outside NCCL.
        flags=["--disable-custom-all-reduce", f"--all2all-backend={refusals.NCCL_ALL_TO_ALL}"],
        env=NO_OWN_COLLECTIVES,
        turned_off="vLLM's own and FlashInfer's collectives, symmetric memory, and multicast",
        conflict=refusals.asks_for_sharing(flags),
    )
