"""Clients that initialisation has used, and that hold a socket or a file while they are idle."""

import shutil
import socket
import sqlite3
from contextlib import closing

import pytest

from tests.support.scripted import Script


def test_each_copy_of_a_udp_client_sends_from_a_port_of_its_own():
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        statsd.settimeout(60)
        script = Script(f"""
            import socket
            plain, connected = (socket.socket(type=socket.SOCK_DGRAM) for _ in range(2))
            connected.connect({statsd.getsockname()})
            def send():
                plain.sendto(b'plain', {statsd.getsockname()}), connected.send(b'connected')
            send()
        """)
        with script.captured() as first, script.restored() as second:
            first.call("get", "send()")
            second.call("get", "send()")
            packets = [statsd.recvfrom(99) for _ in range(6)]
            assert [data for data, _ in packets] == [b"plain", b"connected"] * 3
            assert len({sender for _, sender in packets[2:]}) == 4
            statsd.sendto(b"answer", packets[-1][1])
            assert second.call("get", "connected.recv(99)") == b"answer"


def test_a_udp_port_that_the_program_asked_for_is_not_taken_from_it():
    source = "import socket; server = socket.socket(type=socket.SOCK_DGRAM); server.bind(('', 0))"
    with Script(source).start() as engine:
        assert "has bound the UDP address" in engine.info.reason


def make_database(path, column="word", value="old"):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table words ({column})")
        database.execute("insert into words values (?)", [value])


CONNECT = """
    import sqlite3
    database = sqlite3.connect('words.db', check_same_thread=False)
    database.create_function('shout', 1, str.upper)
    def words():
        return [word for word, in database.execute('select shout(word) from words')]
    def add(word):
        with database:
            database.execute('insert into words values (?)', [word])
    words()
"""


def test_copies_read_and_write_one_sqlite_database_also_on_another_node(folder):
    make_database(folder / "words.db")
    script = Script(CONNECT)
    script.capture()
    shutil.copy(folder / "words.db", folder / "copy")
    (folder / "copy").replace(folder / "words.db")  # another inode
    with script.restored() as first, script.restored() as second:
        first.call("get", "add('first')")
        second.call("get", "add('second')")
        assert first.call("get", "words()") == ["OLD", "FIRST", "SECOND"]
    reason, words = script.miss("words()")
    assert ("words.db" in reason, words) == (True, ["OLD", "FIRST", "SECOND"])


def test_an_ignored_database_is_not_answered_from_the_captured_cache(folder):
    """SQLite trusts its cache while two counters in the file are equal, as they are here."""
    make_database(folder / "words.db")
    script = Script(CONNECT, ignore="*.db")
    script.capture()
    (folder / "words.db").unlink()
    make_database(folder / "words.db", "renamed", "new")
    query = "[(row.description[0][0], *row) for row in [database.execute('select * from words')]]"
    assert script.restore(query) == [("renamed", ("new",))]


def test_a_database_that_initialisation_made_is_there_on_a_new_node(folder):
    script = Script(
        CONNECT.replace("    words()\n", "    database.execute('create table words (word)')")
    )
    script.capture()
    (folder / "words.db").unlink()
    assert script.restore("add('mine') or words()") == ["MINE"]


@pytest.mark.parametrize("statement", ["begin immediate", "pragma journal_mode=wal"])
def test_a_database_that_is_locked_is_refused_by_name(folder, statement):
    make_database(folder / "words.db")
    with Script(f"{CONNECT}    database.execute({statement!r}); words()").start() as engine:
        assert "words.db in a transaction, with rows unread, or in WAL" in engine.info.reason
        assert engine.call("get", "words()") == ["OLD"]
