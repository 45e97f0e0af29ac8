"""What a pass of the trial with several ranks covers."""

import itertools
import os
import shutil

import pytest

from ray_ckpt.gpu import nccl_library, proof
from tests.support.cuda import EIGHT_GPUS, LINKS


def on(*indexes, **variables):
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(map(str, indexes)), **variables}


def test_a_pass_covers_fewer_ranks_and_other_gpus_with_the_same_links(simulated):
    simulated.equip(gpus=EIGHT_GPUS, links="bridges")
    assert not proof.has_passed(os.environ, 2)
    proof.remember_pass(os.environ, 4)
    assert proof.has_passed(os.environ, 4) and proof.has_passed(on(7, 6, 5, 4), 4)
    assert proof.has_passed(on(2, 3), 2) and proof.has_passed(on(5, 6), 2)
    assert not proof.has_passed(os.environ, 8)
    assert not proof.has_passed(on(3, 4), 2)  # these two are on different processors
    assert not proof.has_passed(on(0), 2)
    assert not proof.has_passed(on(), 2)


def test_a_pass_is_for_one_driver_and_one_build_of_nccl(simulated, tmp_path):
    simulated.equip(gpus=(1, 2))
    proof.remember_pass(os.environ, 2)
    copy = shutil.copy(simulated.nccl, tmp_path)
    assert proof.has_passed(on(0, 1, VLLM_NCCL_SO_PATH=copy), 2)
    assert not proof.has_passed(on(0, 1, VLLM_NCCL_SO_PATH=simulated.old_nccl), 2)
    simulated.equip(gpus=(1, 2), driver="590.1")
    assert not proof.has_passed(os.environ, 2)


def test_a_failure_forgets_the_passes_with_as_many_ranks_or_more(simulated):
    simulated.equip(gpus=EIGHT_GPUS)
    proof.remember_pass(os.environ, 2)
    proof.remember_pass(os.environ, 8)
    proof.forget_pass(on(4, 5, 6, 7), 4)
    assert [proof.has_passed(os.environ, ranks) for ranks in (2, 4, 8)] == [True, False, False]


@pytest.mark.parametrize("links", LINKS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_doctors_trials_cover_every_choice_of_gpus(simulated, links, ranks):
    simulated.equip(gpus=EIGHT_GPUS, links=links)
    trials = proof.trials(os.environ, ranks)
    assert len(trials) == (1 if links == "nvswitch" else {2: 3, 4: 2}[ranks])
    for indexes, env in trials.items():
        assert len(set(indexes)) == len(env["CUDA_VISIBLE_DEVICES"].split(",")) == ranks
        proof.remember_pass(env, ranks)
    for indexes in itertools.combinations(range(2, 8), ranks):
        assert proof.has_passed(on(*indexes), ranks), indexes


def test_nccl_is_found_where_a_server_would_find_it(tmp_path):
    env = {}
    for variable, value, path in [
        ("LD_LIBRARY_PATH", "/absent::{}/system", "system/libnccl.so.2"),
        ("PYTHONPATH", "{}/site", "site/nvidia/nccl/lib/libnccl.so.2"),
        ("LD_PRELOAD", "libm.so.6 {}/new/libnccl.so.2.30.7:libz.so.1", "new/libnccl.so.2.30.7"),
        ("SGLANG_NCCL_SO_PATH", "{}/chosen/nccl.so", "chosen/nccl.so"),
    ]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).touch()
        env[variable] = value.format(tmp_path)
        assert nccl_library.find(env) == str(tmp_path / path)
