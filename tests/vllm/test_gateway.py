"""Real vLLM and real SGLang behind the gateway, each in its own environment."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.sglang import servers as sglang
from tests.support.gateway import Gateway
from tests.vllm.servers import BIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.fixture(params=["captured before", pytest.param("captured here", marks=pytest.mark.long)])
def sglang_model(request, tiny_model):
    if request.param == "captured here":
        return {"sglang": ["--model-path", str(tiny_model), *sglang.ON_CPU]}
    capture = request.getfixturevalue("sglang_capture")
    env = {name: it for name, it in capture.env.items() if name.startswith(("HF_", "RAY_CKPT_"))}
    flags = [*capture.flags, f"--snapshot-store={env['RAY_CKPT_STORE']}"]
    return {"sglang": flags, "env": env, "mode": "require"}


def test_vllm_and_sglang_take_turns(capture, normal, sglang_model, tmp_path):
    models = {
        "one": {"vllm": capture.flags, "python": str(BIN / "python"), "mode": "require"},
        "two": {**sglang_model, "python": str(sglang.BIN / "python")},
    }
    config = {"max_awake": 1, "time_slice": 0, "models": models}
    with Gateway(tmp_path, config, {**capture.env, "RAY_CKPT_API_KEY": "k"}) as gateway:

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

        first = streamed("two")
        assert [it[1] for it in first] == pytest.approx([it[1] for it in normal.tokens], abs=1e-3)
        assert streamed("one") == normal.tokens
        assert gateway.states() == {"one": "awake", "two": "stopped"}
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(streamed, ["two", "one"])) == [first, normal.tokens]
        assert (
            gateway.http.get("/models/two/server_info").json()["snapshot"]["origin"] == "restored"
        )
        assert gateway.status()["one"]["origin"] == "restored"
