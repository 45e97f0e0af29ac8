"""Ways in which a restored engine could differ from a cold one, through Engine and real CRIU."""

import logging
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from ray_ckpt.errors import ConfigError, NoSnapshot
from ray_ckpt.sandbox.client import Sandbox
from tests.inputs.programs import STATIC_CAT
from tests.support.pods import pod_variables
from tests.support.scripted import Script

pytestmark = pytest.mark.usefixtures("folder")


def write(name, text="one"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def captured(source, **options):
    """A script that restores as long as nothing changes."""
    script = Script(f"import subprocess\nfrom pathlib import Path\n{source}", **options)
    script.capture()
    script.restore()
    return script


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


LOAD = "value = [p.read_text() for p in sorted(Path('m').glob('*.bin'))], open('m/config').read()"


def test_data_that_is_absent_is_no_miss_unless_it_is_only_partly_gone():
    write("m/config"), write("m/a.bin"), write("m/b.bin")
    script = captured(LOAD)
    shutil.rmtree("m")
    script.restore()
    os.mkdir("m")  # an empty mount point
    script.restore()
    write("m/config"), write("m/a.bin")
    reason, value = script.miss("value")
    assert "b.bin is gone" in reason and value == (["one"], "one")


def test_data_with_something_else_in_its_place_is_a_miss():
    write("m/weights")
    script = captured("try: value = open('m/weights').read()\nexcept OSError: value = 'shards'")
    os.rename("m/weights", "m/weights-1")
    reason, value = script.miss("value")
    assert "weights-1 is new" in reason and value == "shards"


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_an_optional_file_that_was_deleted_is_a_miss(mode):
    write("override"), write("app.txt")
    script = captured(f"value = os.path.exists('override') and open('override', {mode!r}).read()")
    os.unlink("override")
    reason, value = script.miss("value")
    assert "override" in reason and value is False


@pytest.mark.parametrize(
    "read",
    [
        "os.chdir('current'); value = open('c').read()",
        "value = os.read(os.open('c', 0, dir_fd=os.open('current', 0)), 9).decode()",
        "value = subprocess.check_output(['cat', 'c'], cwd='current', text=True)",
    ],
)
def test_a_link_on_the_way_to_a_file_counts(read):
    write("r1/c"), write("r2/c", "two"), os.symlink("r1", "current")
    script = captured(read)
    os.unlink("current"), os.symlink("r2", "current")
    reason, value = script.miss("value")
    assert "current" in reason and value == "two"


@pytest.mark.parametrize("there", [True, False])
@pytest.mark.parametrize(
    "first",
    [
        "Path('c').touch()",
        "open('c', 'a').close()",
        "os.path.exists('c') or Path('c').write_text('default')",
        "try: open('c', 'x').close()\nexcept FileExistsError: pass",
    ],
)
def test_a_write_does_not_hide_a_read(first, there):
    if there:
        write("c")
    script = captured(f"{first}\nvalue = open('c').read()")
    write("c", "two")
    reason, value = script.miss("value")
    assert "/c" in reason and value == "two"


def test_a_file_that_every_start_changes_gives_no_snapshot_unless_it_is_ignored():
    write("count", "0")
    source = "value = int(open('count').read()); open('count', 'w').write(str(value + 1))"
    for expected in (0, 1):
        with Script(source).start() as engine:
            assert (engine.info.origin, engine.call("get", "value")) == ("cold", expected)
            assert "ignore=" in engine.info.reason
    captured(source, ignore="count")


@pytest.mark.parametrize(
    "read",
    [
        "subprocess.check_output(['cat', 'c'], env={'PATH': '/usr/bin:/bin'})",
        "subprocess.check_output(['env', '-i', 'cat', 'c'])",
        "subprocess.check_output(['../static', 'c'])",
        "os.read(__import__('ctypes').CDLL('libc.so.6').open(b'c', 0), 9)",
    ],
)
def test_a_file_counts_whichever_program_or_call_opened_it(read, project):
    project.compile("static", STATIC_CAT, "-static").rename("../static")
    write("c")
    script = captured(f"value = {read}")
    write("c", "two")
    assert script.miss("value") == (f"the file {os.path.abspath('c')} changed", b"two")


@pytest.mark.parametrize("from_root", [False, True])
def test_a_static_compiler_does_not_make_the_working_folder_an_input(
    project, monkeypatch, from_root
):
    static, header = project.compile("static", STATIC_CAT, "-static"), project.write("inc/a.h")
    busy = project.write("inc/busy/0").parent  # its ctime changes, though it is no new entry
    if from_root:
        monkeypatch.chdir("/")
    script = captured(
        f"subprocess.check_output([{str(static)!r}, {str(header)!r}, 'sm_90'])\n"
        f"os.chmod({str(busy)!r}, 0o755), os.rmdir(__import__('tempfile').mkdtemp(dir='/tmp'))"
    )
    if not from_root:
        write("server.txt")
        script.restore()


def test_a_missing_file_that_a_start_would_make_anew_is_a_miss():
    write("c")
    script = captured("Path('c').touch(); value = open('c').read()")
    os.unlink("c")
    reason, value = script.miss("value")
    assert "/c is gone" in reason and value == ""


def test_permissions_that_initialisation_set_must_be_there():
    write("tool")
    script = captured("os.chmod('tool', 0o755)")
    os.chmod("tool", 0o644)
    reason, allowed = script.miss("os.access('tool', os.X_OK)")
    assert "permissions" in reason and allowed


def test_a_child_does_not_see_what_was_added_to_record_it():
    script = Script("import subprocess; value = subprocess.check_output(['env'], env={'A': '1'})")
    assert script.capture("value") == b"A=1\n"


def test_without_the_kernels_record_a_static_program_must_be_pinned(project, monkeypatch):
    call = Sandbox.call

    def without_fanotify(sandbox, method, *args, **kwargs):
        result = call(sandbox, method, *args, **kwargs)
        return "the kernel cannot report" if method.__name__ == "opened_files" else result

    monkeypatch.setattr(Sandbox, "call", without_fanotify)
    static = project.compile("static", STATIC_CAT, "-static")
    write("c")
    captured("subprocess.check_output(['cat', 'c'])")
    source = f"import subprocess; subprocess.check_output([{str(static)!r}, 'c'])"
    with Script(source).start() as engine:
        assert engine.info.origin == "cold"
        assert f"the files that {static} read" in engine.info.reason
    captured(source, depends_on="c")


def test_a_rotated_password_is_a_miss_unless_it_is_ignored(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("DB_PASSWORD", "hunter-one")
    write("certs/a.pem")
    source = "value = os.environ['DB_PASSWORD']; open('certs/a.pem').read()"
    strict, lenient = captured(source), captured(source, ignore=["DB_*", "certs/*.pem"])
    monkeypatch.setenv("DB_PASSWORD", "hunter-two")
    reason, value = strict.miss("value")
    assert "DB_PASSWORD changed" in reason and "ignore=" in reason and value == "hunter-two"
    write("certs/a.pem", "two")
    caplog.clear()
    assert lenient.restore("value, os.environ['DB_PASSWORD']") == ("hunter-one", "hunter-two")
    (warning,) = warnings(caplog)
    assert "DB_PASSWORD" in warning and "certs/a.pem" in warning
    manifests = [path.read_bytes() for path in (tmp_path / "store").rglob("manifest*")]
    assert manifests and b"hunter" not in b"".join(manifests) + (caplog.text + reason).encode()


CREDENTIALS = """
import ctypes
def read():
    (getenv := ctypes.CDLL(None).getenv).restype = ctypes.c_char_p
    return open('secrets/token').read(), os.environ['OPENAI_API_KEY'], getenv(b'HTTPS_PROXY')
value, model = read(), open('model').read() + os.environ['FLAVOUR']
"""
READS_AGAIN = """
def after_restore():
    global value
    value = read()
    print(open('model').read(), os.environ['FLAVOUR'])
"""


@pytest.fixture
def rotate(monkeypatch):
    def rotate(text):
        write("secrets/token", text)
        monkeypatch.setenv("OPENAI_API_KEY", text)
        monkeypatch.setenv("HTTPS_PROXY", text)
        return text, text, text.encode()

    write("model"), monkeypatch.setenv("FLAVOUR", "one"), rotate("one")
    return rotate


def test_a_fleet_whose_pods_each_have_a_credential_stops_capturing_and_is_told_why(rotate):
    script = captured(CREDENTIALS)
    write("secrets/token", "two")
    reason, value = script.miss("value")
    assert "secrets/token changed" in reason and value[0] == "two"
    third = rotate("three")
    assert script.miss("value")[1] == third
    fourth = rotate("four")
    with script.start() as engine:
        assert (engine.info.origin, engine.call("get", "value")) == ("cold", fourth)
        assert "no more are captured" in engine.info.reason
        assert "read it again in after_restore()" in engine.info.reason
    write("model", "two")  # a new model is still captured
    assert script.miss("value")[1] == fourth


def test_a_credential_that_after_restore_reads_again_is_no_input_but_a_model_is(
    rotate, monkeypatch, caplog
):
    script = captured(CREDENTIALS + READS_AGAIN)
    expected = rotate("two")
    assert script.restore("value") == expected
    assert not warnings(caplog)
    write("model", "two")
    assert script.miss("model")[1] == "twoone"
    monkeypatch.setenv("FLAVOUR", "two")
    assert script.miss("model")[1] == "twotwo"


BACKGROUND_READER = """
import threading, time
from pathlib import Path
read, original = [], os.stat('/proc/self/ns/time').st_ino
def keep_reading():
    # Only the original goes on, so a copy holds exactly what was read before the dump.
    while os.stat('/proc/self/ns/time').st_ino == original:
        read.append(Path(f'files/{len(read)}').read_text())
        time.sleep(0.01)
threading.Thread(target=keep_reading, daemon=True).start()
"""


def test_what_a_background_thread_reads_until_the_dump_is_an_input():
    for number in range(5000):
        write(f"files/{number}")
    script = Script(BACKGROUND_READER)
    for _ in range(5):  # a capture gives up if it meets one of these files open
        with script.start() as engine:
            if engine.info.origin == "captured":
                break
        shutil.rmtree(os.environ["RAY_CKPT_CACHE_DIR"])
    with script.start(mode="require") as engine:
        last = engine.call("get", "len(read)") - 1
    write(f"files/{last}", "two")
    with pytest.raises(NoSnapshot, match=f"files/{last} changed"):
        script.start(mode="require")


def test_weights_in_ram_that_are_edited_through_a_mapping_are_a_miss():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_ram:
        for path in (Path(in_ram, "weights"), Path("weights")):
            path.write_text("one")
            with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as weights:
                weights[:] = weights[:]  # on a disk, the page stays writable from here on
                script = captured(f"value = open({str(path)!r}).read()")
                weights[:] = b"two"
                reason, value = script.miss("value")
            assert "weights changed" in reason and value == "two"


def test_a_file_that_was_only_compared_by_its_time_counts_by_its_content():
    write("source"), write("built")
    script = captured("value = os.path.getmtime('source') > os.path.getmtime('built')")
    write("source", "two")
    reason, value = script.miss("value")
    assert "source changed" in reason and value is True


def test_a_package_that_is_named_like_a_cache_is_an_input(monkeypatch):
    write("torch_extensions/__init__.py", "value = 1")
    monkeypatch.syspath_prepend(os.getcwd())
    script = captured("from torch_extensions import value")
    write("torch_extensions/__init__.py", "value = 22")
    assert script.miss("value")[1] == 22


def test_a_path_that_initialisation_kept_must_not_lead_to_the_old_release(monkeypatch, tmp_path):
    write("later", "one")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    keeps, computes = captured("base = Path.cwd()"), captured("base = Path()")
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    write("later", "two")
    assert computes.restore("(base / 'later').read_text()") == "two"
    reason, value = keeps.miss("(base / 'later').read_text()")
    assert "kept the path" in reason and value == "two"


def test_so_must_one_that_a_librarys_object_keeps(monkeypatch, tmp_path):
    write("pages/index", "one")
    script = captured(
        "import jinja2; pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path.cwd()))"
    )
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    write("pages/index", "two")
    assert script.miss("pages.get_template('pages/index').render()")[1] == "two"


def test_a_library_is_searched_even_if_its_name_begins_like_a_skipped_one(monkeypatch, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "oss2.py").write_text("class Bucket:\n def __init__(self, at): self.at = at")
    monkeypatch.syspath_prepend(packages)
    write("later", "one")
    script = captured("import oss2; bucket = oss2.Bucket(os.getcwd())")
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    write("later", "two")
    reason, value = script.miss("Path(bucket.at, 'later').read_text()")
    assert "kept the path" in reason and value == "two"


def test_a_settings_class_that_after_restore_builds_again_renews_its_credentials_only(monkeypatch):
    monkeypatch.setenv("API_KEY", "one"), monkeypatch.setenv("MAX_TOKENS", "8")
    script = captured(
        "from pydantic_settings import BaseSettings\n"
        "class Settings(BaseSettings): api_key: str; max_tokens: int\n"
        "def after_restore(): globals()['key'] = Settings().api_key\n"
        "size = Settings().max_tokens"
    )
    monkeypatch.setenv("API_KEY", "two")
    assert script.restore("key, size") == ("two", 8)
    monkeypatch.setenv("MAX_TOKENS", "16")
    assert script.miss("size")[1] == 16


def test_a_variable_counts_if_a_script_in_the_temporary_folder_used_it(monkeypatch):
    script = captured(
        "import tempfile; Path(path := tempfile.mktemp()).write_text('echo $FLAVOUR')\n"
        "value = subprocess.check_output(['sh', path])"
    )
    monkeypatch.setenv("FLAVOUR", "mint")
    assert script.miss("value")[1] == b"mint\n"


def test_a_kept_copy_of_the_environment_has_the_new_pods_variables():
    with mock.patch.dict(os.environ, pod_variables("pod", 0, ["REDIS"])):
        script = captured("env = dict(os.environ)")
    with mock.patch.dict(os.environ, pod_variables("pod", 1, ["REDIS"])):
        assert script.restore("env['REDIS_SERVICE_HOST']") == "127.96.1.2"


@pytest.mark.parametrize("ignore", [3, [""], [None], b"NAME"])
def test_a_wrong_ignore_is_refused(ignore):
    with pytest.raises(ConfigError, match="ignore takes variable names and path patterns"):
        Script("", ignore=ignore).start()


@pytest.mark.parametrize("place", ["tempfile.gettempdir()", "'/dev/shm'"])
def test_a_file_in_a_temporary_folder_is_seen_and_counts(place, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    name = f"override-{os.urandom(6).hex()}"
    path = Path("/dev/shm" if "shm" in place else tmp_path, name)
    source = f"import tempfile; p = Path({place}, {name!r}); value = p.exists() and p.read_text()"
    script = captured(source)
    try:
        for text in ("one", "two"):
            path.write_text(text)
            reason, value = script.miss("value")
            assert str(path) in reason and value == text
            assert script.restore("value") == text
        with script.start(mode="restore", network="private") as engine:
            assert (engine.info.origin, engine.call("get", "value")) == ("cold", "two")
    finally:
        path.unlink()


@pytest.fixture
def temporary(monkeypatch, tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


LOCKS = """
import filelock, tempfile
def lock():
    with filelock.FileLock(Path(tempfile.gettempdir(), 'model.lock'), mode=0o666, timeout=30):
        return 'held'
lock()
"""


@pytest.mark.parametrize("left_behind", [True, False])
def test_a_lock_file_in_the_temporary_folder_works_and_does_not_count(temporary, left_behind):
    lock = temporary / "model.lock"
    if left_behind:
        lock.touch()
    script = captured(LOCKS)
    lock.unlink() if left_behind else lock.touch()
    assert script.restore("lock()") == "held"


NO_FOLLOWING = """
import errno, tempfile
def look(path):
    try: text = os.read(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), 9).decode()
    except OSError as error: text = errno.errorcode[error.errno]
    try: target = os.readlink(path)
    except OSError as error: target = errno.errorcode[error.errno]
    return text, target, os.path.islink(path)
value = [look(Path(tempfile.gettempdir(), name)) for name in ('file', 'link')]
"""


def test_a_hosts_temporary_file_is_a_link_only_if_it_is_one_there(temporary):
    write(temporary / "file"), write(temporary / "twin"), os.symlink("file", temporary / "link")
    script = captured(NO_FOLLOWING)
    assert script.restore("value") == [("one", "EINVAL", False), ("ELOOP", "file", True)]
    os.unlink(temporary / "link"), os.symlink("twin", temporary / "link")
    reason, value = script.miss("value")
    assert "link" in reason and value[1] == ("ELOOP", "twin", True)


# NVIDIA's compilers name their temporary files like this, and list the folder to delete them.
LISTS_TMPDIR = """
#include <dirent.h>
#include <stdlib.h>
const char name[] = "/%s_%%08x_%%08x";
int main() {
    DIR *folder = opendir(getenv("TMPDIR") ?: "/tmp");
    while (readdir(folder));
    return 0;
}
"""
COMPILES = """
import ctypes
subprocess.check_call(['./lister'])
ctypes.CDLL('./lister.so').main()
"""


def build_listers(prefix):
    source = (LISTS_TMPDIR % prefix).encode()
    for output in (["lister"], ["lister.so", "-shared", "-fPIC"]):
        subprocess.run(["cc", "-xc", "-", "-o", *output], input=source, check=True)


def test_a_compilers_search_for_its_temporary_files_does_not_count(temporary):
    build_listers("tmpxft")
    source = f"{COMPILES}subprocess.check_call(['./lister'], env={{}})\n"
    if shutil.which("nvcc"):
        write("k.cu", "__global__ void k() {}")
        source += "subprocess.check_call(['nvcc', '-cubin', 'k.cu', '-o', os.devnull])"
    script = captured(source)
    write(temporary / "unrelated")
    with tempfile.NamedTemporaryFile(dir="/tmp"):
        script.restore()


@pytest.mark.parametrize(
    ("prefix", "then"), [("other", ""), ("tmpxft", "os.listdir(os.environ['TMPDIR'])")]
)
def test_any_other_listing_of_the_temporary_folder_counts(prefix, then, temporary):
    build_listers(prefix)
    script = captured(COMPILES + then)
    write(temporary / "unrelated")
    assert "unrelated is new" in script.miss()[0]


MAKES = """
os.makedirs(os.getcwd(), exist_ok=True)
os.makedirs('out/empty', exist_ok=True)
Path('out/table').write_text(open('c').read())
os.path.lexists('latest') or os.symlink('out/table', 'latest')
"""


def test_what_initialisation_made_is_put_back(monkeypatch, tmp_path):
    write("c")
    script = captured(MAKES)
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    write("c")
    assert script.restore("open('latest').read(), os.listdir('out/empty')") == ("one", [])
    assert sorted(os.listdir("out")) == ["empty", "table"]


def test_what_another_release_or_the_user_left_is_a_miss_and_is_not_overwritten():
    write("c")
    script = captured(MAKES)
    write("out/table", "the user's")
    with pytest.raises(NoSnapshot, match="out/table, which initialisation wrote, changed"):
        script.start(mode="require")
    assert Path("out/table").read_text() == "the user's"


def test_an_outdated_snapshot_puts_nothing_back(store_in_ram):
    write("c")
    script = captured(MAKES)
    shutil.rmtree("out"), write("c", "two")
    with pytest.raises(NoSnapshot, match="/c changed"):
        script.start(mode="require")
    assert not os.path.exists("out")


def test_a_changed_permission_is_a_miss():
    write("tool")
    script = captured("value = os.access('tool', os.X_OK)")
    os.chmod("tool", 0o755)
    reason, value = script.miss("value")
    assert "permissions" in reason and value is True


def config_map(folder, pod, **files):
    hidden = f"..2026_12_26_10_00_00.{pod}"
    shutil.rmtree(folder, ignore_errors=True)
    for name, text in files.items():
        write(f"{folder}/{hidden}/{name}.py", text)
        os.symlink(f"..data/{name}.py", f"{folder}/{name}.py")
    os.symlink(hidden, f"{folder}/..data")


@pytest.mark.parametrize(
    ("read", "options"),
    [
        ("value = [p.read_text() for p in Path('map').glob('*.py')][0]", {}),
        ("value = [p.read_text() for p in Path('map').rglob('*.py')][0]", {}),
        ("value = Path('map/f.py').resolve().read_text()", {}),
        ("os.chdir('map/..data'); value = open('f.py').read()", {}),
        ("value = open('map/f.py').read()", {"depends_on": "map"}),
        ("import f; value = f'x = {f.x}'", {}),
        ("import f, inspect; inspect.stack(); value = f'x = {f.x}'", {}),
        pytest.param(
            "import f, inspect, torch; inspect.stack(); value = f'x = {f.x}'",
            {},
            marks=[pytest.mark.slow, pytest.mark.long],
        ),
    ],
)
def test_a_config_map_restores_in_every_pod_while_its_content_is_equal(read, options, monkeypatch):
    config_map("map", 1, f="x = 1")
    monkeypatch.syspath_prepend(os.path.abspath("map"))
    script = captured(read, **options)
    config_map("map", 2, f="x = 1")
    assert script.restore("value") == "x = 1"
    config_map("map", 3, f="x = 22")
    with script.start(mode="restore") as engine:
        assert (engine.info.origin, engine.call("get", "value")) == ("cold", "x = 22")


@pytest.mark.parametrize("options", [{}, {"depends_on": "."}])
def test_a_store_inside_a_folder_that_initialisation_walks(options):
    write("docs/a.txt")
    source = "value = [p.read_text() for p in Path('.').rglob('*.txt')]"
    script = captured(source, store="snapshots", **options)
    captured("", store="snapshots")
    assert script.restore("value") == ["one"]


def test_the_users_files_count_in_a_store_even_if_they_are_named_like_the_node_caches():
    write("notes/a.txt")
    write("digests")
    source = "value = Path('notes/a.txt').read_text() + Path('digests').read_text()"
    script = captured(source, store=".")
    write("digests", "two")
    assert script.miss("value")[1] == "onetwo"
    write("notes/a.txt", "two")
    assert script.miss("value")[1] == "twotwo"


@pytest.mark.slow
@pytest.mark.long
def test_weights_that_were_saved_again_in_shards_are_a_miss(tiny_model, tmp_path, monkeypatch):
    import transformers

    shutil.copytree(tiny_model, "m")
    script = captured(
        "import transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('m')\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained('m')"
    )
    shutil.move("m", tmp_path / "aside")
    with monkeypatch.context() as new_node:
        new_node.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "new-node"))
        script.restore()
    shutil.move(tmp_path / "aside", "m")
    config = Path("m/config.json").read_text()
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained("m")
    )
    os.unlink("m/model.safetensors")
    model.save_pretrained("m", max_shard_size="100KB")
    write("m/config.json", config), os.unlink("m/generation_config.json")
    with pytest.raises(NoSnapshot, match=r"model\.safetensors is gone"):
        script.start(mode="require")
