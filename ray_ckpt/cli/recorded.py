"""A snapshot's recorded inputs, as `ray-ckpt inspect` shows them."""

from collections.abc import Iterator
from typing import Any

from ray_ckpt.errors import Damaged
from ray_ckpt.inputs import places
from ray_ckpt.inputs.recorded import Kind
from ray_ckpt.lifecycle.state import State
from ray_ckpt.snapshot.manifest import Manifest

_USES = {
    Kind.CODE: "code",
    Kind.MAPPED: "mapped",
    Kind.DATA: "read",
    Kind.EXAMINED: "looked at",
    Kind.SIZE: "size",
    Kind.MISSING: "absent",
    Kind.LISTED: "listed",
    Kind.SEARCHED: "searched",
    Kind.LINK: "link",
    Kind.FOLDER: "folder",
    Kind.PRESENT: "present",
    Kind.EMPTY: "absent or empty",
    Kind.ACCESS: "permissions",
    Kind.MODE: "permissions",
}


def describe(manifest: Manifest) -> dict[str, Any] | None:
    """Return the names of a snapshot's inputs, and never their values, which may be secret.

    Returns None for a snapshot whose release recorded its inputs in another form.
    """
    try:
        inputs = State.of(manifest).inputs
    except Damaged:
        return None
    files: dict[str, list[str]] = {}
    for entry in inputs.files:
        if entry.kind in _USES:
            files.setdefault(_text(entry.path), []).append(_USES[entry.kind])
    variables = dict.fromkeys(inputs.variables.digests, "set")
    variables |= dict.fromkeys(inputs.variables.unset, "unset")
    for name, joiner in inputs.variables.settings:
        variables[f"{name}{joiner}"] = "a settings field, in any letter case"
    variables |= dict.fromkeys(inputs.variables.patterns, "a library looks for these")
    if inputs.variables.scanner:
        variables["*"] = f"{inputs.variables.scanner} went through the whole environment"
    return {
        "revisions": {f"{it.name}@{it.revision}": it.commit for it in inputs.revisions},
        "files": {path: list(dict.fromkeys(uses)) for path, uses in files.items()},
        "variables": variables,
        "facts": sorted(inputs.facts),
        "outputs": {_text(output.path): output.kind for output in inputs.outputs},
        "excluded": {_text(item.name): item.why for item in inputs.excluded},
    }


def rows(described: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the rows of a table. Installed files are only counted: torch alone has thousands."""
    files = described["files"]
    own = {path: ", ".join(uses) for path, uses in files.items() if not _is_software(path)}
    if installed := len(files) - len(own):
        own["installed software"] = f"{installed} paths, which --json lists"
    sections = {
        "files": own,
        "variables": described["variables"],
        "revisions on the hub": described["revisions"],
        "facts of the launch": dict.fromkeys(described["facts"], "unchanged"),
        "left on disk": described["outputs"],
        "read but excluded": described["excluded"],
    }
    for title, section in sections.items():
        if section:
            yield title, ""
            yield from ((f"  {name}", text) for name, text in section.items())


def _is_software(path: str) -> bool:
    return places.is_system(f"{path}/") or "/lib/python3" in path


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace").removesuffix("/.")
