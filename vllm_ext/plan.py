"""Sorts vLLM's command line into what a snapshot holds and what belongs to one launch."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray_ckpt.workloads.server import hub, plan
from ray_ckpt.workloads.server.grammar import Installation
from ray_ckpt.workloads.server.plan import Plan
from ray_ckpt.workloads.server.spec import ServerSpec
from vllm_ext import flags as flag_parser
from vllm_ext import refusals

VLLM = Installation(
    name="vLLM",
    package="vllm",
    describer="vllm_ext.inside.describe",
    parser_sources=(
        *("config", "engine/arg_utils.py", "utils/argparse_utils.py"),
        *("entrypoints/common/cli_args.py", "entrypoints/openai/cli_args.py"),
    ),
)

_TLS = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
_PER_LAUNCH = ("host", "port", "api_key", "hf_token", *_TLS)
_API_KEY = "VLLM_API_KEY"
_NO_EXTENSIBLE_CACHE = "--no-enable-extensible-kv-cache"
# Ranks that share no memory talk through NCCL's sockets.
_NO_SHARING = {**plan.NO_SHARING, "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


def make(spec: ServerSpec, announce: Callable[[str], None], roots: dict[str, str]) -> Plan:
    """Raises WrongFlags or Declined for what is better left to `vllm serve`."""
    requests = plan.read_warmup(spec.warmup)
    known, env = VLLM.grammar(spec.options, announce), dict(os.environ)
    flags = flag_parser.parse(spec.words, known)
    refusals.check(flags, env, spec.multi_gpu)
    settings = {**known.defaults, **flags.values}
    if isinstance(token := settings.get("hf_token"), str):
        env["HF_TOKEN"] = token
    tls, repos = plan.tls(settings, _TLS), hub.resolve(models(settings), env)

    model = settings["model"]
    words = [model, *flags.words(without=(*_PER_LAUNCH, "model"))]
    withheld = plan.withhold(env, _API_KEY)
    if repos and not settings.get("served_model_name"):
        words += ["--served-model-name", model]  # offline, vLLM would use the folder's name
    if _NO_EXTENSIBLE_CACHE in known.flags:  # it is allocated past our allocator library
        words.append(_NO_EXTENSIBLE_CACHE)
    if refusals.on_several_gpus(flags):
        env |= _NO_SHARING
        words.append("--disable-custom-all-reduce")
    env["VLLM_HOST_IP"] = "127.0.0.1"
    # Their connection would count as a download, and every copy would report under one id.
    env["VLLM_NO_USAGE_STATS"] = "1"
    launch = plan.launch("vllm_ext.inside.boot", env, roots, settings.get("otlp_traces_endpoint"))

    # A repository's commit stands for its revision.
    replaced = ("revision",) if any(repo.name == model for repo in repos) else ()
    fixed = {name: it for name, it in flags.values.items() if name not in (*_PER_LAUNCH, *replaced)}
    host = settings.get("host") or "0.0.0.0"
    fields = {
        "host": "" if host == "::" else host,  # vLLM's "::" takes IPv4 connections too
        "port": settings["port"],
        "api_keys": [key for key in settings.get("api_key") or [withheld[_API_KEY]] if key],
        "seed": settings["seed"] if flags.spelling("seed") else int.from_bytes(os.urandom(4)),
    }
    return Plan(
        model=model,
        identity=plan.identity(VLLM, fixed, repos, launch, requests),
        launch=launch,
        flags=words,
        ranks=settings["tensor_parallel_size"],
        repos=repos,
        download_dir=settings.get("download_dir"),
        warmup=requests,
        fields=fields,
        tls=tls,
        withheld=withheld,
    )


def models(settings: Mapping[str, Any]) -> Iterator[hub.Named]:
    model, revision = settings["model"], settings.get("revision") or "main"
    yield model, revision
    tokenizer = settings.get("tokenizer") or model
    yield tokenizer, settings.get("tokenizer_revision") or revision
    if config := settings.get("hf_config_path"):
        yield config, revision
    if code := settings.get("code_revision"):
        yield model, code
    if (generation := settings.get("generation_config")) not in (None, "auto", "vllm"):
        yield str(generation), revision
    speculative = settings.get("speculative_config")
    draft = settings.get("spec_model") or flag_parser.member(speculative, "model")
    if draft and ("/" in draft or os.path.exists(draft)):  # "ngram" is a method
        yield draft, flag_parser.member(speculative, "revision") or "main"
    for adapter in (settings.get("lora_modules") or [[]])[-1]:
        yield hub.adapter_path(adapter, "path"), "main"
    if isinstance(adapters := settings.get("default_mm_loras"), dict):
        for path in [text for _, text in adapters.get(".", ())] or adapters.values():
            yield str(path), "main"
