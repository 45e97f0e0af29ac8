"""What @checkpointable does to a class, before any cluster is involved."""

import abc
import pickle
import subprocess
import sys
import threading

import fastapi
import pytest
from ray import cloudpickle, serve

from ray_ckpt import CheckpointMixin, checkpointable
from ray_ckpt.errors import ConfigError
from ray_ckpt.serve.decorator import blueprint_of

UNPICKLABLE = threading.Lock()


@checkpointable(version=2)
class Importable(CheckpointMixin):
    """Its own words."""

    LIMIT = 3

    def __init__(self, word):
        self.word = word

    def __call__(self):
        with UNPICKLABLE:
            return self.word


def test_the_wrong_order_is_answered_with_the_right_one():
    order = r"(?s)above.*@serve.deployment\n\s+@checkpointable\n\s+@serve.ingress.*class Model"

    class Model: ...

    with pytest.raises(ConfigError, match=order):
        checkpointable(serve.deployment(Model))
    with pytest.raises(ConfigError, match=order):
        serve.ingress(fastapi.FastAPI())(checkpointable(Model))


def test_bad_input_fails_at_the_decorator():
    with pytest.raises(ConfigError, match="takes a class"):
        checkpointable(lambda request: 1)
    with pytest.raises(ConfigError, match=r"store=\.\.\."):
        checkpointable("s3://bucket")
    with pytest.raises(ConfigError, match="auto, restore"):
        checkpointable(mode="always")


def test_outside_serve_it_is_still_the_class(monkeypatch):
    model = Importable("plain")
    assert (model(), model.checkpoint_info.origin) == ("plain", "cold")
    assert isinstance(model, Importable)
    assert (Importable.__name__, Importable.__doc__) == ("Importable", "Its own words.")
    monkeypatch.setattr(Importable, "LIMIT", 4)
    assert model.LIMIT == Importable.LIMIT == 4
    monkeypatch.undo()
    assert model.LIMIT == 3


def test_a_subclass_inherits_the_methods_and_chooses_its_own_options():
    class Child(Importable, abc.ABC):
        def __call__(self):
            return super().__call__().upper()

    assert Child("word")() == "WORD"
    assert issubclass(Child, Importable)
    blueprint = blueprint_of(checkpointable(version=5)(Child))
    assert (blueprint.options.version, blueprint.load()("word")()) == ("5", "WORD")


def test_a_method_may_name_its_own_deployment():
    @serve.deployment
    @checkpointable
    class Model:
        def name(self):
            return Model.name

    blueprint = blueprint_of(Model.func_or_class)
    assert isinstance(blueprint.identity, dict), blueprint.identity
    assert blueprint.load()().name() == "Model"


def test_a_replica_loads_its_stand_in_without_importing_the_users_module():
    by_value = checkpointable(type("ByValue", (Importable,), {}))
    script = f"""if True:
        import pickle, sys
        assert [cls.__name__ for cls in pickle.load(sys.stdin.buffer)] == ["Importable", "ByValue"]
        assert {__name__!r} not in sys.modules
    """
    data = cloudpickle.dumps([Importable, by_value])
    subprocess.run([sys.executable, "-c", script], input=data, check=True, timeout=120)
    assert blueprint_of(pickle.loads(data)[0]).load()("word")() == "word"


def test_serves_local_testing_mode_runs_the_class_itself():
    handle = serve.run(serve.deployment(Importable).bind("local"), _local_testing_mode=True)
    assert handle.remote().result() == "local"
