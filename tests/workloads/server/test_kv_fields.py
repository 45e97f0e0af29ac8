"""Which cache pools are emptied. A server that has renamed a field of one is declined."""

from types import SimpleNamespace

import pytest

from ray_ckpt.workloads.server.errors import Declined
from sglang_ext.inside import barrier, cache_pools
from vllm_ext.inside import frontend


def instance(class_name, **fields):
    return type(class_name, (SimpleNamespace,), {})(**fields)


def tensor(name):
    return SimpleNamespace(data_ptr=None, name=name)


def scheduler_with(pool, requests=None, draft_worker=None):
    return SimpleNamespace(
        token_to_kv_pool_allocator=SimpleNamespace(get_kvcache=lambda: pool),
        req_to_token_pool=requests or instance("ReqToTokenPool", req_to_token=tensor("table")),
        draft_worker=draft_worker and SimpleNamespace(draft_worker=draft_worker),
    )


def attention(name, **more):
    buffers = {"k_buffer": [tensor(f"{name} k")], "v_buffer": [tensor(f"{name} v")]}
    return instance("MHATokenToKVPool", **buffers, **more)


def emptied(scheduler):
    return sorted(it.name for it in cache_pools.tensors(scheduler))


@pytest.fixture
def attach_sglang(monkeypatch):
    def attach(pool):
        monkeypatch.setattr(barrier, "_schedulers", [scheduler_with(pool)])
        return barrier.attached()

    return attach


@pytest.fixture
def attach_vllm(monkeypatch):
    def attach(runner, layer):
        compilation = SimpleNamespace(static_forward_context={"layer": layer})
        config = SimpleNamespace(compilation_config=compilation)
        rank = SimpleNamespace(model_runner=runner, vllm_config=config)
        api = SimpleNamespace(in_workers=lambda function: [function(rank)])
        api.in_engine_cores = lambda function: [None]
        monkeypatch.setattr(frontend._State, "api", api, raising=False)
        monkeypatch.setattr(frontend._http, "run", lambda answers: answers)
        return frontend.count_workers()

    return attach


def test_sglang(attach_sglang):
    usual = attention("usual")
    renamed = instance("MHATokenToKVPool", k_buffer=[], values=[])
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


def test_recurrent_state_and_a_draft_models_pool_are_emptied_and_constants_are_kept():
    state = instance("State", conv=[tensor("conv")], temporal=tensor("temporal"))
    mamba = instance("MambaPool", mamba_cache=state)
    ngrams = instance("NGramPool", context=tensor("end-of-text tokens"))
    requests = instance("HybridReqToTokenPool", mamba_pool=mamba, ngram_pool=ngrams)
    full = attention("full", k_scale_buffer=[tensor("scales")], data_ptrs=tensor("pointers"))
    pool = instance("HybridLinearKVPool", full_kv_pool=full, mamba_pool=mamba)
    runner = SimpleNamespace(token_to_kv_pool=attention("draft"), req_to_token_pool=requests)
    expected = ["conv", "draft k", "draft v", "full k", "full v", "scales", "temporal"]
    for worker in (SimpleNamespace(draft_runners=[runner]), SimpleNamespace(model_runner=runner)):
        assert emptied(scheduler_with(pool, requests, worker)) == expected


def test_a_pool_has_the_buffers_of_its_base_classes_too():
    sparse = type("DSATokenToKVPool", (type(instance("MLATokenToKVPool")),), {})
    pool = sparse(kv_buffer=[tensor("latent")], index_k_with_scale_buffer=[tensor("index")])
    assert emptied(scheduler_with(pool)) == ["index", "latent"]


def test_a_pool_that_is_only_partly_backed_by_memory_is_not_touched(attach_sglang, caplog):
    pool = attention("reserved", post_capture_active=True)
    assert attach_sglang(pool) and emptied(scheduler_with(pool)) == []
    assert "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING=0" in caplog.text


def test_vllm(attach_vllm, caplog):
    usual = instance("Runner", kv_caches=[])
    assert attach_vllm(usual, instance("StaticSinkAttention", sink_len=16)) == 1
    assert "has constants in its KV cache" in caplog.text
    assert attach_vllm(usual, instance("Attention")) == 1
    assert "found no KV cache" in caplog.text
    with pytest.raises(Declined, match=r"vLLM: it has no Runner\.kv_caches"):
        attach_vllm(instance("Runner", caches=[]), instance("Attention"))
    with pytest.raises(Declined, match=r"StaticSinkAttention\.sink_len"):
        attach_vllm(usual, instance("StaticSinkAttention", sink_length=16))
