"""A server that has renamed a field of its KV cache is declined, and the error names the field."""

from types import SimpleNamespace

import pytest

from ray_ckpt.workloads.server.errors import Declined
from sglang_ext.inside import barrier
from vllm_ext.inside import frontend


def instance(class_name, **fields):
    return type(class_name, (SimpleNamespace,), {})(**fields)


@pytest.fixture
def attach_sglang(monkeypatch):
    def attach(pool):
        allocator = SimpleNamespace(get_kvcache=lambda: pool)
        scheduler = SimpleNamespace(token_to_kv_pool_allocator=allocator)
        monkeypatch.setattr(barrier, "_schedulers", [scheduler])
        return barrier.attached()

    return attach


@pytest.fixture
def attach_vllm(monkeypatch):
    def attach(runner, layer):
        compilation = SimpleNamespace(static_forward_context={"layer": layer})
        config = SimpleNamespace(compilation_config=compilation)
        rank = SimpleNamespace(model_runner=runner, vllm_config=config)
        api = SimpleNamespace(in_workers=lambda function: [function(rank)])
        monkeypatch.setattr(frontend._State, "api", api, raising=False)
        monkeypatch.setattr(frontend._http, "run", lambda answers: answers)
        return frontend.count_workers()

    return attach


def test_sglang(attach_sglang):
    usual = instance("MHATokenToKVPool", k_buffer=["keys"], v_buffer=["values"])
    renamed = instance("MHATokenToKVPool", k_buffer=["keys"], values=["values"])
    assert attach_sglang(usual)
    with pytest.raises(Declined, match=r"SGLang: it has no MHATokenToKVPool\.v_buffer"):
        attach_sglang(renamed)
    with pytest.raises(Declined, match=r"MHATokenToKVPool\.v_buffer"):
        attach_sglang(instance("SWAKVPool", full_kv_pool=usual, swa_kv_pool=renamed))
    with pytest.raises(Declined, match=r"SWAKVPool\.swa_kv_pool"):
        attach_sglang(instance("SWAKVPool", full_kv_pool=usual, window_pool=usual))


def test_a_models_own_kind_of_pool_is_kept_with_a_warning(attach_sglang, caplog):
    assert attach_sglang(instance("CompressedPool", pages=["pages"]))
    assert "cannot empty a KV cache of the class CompressedPool" in caplog.text


def test_vllm(attach_vllm):
    usual = instance("Runner", kv_caches=[])
    assert attach_vllm(usual, instance("StaticSinkAttention", sink_len=16)) == 1
    with pytest.raises(Declined, match=r"vLLM: it has no Runner\.kv_caches"):
        attach_vllm(instance("Runner", caches=[]), instance("Attention"))
    with pytest.raises(Declined, match=r"StaticSinkAttention\.sink_len"):
        attach_vllm(usual, instance("StaticSinkAttention", sink_length=16))
