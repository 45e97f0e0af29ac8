"""Small programs that reach a value in many ways, the files they run on, and changes to those."""

import mmap
import os
import re
import shutil
from dataclasses import dataclass

from hypothesis import strategies as st

STATIC_CAT = """
#include <fcntl.h>
#include <unistd.h>
int main(int argc, char **argv) {
    char text[64];
    int size = read(open(argv[1], O_RDONLY), text, sizeof text);
    return size < 0 || write(1, text, size) < 0;
}
"""

PRELUDE = """
import contextlib, ctypes, glob, mmap, os, shutil, subprocess, tempfile
from pathlib import Path
libc, values = ctypes.CDLL("libc.so.6"), []

def run(*argv, **how):
    return subprocess.run(argv, check=True, capture_output=True, **how).stdout

def drain(fd):
    with open(fd) as file:
        return file.read()

def opened(path, mode):
    with open(path, mode) as file:
        file.seek(0)
        return file.read()

@contextlib.contextmanager
def descriptor(path):
    yield (fd := os.open(path, os.O_RDONLY))
    os.close(fd)

@contextlib.contextmanager
def entered(path):
    with descriptor(".") as back:
        os.chdir(path)
        yield
        os.fchdir(back)
"""

# Each calls `use` with a path, or with several. D is the program's own folder.
ROUTES = {
    "name": "values.append(use('D/c'))",
    "file link": "values.append(use('D/link'))",
    "folder link": "values.append(use('D/current/c'))",
    "up from a link": "values.append(use('D/current/../c'))",
    "absolute": "values.append(use(os.path.abspath('D/current/c')))",
    "realpath": "values.append(use(os.path.realpath('D/current') + '/c'))",
    "resolve": "values.append(use(str(Path('D/link').resolve())))",
    "readlink": "values.append(use('D/' + os.readlink('D/current') + '/c'))",
    "chdir": "with entered('D/current'): values.append(use('c'))",
    "chdir twice": "with entered('D'), entered('current'): values.append(use('../c'))",
    "getcwd": "with entered('D/current'): values.append(use(os.getcwd() + '/c'))",
    "fchdir": "with descriptor('D/current') as fd, entered(fd): values.append(use('c'))",
    "listdir": "values += [use('D/many/' + name) for name in sorted(os.listdir('D/many'))]",
    "glob": "values += [use(path) for path in sorted(glob.glob('D/many/*'))]",
    "walk": "values += [use(f'{d}/{n}') for d, _, ns in os.walk('D/many') for n in sorted(ns)]",
    "optional": "values.append(use('D/extra' if os.path.exists('D/extra') else 'D/c'))",
    "override": "values.append(use('D/c' if os.path.exists('D/c') else 'D/a/c'))",
    "optional folder": "values.append(use('D/lora/c' if os.path.isdir('D/lora') else 'D/c'))",
    "under try": "try: values.append(use('D/lora/c'))\nexcept Exception: values.append(use('D/c'))",
    "named like a cache": "values.append(use('D/torch_extensions/c'))",
    "credential": "values.append(use('D/secrets/token'))",
    "config map": "values.append(use('D/map/c'))",
    "config map, resolved": "values.append(use(os.path.realpath('D/map/c')))",
    "config map, listed": "values += [use(path) for path in sorted(glob.glob('D/map/*'))]",
}
USES = {
    "open": "opened(p, 'r')",
    "update": "opened(p, 'r+')",
    "append": "opened(p, 'a+')",
    "touch": "Path(p).touch() or opened(p, 'r')",
    "create": "drain(os.open(p, os.O_RDONLY | os.O_CREAT, 0o644))",
    "folder descriptor": "drain(os.open(os.path.basename(p), os.O_RDONLY, dir_fd=os.open("
    "os.path.dirname(p) or '.', os.O_RDONLY)))",
    "mmap": "mmap.mmap(os.open(p, os.O_RDONLY), 0, access=mmap.ACCESS_READ)[:]",
    "ctypes": "drain(libc.open(p.encode(), 0))",
    "system call": "drain(libc.syscall(2, p.encode(), 0))",
    "child": "run('cat', p)",
    "child, no environment": "run('/bin/cat', p, env={})",
    "shell": "run('/bin/sh', '-c', 'cat < \"$0\"', p, env={'PATH': '/usr/bin:/bin'})",
    "static child": "run(STATIC_CAT, p)",
    "copy": "opened(shutil.copy(p, tempfile.mkdtemp()), 'r')",
    "size": "os.path.getsize(p)",
    "access": "os.access(p, os.X_OK)",
    "mode": "os.stat(p).st_mode & 0o100",
}
OTHERS = {
    "variable": "values.append(os.environ.get('V'))",
    "getenv": "(getenv := ctypes.CDLL(None).getenv).restype = ctypes.c_char_p\n"
    "values.append(getenv(b'V'))",
    "expandvars": "values.append(os.path.expandvars('$V'))",
    "shell variable": "values.append(run('/bin/sh', '-c', 'echo $V'))",
    "settings": "from pydantic_settings import BaseSettings\n"
    "class Settings(BaseSettings): V: str = 'default'\nvalues.append(Settings().V)",
    "scan": "values.append([v for k, v in os.environ.items() if k.startswith('V')])",
    "copied variable": "values.append(dict(os.environ).get('V'))",
    "dotenv variable": "import dotenv, io\n"
    "values.append(dotenv.dotenv_values(stream=io.StringIO('DIR=/models/${V}'))['DIR'])",
    "script variable": "Path(script := tempfile.mktemp()).write_text('echo $V')\n"
    "values.append(run('/bin/sh', script))",
    "time": "values.append(os.path.getmtime('D/c') > 2e9)",
    "thread": "import threading\n"
    "(reader := threading.Thread(target=lambda: values.append(opened('D/c', 'r')))).start()\n"
    "reader.join()",
    "names": "values.append(sorted(os.listdir('D/many')))",
    "is a folder": "values.append(os.path.isdir('D/many'))",
    "import": "import runpy; values.append(runpy.run_path('D/code.py')['value'])",
    "default": "if not os.path.exists('D/extra'): Path('D/extra').write_text('default')\n"
    "values.append(opened('D/extra', 'r'))",
    "output": "os.makedirs('D/out', exist_ok=True); shutil.copyfile('D/c', 'D/out/c')\n"
    "later.append('D/out/c')",
}
VARIABLES = ["FLAVOUR", "PADDING_TOKEN", "DB_PASSWORD", "CACHE_DIR", "MODEL_HOME", "SERVICE_PORT"]
VARIABLES += ["OPENAI_API_KEY"]
FILES = ["c", "link", "a/c", "a/r1/c", "b/c", "b/r2/c", "many/x", "many/y", "code.py", "map/c"]
FILES += ["lora/c", "torch_extensions/c", "secrets/token"]


@dataclass(frozen=True)
class Program:
    parts: list[tuple[str, ...]]  # a route and a use, or one of OTHERS and a variable

    def source(self, static_cat):
        lines = [PRELUDE, f"STATIC_CAT, later = {str(static_cat)!r}, []"]
        for number, (way, detail) in enumerate(self.parts):
            text = (
                f"use = lambda p: {USES[detail]}\n{ROUTES[way]}" if way in ROUTES else OTHERS[way]
            )
            for old, new in {"'D": f"'d{number}", "$V": f"${detail}_{number}"}.items():
                text = text.replace(old, new)
            for old in ("'V'", " V:", ".V)", "{V}"):
                text = text.replace(old, old.replace("V", f"{detail}_{number}"))
            lines.append(text)
        lines.append("def result(): return repr([values, [opened(p, 'r') for p in later]])")
        return "\n".join(lines)

    def changes(self, number, chance):
        """Mostly those that may concern this part, or few cases would put anything to the test."""
        way = self.parts[number][0]
        if chance.random() < 0.25:
            return chance.choice([[*HARMLESS], [*CHANGES]])
        words = next(words for ways, words in _CONCERNS.items() if re.search(ways, way))
        return [name for name in [*CHANGES, *OF_VARIABLES] if re.search(words, name)]

    def variable(self, number):
        return f"{self.parts[number][1]}_{number}".replace(" ", "_").replace(",", "")


def lay_out(folder, pod):
    """`pod` names the ConfigMap's hidden folder."""
    hidden = f"..2026_01_02_03_04_05.{pod}"
    for name in FILES:
        if name != "link":
            path = folder / name.replace("map/", f"map/{hidden}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("value = 1" if name.endswith(".py") else name)
    links = {"link": "a/r1/c", "current": "a/r1", "map/..data": hidden, "map/c": "..data/c"}
    for name, target in links.items():
        (folder / name).symlink_to(target)


def _relink(link, target):
    link.unlink()
    link.symlink_to(target)


def _edit(path):
    """With the same size, inode and modification time."""
    before = path.stat()
    path.write_text(path.read_text()[:-1] + "2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def _edit_later(path):
    path.write_text(path.read_text()[:-1] + "2")
    os.utime(path, (3e9, 3e9))


def _edit_through_a_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
        content[:] = content[:-1] + b"2"


def _replace(path):
    (new := path.with_name("new")).write_text("value = 333")
    new.rename(path)


def _make_a_folder_of(link):
    link.unlink()
    shutil.copytree(link.parent / "b/r2", link)


ON_FILES = {
    "edit": _edit,
    "edit later": _edit_later,
    "edit through a mapping": _edit_through_a_mapping,
    "replace": _replace,
    "chmod": lambda path: path.chmod(0o755),
    "remove": lambda path: path.unlink(),
    "rename": lambda path: path.rename(path.with_name("renamed")),
}
CHANGES = {
    **{
        f"{verb} {name}": lambda folder, act=act, name=name: act(folder / name)
        for verb, act in ON_FILES.items()
        for name in FILES
    },
    "point the folder link elsewhere": lambda folder: _relink(folder / "current", "b/r2"),
    "point the file link elsewhere": lambda folder: _relink(folder / "link", "b/r2/c"),
    "put a folder in the link's place": lambda folder: _make_a_folder_of(folder / "current"),
    "add the optional file": lambda folder: (folder / "extra").write_text("extra"),
    "add to the folder": lambda folder: (folder / "many/z").write_text("z"),
    "add to the config map": lambda folder: (folder / "map/d").symlink_to("..data/c"),
    "remove the folder": lambda folder: shutil.rmtree(folder / "many"),
    "remove lora": lambda folder: shutil.rmtree(folder / "lora"),
    "put a file in the output's place": lambda folder: (
        (folder / "out").mkdir(exist_ok=True) or (folder / "out/c").write_text("the user's")
    ),
}
# Each of these must still restore.
HARMLESS = {
    "nothing": lambda folder: None,
    "touch everything": lambda folder: [os.utime(folder / name) for name in FILES],
    "add an unrelated file": lambda folder: (folder.parent.parent / "notes").write_text("new"),
    "move to another pod": lambda folder: None,
    "write the same again": lambda folder: [
        (folder / name).write_text((folder / name).read_text()) for name in FILES
    ],
}
OF_VARIABLES = ["set", "unset", "empty"]
_CONCERNS = {
    "variable|getenv|expandvars|settings|scan": "^(set|unset|empty)$",
    "optional folder|under try": "lora",
    "cache": "torch_extensions",
    "credential": "token",
    "config map": "map",
    "listdir|glob|walk|names|is a folder": "many|the folder$",
    "import": "code",
    "name|optional|override|default|output|time|thread": " c$|optional|output",
    "up from|twice": " a/c|link",
    "": "a/r1|link",
}

_part = st.one_of(
    *[st.tuples(st.sampled_from(list(ROUTES)), st.sampled_from(list(USES)))] * 3,
    st.tuples(st.sampled_from(list(OTHERS)), st.sampled_from(VARIABLES)),
)
programs = st.builds(Program, st.lists(_part, min_size=1, max_size=3))
