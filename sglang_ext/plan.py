"""Sorts SGLang's command line into what a snapshot holds and what belongs to one launch."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ray_ckpt.workloads.server import hub, plan
from ray_ckpt.workloads.server.grammar import Installation
from ray_ckpt.workloads.server.plan import Plan
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import flags as flag_parser
from sglang_ext import plugin, refusals

SGLANG = Installation(
    name="SGLang",
    package="sglang",
    describer="sglang_ext.inside.describe",
    parser_sources=("srt/server_args.py", "srt/arg_groups/fields"),
)
WARMUP_PATHS = {"text": "/generate", "input_ids": "/generate"}

_SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")
_TLS = ("ssl_certfile", "ssl_keyfile", "ssl_keyfile_password", "ssl_ca_certs")
_PER_LAUNCH = ("host", "port", "random_seed", *_SECRETS, *_TLS)
_REVISIONS = ("revision", "speculative_draft_model_revision")
_ADMIN_KEY = "SGLANG_ADMIN_API_KEY"
_NO_SHARING = ("--disable-custom-all-reduce", "--enforce-disable-flashinfer-allreduce-fusion")


def make(spec: ServerSpec, announce: Callable[[str], None], roots: dict[str, str]) -> Plan:
    """Raises WrongFlags or Declined for what is better left to SGLang's own launcher."""
    requests = plan.read_warmup(spec.warmup, WARMUP_PATHS)
    flag_parser.as_launch_server(spec.words)  # declines at once what no grammar would help with
    known, env = SGLANG.grammar(spec.options, announce), dict(os.environ)
    flags = flag_parser.parse(spec.words, known)
    refusals.check(flags, env, spec.multi_gpu)
    values, words = flags.values, flags.words(without=_PER_LAUNCH)
    tls, repos = plan.tls(values, _TLS), hub.resolve(models(values), env)

    withheld = plan.withhold(env, _ADMIN_KEY)
    if "--mm-feature-transport" in known.flags:  # on a GPU, 0.5 would choose CUDA IPC
        words.append("--mm-feature-transport=cpu")
    if refusals.on_several_gpus(flags):
        env |= {**plan.NO_SHARING, plugin.SEVERAL_GPUS: "1"}
        words += [flag for flag in _NO_SHARING if flag in known.flags]
    env |= {"SGLANG_HOST_IP": "127.0.0.1", plugin.SWITCH: "1"}
    if env.get("SGLANG_PLUGINS"):
        env["SGLANG_PLUGINS"] += f",{plugin.NAME}"
    settings = {**known.defaults, **values}
    collector = settings.get("otlp_traces_endpoint") if settings.get("enable_trace") else None
    launch = plan.launch("sglang_ext.inside.boot", env, roots, collector)

    fixed = {name: it for name, it in values.items() if name not in (*_PER_LAUNCH, *_REVISIONS)}
    identity = plan.identity(SGLANG, fixed, repos, launch, requests)
    fields = {name: settings.get(name) for name in ("host", "port", "api_key")}
    fields["random_seed"] = values.get("random_seed", int.from_bytes(os.urandom(4)) >> 2)
    from_env = None if identity["SGLang"].startswith("0.") else withheld[_ADMIN_KEY] or None
    fields["admin_api_key"] = values.get("admin_api_key", from_env)
    return Plan(
        model=values["model_path"],
        identity=identity,
        launch=launch,
        flags=words,
        ranks=values.get("tp_size", 1),
        repos=repos,
        download_dir=values.get("download_dir"),
        warmup=requests,
        fields=fields,
        tls=tls,
        withheld=withheld,
        shown_flags=flags.words(without=(*_SECRETS, "hicache_storage_backend_extra_config")),
    )


def models(values: Mapping[str, Any]) -> Iterator[hub.Named]:
    revision, draft_revision = (values.get(field, "main") for field in _REVISIONS)
    yield values["model_path"], revision
    if "tokenizer_path" in values:
        yield values["tokenizer_path"], revision
    if "speculative_draft_model_path" in values:
        yield values["speculative_draft_model_path"], draft_revision
    for adapter in values.get("lora_paths", [[]])[-1]:
        yield hub.adapter_path(adapter, "lora_path"), "main"
