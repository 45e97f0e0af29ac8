"""Real clients call real SGLang, vLLM and llama-server, which take turns behind the gateway."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.sglang import servers as sglang
from tests.support.gateway import key_entry
from tests.support.servers import PROJECT
from tests.support.waiting import eventually
from tests.vllm import servers as vllm

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1500)]

MODELS = ["sglang", "vllm", "llama"]
KEY = "the-key"
PLANETS = [{"role": "user", "content": "Name three planets."}]
CHAT = {"messages": PLANETS, "temperature": 0, "max_tokens": 8}
each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(scope="module")
def gateway(running_gateway, tiny_model, tmp_path_factory):
    from tests.support import tiny_gguf

    folder = tmp_path_factory.mktemp("llama")
    llama = [PROJECT / ".tools/conda/bin/llama-server", "--port", 8080, "--threads", 1]
    llama += ["--model", tiny_gguf.write(folder / "tiny.gguf")]
    models = {
        "sglang": {
            "sglang": ["--model-path", str(tiny_model), *sglang.ON_CPU],
            "python": str(sglang.BIN / "python"),
        },
        "vllm": {
            "vllm": [str(tiny_model), *vllm.ON_CPU],
            "python": str(vllm.BIN / "python"),
            "env": {"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
        },
        "llama": {"command": list(map(str, llama)), "port": 8080, "ready": "/health"},
    }
    limits = {"max_awake": 1, "time_slice": 1, "access_log": str(folder / "access.jsonl")}
    gateway = running_gateway({"models": models, "keys": {"tests": key_entry(KEY)}, **limits})
    gateway.openai.api_key = KEY
    gateway.http.headers["Authorization"] = gateway.admin.headers["Authorization"] = f"Bearer {KEY}"
    gateway.access_log = folder / "access.jsonl"
    return gateway


def chat(gateway, model):
    return gateway.openai.chat.completions.create(model=model, **CHAT).choices[0].message.content


@pytest.fixture(scope="module")
def texts(gateway):
    return {model: chat(gateway, model) for model in MODELS}


@pytest.fixture
def swapping(gateway, texts):
    """Another client asks each model in turn, for as long as the test runs."""
    done = threading.Event()

    def take_turns():
        for model in MODELS:
            assert chat(gateway, model) == texts[model]
        while not done.is_set():
            for model in MODELS:
                assert chat(gateway, model) == texts[model]

    with ThreadPoolExecutor() as threads:
        other = threads.submit(take_turns)
        yield
        done.set()
    other.result()
    assert {row["origin"] for row in gateway.status().values()} <= {"restored", "captured"}


@each_model
def test_openai(gateway, model, texts, swapping, tiny_model):
    client = gateway.openai
    whole = client.chat.completions.create(model=model, **CHAT)
    assert (whole.model, whole.choices[0].message.content) == (model, texts[model])
    usage = {"include_usage": True}
    chunks = list(
        client.chat.completions.create(model=model, **CHAT, stream=True, stream_options=usage)
    )
    assert {chunk.model for chunk in chunks} == {model}
    assert "".join(it.delta.content or "" for c in chunks for it in c.choices) == texts[model]
    assert client.completions.create(model=whole.model, prompt="a", max_tokens=2).model == model
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(
            model=model, messages=[{"role": "user", "content": "a" * 5000}]
        )

    tokens = gateway.http.post("/tokenize", json={"model": model, "prompt": "ab", "content": "ab"})
    assert tokens.json()["tokens"]
    card = client.models.retrieve(model).to_dict()
    assert card.get("max_model_len") or card["meta"]["n_ctx_train"]
    assert str(tiny_model.parent) not in json.dumps(card)

    records = map(json.loads, gateway.access_log.read_text().splitlines())
    chats = [it for it in records if it["model"] == model and it["path"] == "/v1/chat/completions"]
    counted = {(it["input_tokens"], it["output_tokens"]) for it in chats if it["status"] == 200}
    assert counted == {(whole.usage.prompt_tokens, 8)}


def test_openais_stored_responses(gateway):
    responses = gateway.openai.responses
    made = responses.create(model="vllm", input="Name three planets.", max_output_tokens=16)
    fetched = responses.retrieve(made.id)
    assert (fetched.model, fetched.output_text) == ("vllm", made.output_text)
    with responses.create(model="vllm", input="More", max_output_tokens=16, stream=True) as stream:
        states = [event.response for event in stream if hasattr(event, "response")]
    assert {it.model for it in states} == {"vllm"}
    assert responses.retrieve(states[0].id).id == states[0].id


@each_model
def test_anthropic(gateway, model, texts, swapping):
    import anthropic

    with anthropic.Anthropic(base_url=gateway.url, api_key=KEY, max_retries=0) as client:
        asked = {
            "model": model,
            "messages": PLANETS,
            "max_tokens": 8,
            "extra_body": {"temperature": 0},
        }
        whole = client.messages.create(**asked)
        assert (whole.model, whole.content[0].text) == (model, texts[model])
        with client.messages.stream(**asked) as stream:
            assert "".join(stream.text_stream) == texts[model]
            assert stream.get_final_message().model == model
        assert client.messages.count_tokens(model=model, messages=PLANETS).input_tokens > 0
        assert sorted(it.display_name for it in client.models.list()) == sorted(MODELS)
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**asked | {"model": "absent"})


def test_javas_http_client(gateway, texts, swapping):
    bodies = [json.dumps({"model": model, **CHAT}) for model in MODELS]
    command = ["java", Path(__file__).with_name("Post.java"), f"{gateway.url}/v1/chat/completions"]
    lines = subprocess.check_output([*command, KEY, *bodies], text=True).splitlines()
    answers = {it["model"]: it["choices"][0]["message"]["content"] for it in map(json.loads, lines)}
    assert answers == texts


@each_model
def test_vllm_bench_serve(gateway, model, swapping, tiny_model, tmp_path):
    wakes = gateway.status()[model]["wakes"]
    command = [vllm.BIN / "vllm", "bench", "serve", "--base-url", gateway.url, "--model", model]
    command += ["--tokenizer", tiny_model, "--dataset-name=random", "--random-input-len=16"]
    command += ["--random-output-len=8", "--num-prompts=12", "--request-rate=1", "--temperature=0"]
    command += ["--save-result", "--result-filename", tmp_path / "result.json"]
    subprocess.run(command, env=gateway.env | {"OPENAI_API_KEY": KEY}, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (12, 96)
    eventually(lambda: gateway.status()[model]["wakes"] > wakes + 1)
