"""Without a sealing key, a store that is remote or in others' hands is neither read nor written."""

import grp
import json
import os
import pwd
import re
import struct
import sys

import pytest

from ray_ckpt.errors import StoreError
from ray_ckpt.node import writers
from ray_ckpt.store.repository import Repository
from tests.store.conftest import stores
from tests.store.test_file_servers import served
from tests.support.ports import free_port
from tests.support.snapshots import KEY, MIB, SECRET, contents, ids, publish, restore

STRANGER = 4321
BOTH_WAYS_OUT = r"Set RAY_CKPT_KEY .*`ray-ckpt keygen`.* RAY_CKPT_TRUST_STORE=1"


def let_stranger_write(path):
    """What `setfacl -m u:STRANGER:rwx` stores: tag, permissions and id, as in acl_ea.h."""
    nobody = 0xFFFFFFFF
    entries = [(1, 7, nobody), (2, 7, STRANGER), (4, 0, nobody), (16, 7, nobody), (32, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", acl)


def give_away(path):
    os.chown(path, STRANGER, -1, follow_symlinks=False)


def move_behind_a_link(path, mode):
    (elsewhere := path.parents[1] / "elsewhere").mkdir()
    elsewhere.chmod(mode)
    path.rename(elsewhere / "store")
    path.symlink_to("../elsewhere/store")


def replace_with_a_strangers_link(root):
    move_behind_a_link(root, 0o700)
    root.parent.chmod(0o1777)
    give_away(root)


def open_a_chunk_file(root):
    (root / "_chunks").chmod(0o755)
    next(root.glob("_chunks/*.blob")).chmod(0o666)


EXPOSURES = {
    "owner": (give_away, f"store belongs to the user {STRANGER}"),
    "group": (lambda root: root.chmod(0o770), "the group 0 can write .*store"),
    "everyone": (lambda root: root.chmod(0o1777), "any user can write .*store"),
    "ACL": (let_stranger_write, "an ACL lets others write .*store"),
    "parent's owner": (lambda root: give_away(root.parent), "parent belongs to the user"),
    "parent's group": (lambda root: root.parent.chmod(0o775), "the group 0 can write .*parent"),
    "parent's ACL": (lambda root: let_stranger_write(root.parent), "an ACL .*parent"),
    "link's target": (lambda root: move_behind_a_link(root, 0o777), "write .*elsewhere"),
    "link's owner": (replace_with_a_strangers_link, "store belongs to the user"),
    "key's folder": (lambda root: give_away(root / KEY), f"{KEY} belongs to the user"),
    "chunk file": (open_a_chunk_file, r"any user can write .*\.blob"),
}


@pytest.fixture
def root(tmp_path, monkeypatch, own_store_and_cache):
    monkeypatch.setenv("RAY_CKPT_STORE", str(tmp_path / "parent/store"))
    return tmp_path / "parent/store"


def assert_refused(repository, reason):
    for use in (ids, lambda it: it.draft(KEY, 1), lambda it: it.forget_unlisted(KEY)):
        with pytest.raises(StoreError, match=f"{reason}.*{BOTH_WAYS_OUT}"):
            use(repository)


@pytest.mark.parametrize("exposure", EXPOSURES)
def test_a_folder_that_another_user_controls_needs_a_key_or_trust(
    exposure, root, node, monkeypatch
):
    publish(node("a"), blobs := contents(MIB))
    expose, reason = EXPOSURES[exposure]
    expose(root)
    assert_refused(node("a"), reason)

    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    assert restore(node("a"))[1] == blobs
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "no")
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    publish(node("a"), sealed := contents())
    assert restore(node("b"))[1] == sealed


def test_a_store_that_others_can_only_read_or_stand_beside_is_used(root, node):
    publish(node("a"), blobs := contents(MIB))
    for path in (root, *root.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    move_behind_a_link(root, 0o1777)
    assert restore(node("a"))[1] == blobs


def test_no_store_is_made_in_a_folder_that_others_can_write(root, node):
    root.parent.mkdir()
    root.parent.chmod(0o777)
    assert_refused(node("a"), "any user can write")
    assert not root.exists()


@pytest.mark.parametrize("name", ["", "manifest", "pages-0.blob"])
def test_a_snapshot_that_another_user_could_have_written_gives_way_to_a_new_one(name, root, node):
    folder = root / KEY / publish(node("a"), contents()).id
    folder.chmod(0o755)
    give_away(folder / name)
    repository = node("a")
    assert ids(repository) == []
    assert f"belongs to the user {STRANGER}" in next(iter(repository.skipped.values()))
    new = publish(repository, contents())
    assert ids(node("a")) == [new.id]


@pytest.mark.parametrize(
    ("group_name", "members", "is_private"),
    [("ada", [], True), ("ada", ["bob"], False), ("staff", [], False)],
)
def test_a_parent_may_be_writable_by_a_group_with_only_this_user(
    group_name, members, is_private, root, monkeypatch
):
    root.mkdir(parents=True)
    os.chown(root.parent, -1, STRANGER)
    root.parent.chmod(0o775)
    user = pwd.struct_passwd(("ada", "x", os.geteuid(), STRANGER, "", "/", ""))
    group = grp.struct_group((group_name, "x", STRANGER, members))
    monkeypatch.setattr(pwd, "getpwuid", lambda _: user)
    monkeypatch.setattr(grp, "getgrgid", lambda _: group)
    assert (writers.other_writer(str(root)) is None) == is_private


def test_a_mounted_file_server_is_a_remote_store(tmp_path):
    exported, mount = tmp_path / "exported", tmp_path / "nfs"
    for folder in (exported, mount):
        folder.mkdir()
    (tmp_path / "link").symlink_to(mount)
    with served(exported, mount, squashed_client=True):
        assert_refused(Repository(str(tmp_path / "link/new/store")), "network or FUSE file system")
    assert list(exported.iterdir()) == []


@stores("s3")
def test_a_remote_store_gets_no_request_without_a_key_or_trust(store, node, monkeypatch):
    publish(node("a"), contents())
    monkeypatch.delenv("RAY_CKPT_TRUST_STORE")
    store.relay.requests.clear()
    repository = node("a")
    assert_refused(repository, "it is remote")
    assert repository.keep_log(KEY, "text").startswith(os.environ["RAY_CKPT_CACHE_DIR"])
    assert store.relay.requests == []


@stores("local", "s3")
def test_an_unsealed_store_can_still_be_managed(store, node, cli, monkeypatch):
    for key in ("first", "second"):
        publish(node("a"), contents(MIB), key)
    monkeypatch.delenv("RAY_CKPT_TRUST_STORE", raising=False)
    if hasattr(store, "path"):
        give_away(store.path)
    refused = cli("prefetch", "first")
    assert (refused.status, "RAY_CKPT_TRUST_STORE=1" in refused.out) == (1, True)
    assert len(cli("ls", "--json").json) == 2
    for command in ("inspect", "verify", "pin", "unpin", "rm"):
        assert cli(command, "first").status == 0
    assert cli("gc", "--keep", 0, "--grace", 0).status == 0
    assert store.files() == []


@pytest.mark.long
def test_a_build_job_fails_until_the_store_is_trusted(root, folder, cli, monkeypatch):
    root.mkdir(parents=True)
    root.chmod(0o770)
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port := free_port())]
    models = {"models": {"files": {"command": command, "port": port, "gpus": 0}}}
    (folder / "models.yaml").write_text(json.dumps(models))
    refused = cli("build", "models.yaml")
    assert refused.status == 1
    assert re.search(BOTH_WAYS_OUT, refused.err)
    assert list(root.iterdir()) == []
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    assert cli("build", "models.yaml", "--json").json[0]["outcome"] == "built"


def test_keygen_makes_a_new_key_that_seals(cli, node, monkeypatch):
    first, second = cli("keygen").out, cli("keygen").out
    assert len(bytes.fromhex(first)) == 32
    assert first != second
    monkeypatch.setenv("RAY_CKPT_KEY", first)
    publish(node("a"), contents())
    assert cli("ls", "--json").json[0]["sealed"]
