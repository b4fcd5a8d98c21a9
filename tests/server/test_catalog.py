import os
import signal
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from burnish.errors import InputError
from burnish.server.catalog import INDEX, Catalog

RUN, PATH = "s:train:0", "tinker://s:train:0/weights/a"


def save(catalog, text, name="a", **options):
    return catalog.save(RUN, "weights", name, lambda folder: (folder / "w").write_text(text), **options)


def read(catalog):
    return (catalog.find(PATH).verified() / "w").read_text()


def folders(root):
    return len(list((root / "checkpoints").iterdir()))


@pytest.fixture
def catalog(tmp_path):
    with closing(Catalog(tmp_path)) as catalog:
        catalog.add_run(RUN, "base", {"rank": 4})
        assert save(catalog, "old") == PATH
        yield catalog


def test_a_checkpoint_is_replaced_only_on_request_and_only_by_a_whole_one(catalog, tmp_path):
    with pytest.raises(InputError, match="overwrite=True"):
        save(catalog, "new")
    with pytest.raises(ZeroDivisionError):
        catalog.save(RUN, "weights", "a", lambda folder: 1 / 0, overwrite=True)
    assert (read(catalog), folders(tmp_path)) == ("old", 1)
    save(catalog, "new", overwrite=True)
    assert (read(catalog), folders(tmp_path)) == ("new", 1)


@pytest.mark.parametrize("name", ["", "..", "../a", "/a", "a/b", "a\\b", ".saving-a", "a\n", "a?b", "a" * 129])
def test_a_name_cannot_leave_the_folder(catalog, tmp_path, name):
    with pytest.raises(InputError, match="cannot name a checkpoint"):
        save(catalog, "new", name)


def test_an_expired_checkpoint_is_gone_and_its_space_is_freed(catalog, tmp_path, monkeypatch):
    save(catalog, "kept", "b", ttl=60)
    catalog.set_ttl("tinker://s:train:0/weights/b", None)
    catalog.set_ttl(PATH, 60)
    assert read(catalog) == "old"
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert [entry.name for entry in catalog.checkpoints()] == ["b"]
    catalog.sweep()
    assert folders(tmp_path) == 1


def test_an_altered_file_is_named(catalog):
    (catalog.find(PATH).folder / "w").write_text("odd")
    with pytest.raises(InputError, match="weights/a is damaged: w does not match"):
        read(catalog)


def test_a_second_server_and_a_newer_format_are_refused(catalog, tmp_path):
    with pytest.raises(InputError, match="Another server"):
        Catalog(tmp_path)
    catalog.close()
    with closing(sqlite3.connect(tmp_path / INDEX)) as index:
        index.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        Catalog(tmp_path)


def test_losing_the_index_deletes_no_weights(catalog, tmp_path):
    catalog.close()
    (tmp_path / INDEX).unlink()
    Catalog(tmp_path).close()
    assert folders(tmp_path) == 1


def overwrite_until_killed(root, calls):
    """True if the save ended before its `calls`-th change to the disk or the index."""

    def count(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in ("execute", "executemany", "rename", "rmdir"):
            calls -= 1
            if calls < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    if not (child := os.fork()):
        try:
            catalog = Catalog(root)
            sys.setprofile(count)
            save(catalog, "new", overwrite=True)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def test_a_kill_at_any_moment_leaves_the_old_checkpoint_or_the_new(catalog, tmp_path):
    catalog.close()
    found = []
    for calls in range(100):
        finished = overwrite_until_killed(tmp_path, calls)
        with closing(Catalog(tmp_path)) as reopened:
            found.append(read(reopened))
            assert folders(tmp_path) == 1
        if finished:
            break
    assert finished and found.count("old") > 5 and found.count("new") > 2


def test_another_programs_index_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "index.sqlite")) as other:
        other.execute("CREATE TABLE notes (text TEXT)")
    before = (tmp_path / "index.sqlite").read_bytes()
    with pytest.raises(InputError, match="another program"):
        Catalog(tmp_path)
    assert (tmp_path / "index.sqlite").read_bytes() == before
