"""The key is equal exactly when an engine could not tell the difference."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import json
import os
import pickle
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ray_ckpt.errors import NotCapturable
from ray_ckpt.inputs.key import identity
from ray_ckpt.inputs.key.identity import describe, describe_class, differences, key_of


def encode(value):
    return identity.describe_arguments(None, [value], {})["argument 0"]


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@dataclasses.dataclass
class Box:
    content: object


patient = settings(
    deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
atoms = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 0.0, -0.0, 1.0, "", "1", b"", b"1", *Colour]),
    *(st.integers(), st.floats(allow_nan=False), st.text(), st.binary(), st.dates()),
    st.builds(Path, st.text("ab/")),
)
values = st.recursive(
    atoms,
    lambda inner: st.one_of(
        *(st.lists(inner), st.lists(inner).map(tuple), st.builds(Box, inner)),
        *(st.dictionaries(atoms, inner), st.sets(atoms), st.frozensets(atoms)),
    ),
    max_leaves=8,
)


def spelt(value):
    """All that a program can tell about a value."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if isinstance(value, dict):
        return dict, [spelt(item) for item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [spelt(item) for item in value]
    return (Box, spelt(value.content)) if isinstance(value, Box) else repr(value)


@patient
@given(values, values)
def test_values_encode_alike_only_if_they_are_alike(one, other):
    assert (encode(one) == encode(other)) == (spelt(one) == spelt(other))
    assert encode([one, other]) != encode([[one], other]) != encode([one, [other]])


@patient
@given(values)
def test_copies_encode_alike(value):
    assert encode(value) == encode(pickle.loads(pickle.dumps(value)))
    assert encode([value, value]) == encode([value, copy.deepcopy(value)])


@patient
@given(st.lists(values, min_size=3, max_size=3), st.integers(0, 3), st.randoms())
def test_positional_and_keyword_spellings_agree(arguments, split, random):
    class Model:
        def __init__(self, a, b, c, d=4):
            pass

    keywords = list(zip("abcd", [*arguments, 4], strict=True))[split:]
    random.shuffle(keywords)
    assert describe(Model, arguments[:split], dict(keywords)) == describe(Model, arguments, {})


def test_lookalikes_differ():
    import numpy
    import pydantic
    import torch

    class Settings(pydantic.BaseModel):
        size: int = 1

    def samples():
        loop = [1]
        loop.append(loop)
        return [
            *(1, 1.0, True, "1", b"1", bytearray(b"1"), 1 + 0j, decimal.Decimal(1), Path("1")),
            *([1], (1,), {1}, frozenset({1}), collections.deque([1]), range(1, 2), loop),
            *({"a": 1, "b": 2}, {"b": 2, "a": 1}, collections.OrderedDict(a=1, b=2)),
            *(Settings(), Settings(size=2), Box(1), Colour.RED, datetime.timedelta(1)),
            *(numpy.int32(1), numpy.int64(1), numpy.float32, numpy.dtype("float32")),
            *(numpy.zeros(shape, kind) for shape in (4, (2, 2)) for kind in ("f4", "i4", "O")),
            *(numpy.arange(2000) == at for at in (1000, 1001)),
            *(torch.zeros(4), torch.ones(4), torch.zeros(4, dtype=torch.bfloat16), torch.tensor(0)),
            *(torch.float16, torch.bfloat16, torch.device("cpu"), torch.device("cuda:1")),
            *(lambda x: x + 1, lambda x: x + 2, *((lambda x, n=n: x + n) for n in (1, 2))),
            *(len, json.dumps, json.loads, int, str.upper, "a".upper, list[int], int | None),
        ]

    first = list(map(encode, samples()))
    assert len(set(first)) == len(first)
    assert list(map(encode, samples())) == first
    grid = numpy.arange(4).reshape(2, 2)
    assert encode(grid.T) == encode(grid.T.copy()) != encode(grid)
    assert encode(torch.tensor(grid).T) == encode(torch.tensor(grid.T.copy()))


def test_an_argument_without_an_encoding_is_named_and_may_supply_one():
    class Client:
        def __init__(self, name):
            self.name, self.stream = name, (x for x in "hush")

    with pytest.raises(NotCapturable, match=r"argument content .* builtins\.generator"):
        describe(Box, [[Client("a")]], {})
    with pytest.raises(NotCapturable, match="argument content"):
        describe(Box, [object()], {})
    Client.__ray_ckpt_identity__ = lambda self: self.name
    assert encode(Client("a")) == encode(Client("a")) != encode(Client("b"))


def test_differences_name_the_part_and_never_a_value():
    ours, theirs = (describe(Box, [secret], {}) | identity.host_facts() for secret in ("a1", "b2"))
    assert differences(ours, theirs | {"Python": "old"}) == [
        "argument content changed",
        f"Python is {ours['Python']!r} here and 'old' in the snapshot",
    ]
    assert key_of(ours) == key_of(dict(reversed(ours.items()))) != key_of(theirs)
    assert "hunter2" not in json.dumps(describe(Box, [{"password": "hunter2"}], {}))


NOTEBOOK = """
import abc, dataclasses, enum, functools, logging, re, typing

SCALE, UNUSED = 2, 1
NAMES = {"ant", "bee", "cat", "dog"}
PATTERN = re.compile("a+")
MISSING = object()
log = logging.getLogger("shop")

class Size(enum.Enum):
    SMALL = 3

@dataclasses.dataclass(frozen=True)
class Limits:
    most: int = 4
    size: typing.Optional[Size] = Size.SMALL
    tags: frozenset = frozenset({"x", "y", "z"})

def deep(x):
    return x * SCALE if x in {"p", "q", "r"} else helper(x - 5)

def helper(x, default=MISSING, power=6):
    return [deep(x) for _ in NAMES]

def traced(offset):
    def decorate(method):
        @functools.wraps(method)
        def wrapper(self, x):
            log.info("called")
            return method(self, x) + offset
        return wrapper
    return decorate

class Base(abc.ABC):
    __slots__ = ("kept",)
    LIMIT = 7

    @property
    def eight(self):
        return 8

class Model(Base):
    def __init__(self):
        super().__init__()
        self.limits = Limits()

    @traced(9)
    def __call__(self, x):
        return helper(x), PATTERN, Model

    @staticmethod
    def ten():
        return 10
"""
WEB = """
import pydantic
from fastapi import APIRouter, Depends, FastAPI
from ray import serve

app = FastAPI()

class Question(pydantic.BaseModel):
    text: str = pydantic.Field(max_length=11)

    @pydantic.field_validator("text")
    @classmethod
    def short(cls, text):
        return text[:12]

def user():
    return 13

@app.get("/14")
def health():
    return 15

router = APIRouter()

@router.get("/extra")
def extra():
    return 31

@app.middleware("http")
async def stamp(request, call_next):
    return 32

@app.exception_handler(KeyError)
def sorry(request, error):
    return 33

app.include_router(router, prefix="/34")
app.state.limit = 35

@serve.ingress(app)
class Model:
    @app.api_route("/ask", methods=["GET", "POST", "PUT"], status_code=216)
    def ask(self, question: Question, who=Depends(user)):
        return app.title

    @serve.batch(max_batch_size=17)
    async def many(self, questions):
        return questions[:18]
"""


def defined(source):
    namespace = {"__name__": "__main__"}
    exec(compile(source, "<cell>", "exec"), namespace)
    return namespace["Model"]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("= 2, 1", "= 2.0, 1", "global SCALE"),
        ('"dog"', '"eel"', "global NAMES"),
        ("a+", "a*", "global PATTERN"),
        ("SMALL = 3", "SMALL = 0", "global Limits"),
        ("int = 4", "int = 0", "global Limits"),
        ("x - 5", "x + 5", "global deep"),
        ("power=6", "power=0", "global helper"),
        ("LIMIT = 7", "LIMIT = 0", "class source"),
        ("return 8", "return 0", "class source"),
        ("traced(9)", "traced(0)", "class source"),
        ("return 10", "return 0", "class source"),
    ],
)
def test_an_edit_to_anything_that_the_class_uses_is_named(old, new, named):
    before, after = (describe_class(defined(s)) for s in (NOTEBOOK, NOTEBOOK.replace(old, new)))
    assert differences(after, before) == [f"{named} changed"]


def test_comments_line_numbers_and_unused_globals_do_not_count():
    edited = NOTEBOOK.replace("\n\n", "\n\n# a remark\n\n").replace("= 2, 1", "= 2, 0")
    assert describe_class(defined(edited)) == describe_class(defined(NOTEBOOK))


def test_globals_of_an_installed_application_count_when_its_class_is_pickled_by_value():
    def installed(scale):
        namespace = {"__name__": "shop", "__file__": "/usr/lib/site-packages/shop.py", "N": scale}
        exec("class Model:\n def size(self): return N", namespace)
        return describe_class(namespace["Model"])

    assert differences(installed(1), installed(2)) == ["global N changed"]


def test_a_lock_as_a_global_is_no_obstacle():
    def make():
        lock = threading.Lock()
        return type("Model", (), {"ready": threading.Event(), "call": lambda self: lock})

    assert describe_class(make()) == describe_class(make())


def test_the_state_of_the_shared_random_generator_does_not_count():
    source = "from random import random\nclass Model:\n def draw(self): return random()"
    before = describe_class(defined(source))
    defined(source)().draw()
    assert describe_class(defined(source)) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_routes_models_and_serve_decorators_count():
    numbers = ["11", "12", "13", "14", "15", "216", "17", "18", "31", "32", "33", "34", "35"]
    sources = [WEB, *(WEB.replace(number, str(int(number) + 10)) for number in numbers)]
    assert len({key_of(describe_class(defined(source))) for source in sources}) == len(sources)


@pytest.mark.parametrize(
    "source", [NOTEBOOK, pytest.param(WEB, marks=pytest.mark.long)], ids=["plain", "web"]
)
def test_the_key_is_the_same_in_any_process_and_after_pickling(tmp_path, source):
    def key(name, seed, text):
        ending = (
            "from ray_ckpt.inputs.key.identity import *; print(json.dumps(describe_class(Model)))"
        )
        (tmp_path / name).write_text(f"import json, pickle\n{textwrap.dedent(text)}\n{ending}")
        env = {**os.environ, "PYTHONHASHSEED": str(seed)}
        return json.loads(subprocess.check_output([sys.executable, name], env=env, cwd=tmp_path))

    pickler = "from ray import cloudpickle" if source is WEB else "import cloudpickle"
    dump = f"{pickler}; open('pickle', 'wb').write(cloudpickle.dumps(Model))"
    first = key("first.py", 1, f"{source}\n{dump}")
    assert key("second.py", 2, "\n" * 9 + source) == first
    assert key("third.py", 3, "Model = pickle.load(open('pickle', 'rb'))") == first


def test_an_imported_class_counts_by_its_code_and_not_by_the_state_of_its_module(
    tmp_path, monkeypatch
):
    source = "import time\nBEGAN = time.time()\nclass Model:\n def age(self): return BEGAN + {}"
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("1", "1", "22"):
        (tmp_path / "shop_model.py").write_text(source.format(text))
        found.append(describe_class(__import__("shop_model").Model))
        del sys.modules["shop_model"]
    assert found[0] == found[1] != found[2]
