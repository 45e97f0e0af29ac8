"""Real vLLM and real SGLang behind the gateway, each in its own environment."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import yaml
from safetensors.numpy import load_file, save_file

from tests.gpu.conftest import simulated, simulated_libraries  # noqa: F401
from tests.sglang import servers as sglang
from tests.support.gateway import Gateway, error_of, small
from tests.support.manual import opening_example
from tests.support.servers import node
from tests.support.tiny_model import LAYERS, WIDTH
from tests.support.waiting import eventually
from tests.vllm.servers import BIN, ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

KEYS = {"RAY_CKPT_API_KEY": "k", "RAY_CKPT_ADMIN_KEY": "admin"}


@pytest.fixture(params=["captured before", "captured here"])
def sglang_model(request, tiny_model):
    if request.param == "captured here":
        return {"sglang": ["--model-path", str(tiny_model), *sglang.ON_CPU]}
    capture = request.getfixturevalue("sglang_capture")
    env = {name: it for name, it in capture.env.items() if name.startswith(("HF_", "RAY_CKPT_"))}
    flags = [*capture.flags, f"--snapshot-store={env['RAY_CKPT_STORE']}"]
    return {"sglang": flags, "env": env, "mode": "require"}


@pytest.mark.long
def test_vllm_and_sglang_take_turns(capture, normal, sglang_model, tmp_path):
    """This is the manual's example, with the tiny model in place of its two large ones."""
    config = yaml.safe_load(opening_example("docs/gateway.md")) | {"max_awake": 1, "time_slice": 0}
    config["models"]["code"].update(vllm=capture.flags, python=str(BIN / "python"), mode="require")
    config["models"]["chat"].update(sglang_model, python=str(sglang.BIN / "python"))
    with Gateway(tmp_path, config, {**capture.env, **KEYS}) as gateway:

        def streamed(model):
            chunks = gateway.openai.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": "Name three planets."}],
                temperature=0,
                max_tokens=8,
                logprobs=True,
                stream=True,
            )
            found = [it.choices[0].logprobs for it in chunks]
            return [(it.token, it.logprob) for part in found if part for it in part.content]

        first = streamed("chat")
        assert [it[1] for it in first] == pytest.approx([it[1] for it in normal.tokens], abs=1e-3)
        no_adapter = gateway.complete("chat:sql", prompt="a")
        assert no_adapter.status_code == 400 and "LoRA adapter 'sql'" in no_adapter.text
        # SGLang answers 403 here unless the gateway has given it an admin key, and sends that.
        adapter = {"lora_name": "sql", "lora_path": "absent"}
        not_enabled = gateway.admin.post("/models/chat/load_lora_adapter", json=adapter)
        assert not_enabled.status_code == 400 and "LoRA is not enabled" in not_enabled.text
        assert streamed("code") == normal.tokens
        assert gateway.states() == {"code": "awake", "chat": "stopped"}
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(streamed, ["chat", "code"])) == [first, normal.tokens]
        assert (
            gateway.admin.get("/models/chat/server_info").json()["snapshot"]["origin"] == "restored"
        )
        assert gateway.status()["code"]["origin"] == "restored"


@pytest.mark.long
def test_a_long_generation_takes_turns_with_another_model(tiny_model, simulated, tmp_path):  # noqa: F811
    """The gateway sees a GPU, so it puts vLLM to sleep and does not stop it."""
    flags = [str(tiny_model), *ON_CPU]
    models = {"long": {"vllm": flags, "python": str(BIN / "python")}, "short": small("short")}
    config = {"max_awake": 1, "time_slice": 0, "mode": "restore", "models": models}
    tokens = []
    with Gateway(tmp_path, config, node(tmp_path)) as gateway, ThreadPoolExecutor() as threads:

        def generate(salt):
            extra = {"ignore_eos": True, "cache_salt": salt}
            request = {"prompt": "Count:", "max_tokens": 900, "temperature": 0, "logprobs": 1}
            for chunk in gateway.openai.completions.create(
                model="long", stream=True, extra_body=extra, **request
            ):
                tokens.extend(chunk.choices[0].logprobs.token_logprobs)

        gateway.complete("short").raise_for_status()
        generate("alone")
        expected = tokens.copy()
        tokens.clear()
        running = threads.submit(generate, "paused")
        for _ in range(3):
            count = len(tokens)
            eventually(lambda count=count: len(tokens) > count)
            gateway.complete("short").raise_for_status()
            assert len(tokens) < len(expected)
        running.result()
        assert tokens == expected
        assert gateway.status()["long"]["wakes"] == 4


def write_adapter(folder, seed):
    """A LoRA adapter of the tiny model, in PEFT's format."""
    random = numpy.random.default_rng(seed)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    weights = {}
    for layer in range(LAYERS):
        for module in modules:
            name = f"base_model.model.model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = random.normal(0, 0.2, (8, WIDTH)).astype("float32")
            weights[f"{name}.lora_B.weight"] = random.normal(0, 0.2, (WIDTH, 8)).astype("float32")
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def greedy(gateway, model, prefix=""):
    body = {"model": model, "prompt": "Name three planets.", "temperature": 0, "max_tokens": 16}
    answer = gateway.http.post(f"{prefix}/v1/completions", json=body)
    assert answer.is_success, answer.text
    return answer.json()["choices"][0]["text"]


@pytest.mark.long
def test_vllms_adapters_answer_under_their_names_also_after_a_restore(tiny_model, tmp_path):
    """SGLang's LoRA layers need pinned memory, and so a GPU."""
    model = {
        "vllm": [str(tiny_model), *ON_CPU, "--dtype=bfloat16", "--served-model-name=base"],
        "python": str(BIN / "python"),
        "env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
        "adapters": {"declared": write_adapter(tmp_path / "declared", 1)},
    }
    loaded = {"lora_name": "loaded", "lora_path": write_adapter(tmp_path / "loaded", 2)}
    (folder := tmp_path / "gateway").mkdir()
    config = {"max_awake": 1, "models": {"m": model, "other": small("other")}}
    with Gateway(folder, config, KEYS) as gateway:
        assert gateway.names() == ["m", "other", "declared"]
        gateway.admin.post("/models/m/v1/load_lora_adapter", json=loaded).raise_for_status()
        # The oracle is the server itself, asked in its own way.
        expected = [greedy(gateway, name, "/models/m") for name in ("base", "declared", "loaded")]
        assert len(set(expected)) == 3
        assert [greedy(gateway, name) for name in ("m", "declared", "loaded")] == expected

        assert gateway.text("other") == "other" and gateway.states()["m"] == "stopped"
        assert gateway.names() == ["m", "other", "declared", "loaded"]
        assert [greedy(gateway, name) for name in ("m", "m:declared", "loaded")] == expected
        assert gateway.status()["m"]["origin"] == "restored"
        assert error_of(gateway.complete("m:absent", prompt="a")) == (404, "model_not_found")


@pytest.mark.long
def test_weights_that_sglang_was_given_outlast_a_swap(sglang_capture, tiny_model, tmp_path):
    new = shutil.copytree(tiny_model, tmp_path / "new")
    weights = load_file(new / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"][::-1].copy()
    save_file(weights, new / "model.safetensors", {"format": "pt"})
    model = {"sglang": sglang_capture.flags, "python": str(sglang.BIN / "python")}
    config = {"max_awake": 1, "models": {"m": model, "other": small("other")}}
    with Gateway(tmp_path, config, {**sglang_capture.env, **KEYS}) as gateway:
        old = greedy(gateway, "m")
        route, body = "/models/m/update_weights_from_disk", {"model_path": str(new)}
        assert gateway.http.post(route, json=body).status_code == 403
        gateway.admin.post(route, json=body).raise_for_status()
        changed = greedy(gateway, "m")
        assert gateway.text("other") == "other" and gateway.states()["m"] == "asleep"
        assert greedy(gateway, "m") == changed != old

        gateway.reload({"models": {"m": {**model, "timeout": 900}}})
        assert error_of(gateway.complete("m")) == (503, "changes_lost")
        gateway.admin.post("/admin/restart/m").raise_for_status()
        assert greedy(gateway, "m") == old
