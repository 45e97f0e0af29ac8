"""The folders' rules: imports point one way, and each file runs in the process that it should."""

import ast
import graphlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ray_ckpt
from ray_ckpt.inputs.own_code import is_covered_by_key

ROOT = Path(__file__).parent.parent
# Each may import only those on earlier lines.
LAYERS = [
    "front_end",
    "errors timing",
    "fields sizes threads native",
    "settings",
    "node rpc snapshot",
    "inputs store gpu",
    "sandbox",
    "criu",
    "randomness",
    "lifecycle",
    "workloads",
    "pool",
    "gateway",
    "serve bench",
    "cli sglang_ext vllm_ext",
]
DEPTH = {name: depth for depth, line in enumerate(LAYERS) for name in line.split()}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("ray_ckpt", "sglang_ext", "vllm_ext")
    for path in (ROOT / package).rglob("*.py")
}
del FILES["ray_ckpt"]  # it only re-exports the public names, on first use
PUBLIC = {f"ray_ckpt.{name}": f"ray_ckpt.{home}" for name, home in ray_ckpt._HOMES.items()}


def imports_of(module, statements=ast.walk):
    """Wherever they stand: by default in functions and under TYPE_CHECKING too."""
    found = set()
    for node in statements(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            names = {f"{node.module}.{alias.name}" for alias in node.names}
            found |= {name if name in FILES else PUBLIC.get(name, node.module) for name in names}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found & FILES.keys()


GRAPH = {module: imports_of(module) for module in FILES}


def layer(module):
    return module.removeprefix("ray_ckpt.").partition(".")[0]


def test_imports_point_one_way():
    upward = [
        f"{module} imports {other}"
        for module, others in GRAPH.items()
        for other in others
        if layer(other) != layer(module) and DEPTH[layer(other)] >= DEPTH[layer(module)]
    ]
    assert upward == []


def test_there_is_no_import_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(GRAPH)


def is_covered(module):
    return is_covered_by_key(str(FILES[module]), str(ROOT / module.partition(".")[0]))


def test_code_that_the_lookup_key_covers_imports_no_other_code():
    packages_above = {module: {module.rpartition(".")[0]} & FILES.keys() for module in FILES}
    escapes = [
        f"{module} imports {other}"
        for module in filter(is_covered, FILES)
        for other in GRAPH[module] | packages_above[module]
        if not is_covered(other)
    ]
    # The shell runs only in the owner. It hands what the decorator made to serve/workload.py.
    assert escapes == ["ray_ckpt.serve.decorator imports ray_ckpt.serve.shell"]


def test_the_lookup_key_covers_the_lifecycle_the_workloads_and_all_that_runs_in_an_engine():
    needed = r"\.(lifecycle|workloads?|decorator|inside|supervisor|loader)(\.|$)"
    assert [
        module for module in FILES if re.search(needed, module) and not is_covered(module)
    ] == []


def test_the_decorator_brings_no_unrelated_code_into_an_engine():
    """An engine imports it along with the user's module, which makes all of these files inputs."""
    loaded = ["ray_ckpt.serve.decorator"]
    for module in loaded:
        loaded += imports_of(module, lambda tree: tree.body) - {*loaded}
    assert "ray_ckpt.serve.blueprint" in loaded
    unrelated = r"ray_ckpt\.(cli|gateway|pool|bench|serve\.autoscaling)\b"
    assert [module for module in loaded if re.match(unrelated, module)] == []


def test_no_module_is_reached_by_a_string_that_these_tests_cannot_see():
    for module, path in FILES.items():
        text = path.read_text()
        for name in re.findall(r'Unimported\("([\w.]+)"\)', text):
            assert name in GRAPH[module], f"{module} must import {name} under TYPE_CHECKING"
        assert not re.search(r'call(_all)?\(\s*f?"[\w.{}]+:', text), module


@pytest.mark.parametrize(
    "module",
    ["ray_ckpt.sandbox.supervisor.main", "ray_ckpt.gpu.loader.main", "ray_ckpt.gpu.helper.main"],
)
def test_a_helper_process_needs_only_the_standard_library(module):
    script = f"import sys; sys.path.append({str(ROOT)!r}); import {module}"
    subprocess.run([sys.executable, "-I", "-S", "-c", script], check=True)


def test_the_architecture_page_maps_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    for package in pkgutil.iter_modules([ROOT / "ray_ckpt"]):
        assert not package.ispkg or f"`{package.name}/" in page
