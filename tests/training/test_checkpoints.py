import errno
import itertools
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from burnish.errors import InputError
from burnish.training.checkpoint.checkpoints import Checkpoints, find_checkpoint
from burnish.training.checkpoint.disk import recover
from burnish.training.checkpoint.marker import MARKER, Checkpoint, verify
from burnish.training.checkpoint.ownership import MANIFEST, publish

FULL = ("config.json", "model.safetensors", "tokenizer.json")
SHARDED = (
    "config.json",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
    "model.safetensors.index.json",
    "chat_template.jinja",
)
ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "tokenizer.json")
WITH_CRITIC = (*FULL, "critic/model.safetensors")


def writing(text, names=FULL, **fields):
    def write(folder):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(json.dumps({"model_type": text} | fields))

    return write


def texts(folder, pattern="**/*"):
    files = (path for path in folder.glob(pattern) if path.is_file() and path.name not in (MARKER, MANIFEST))
    return {path.relative_to(folder).as_posix(): json.loads(path.read_text())["model_type"] for path in files}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def run(folder, steps, text="old", *, limit=None, resumed=None, best=None, needed=None):
    checkpoints = Checkpoints(folder, limit=limit)
    with checkpoints.claimed(resumed, needed=needed):
        for step in steps:
            checkpoints.save(step, writing(text, WITH_CRITIC), resumable=True, best=best)


def deaths(tmp_path, prepare, act):
    """A folder for each rename, deletion and flush that `act` makes, left by a process killed just before it."""
    for fatal in itertools.count():
        (folder := tmp_path / str(fatal)).mkdir()
        prepare(folder)
        if not (pid := os.fork()):
            try:
                die_before_call(fatal)
                act(folder)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status == 0:
            assert fatal > 5
            return
        assert status == -signal.SIGKILL
        yield folder


def die_before_call(fatal):
    calls = itertools.count()

    def watched(function):
        def call(*args, **kwargs):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    for name in ("rename", "unlink", "rmdir", "fsync"):
        setattr(os, name, watched(getattr(os, name)))


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


# Saving


def test_a_failed_save_leaves_no_trace_and_loses_nothing(tmp_path):
    def write(folder):
        writing("half")(folder)
        raise IndexError

    run(tmp_path, [1])
    with pytest.raises(IndexError):
        Checkpoints(tmp_path, limit=1).save(2, write, resumable=True)
    assert names(tmp_path) == ["checkpoint-1"]
    assert verify(tmp_path / "checkpoint-1") == Checkpoint(tmp_path / "checkpoint-1", 1, resumable=True)


@pytest.mark.parametrize(
    ("limit", "best", "kept"),
    [
        (None, None, [8, 9, 10, 11]),
        (0, None, [8, 9, 10, 11]),
        (3, None, [9, 10, 11]),
        (3, 8, [8, 10, 11]),
        (2, 10, [10, 11]),
        (1, None, [11]),
        (1, 8, [8, 11]),
    ],
)
def test_the_limit_spares_the_best_and_the_newest_and_counts_what_was_inherited(tmp_path, limit, best, kept):
    run(tmp_path, [8, 9])
    best = best and tmp_path / f"checkpoint-{best}"
    run(tmp_path, [10, 11, 11], limit=limit, best=best, resumed=find_checkpoint(tmp_path, True))
    assert set(names(tmp_path)) == {f"checkpoint-{step}" for step in kept}


def test_everything_is_flushed_before_a_checkpoint_gets_its_name(tmp_path, monkeypatch):
    early, late = set(), set()
    folder = tmp_path / "checkpoint-1"
    monkeypatch.setattr(os, "fsync", lambda file: (late if folder.exists() else early).add(os.fstat(file).st_ino))
    run(tmp_path, [1])
    assert early >= {path.stat().st_ino for path in (folder, *folder.rglob("*"))}
    assert tmp_path.stat().st_ino in late


@pytest.mark.parametrize("step", [1, 2], ids=["replacing", "rotating"])
def test_a_kill_at_any_point_of_a_save_leaves_the_old_checkpoint_or_the_new(tmp_path, step):
    def save(folder):
        Checkpoints(folder, limit=1).save(step, writing("new"), resumable=True)

    seen = []
    for folder in deaths(tmp_path, lambda folder: run(folder, [1]), save):
        for visible in folder.glob("checkpoint-*"):
            verify(visible)
        found = find_checkpoint(folder, True)
        assert names(folder) == [found.folder.name]
        seen.append((found.step, *set(texts(found.folder).values())))
    assert [outcome for outcome, _ in itertools.groupby(seen)] == [(1, "old"), (step, "new")]


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: (folder / "state").write_bytes(bytes(2**22)),
        lambda folder: save_file({"w": np.zeros(2**20)}, folder / "model.safetensors"),
        lambda folder: Tokenizer(models.WordLevel({"a" * 2**22: 0}, "a")).save(str(folder / "tokenizer.json")),
    ],
    ids=["python", "safetensors", "tokenizers"],
)
def test_no_room_is_one_clear_error_and_loses_nothing(tmp_path, write):
    run(tmp_path, [1])
    publish(tmp_path, writing("old"))
    before = texts(tmp_path)
    checkpoints = Checkpoints(tmp_path, limit=1)
    for save in (lambda: checkpoints.save(2, write, resumable=True), lambda: publish(tmp_path, write)):
        with pytest.raises(InputError, match=r"Cannot save to .*File too large.*intact"), files_of_at_most(2**21):
            save()
        assert texts(tmp_path) == before
    assert find_checkpoint(tmp_path, True).step == 1


def test_a_full_disk_that_shows_only_when_flushing_loses_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "")

    run(tmp_path, [1])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left on device"):
        Checkpoints(tmp_path, limit=1).save(2, writing("new"), resumable=True)
    assert names(tmp_path) == ["checkpoint-1"]


# Finding


def flip_a_bit(path):
    path.write_bytes(path.read_bytes().replace(b"old", b"olf"))


def edit_marker(folder, **changes):
    (folder / MARKER).write_text(json.dumps(json.loads((folder / MARKER).read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 5), "model.safetensors has 5 bytes"),
        (lambda folder: flip_a_bit(folder / "critic/model.safetensors"), "critic/model.safetensors does not match"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / MARKER).unlink(), f"{MARKER} is missing"),
        (lambda folder: os.truncate(folder / MARKER, 40), f"{MARKER} is cut short"),
        (lambda folder: (folder / MARKER).write_text("[]"), f"{MARKER} is cut short or altered"),
        (lambda folder: edit_marker(folder, step=11), f"{MARKER} does not match"),
        (lambda folder: edit_marker(folder, files={}), f"{MARKER} does not match"),
    ],
)
def test_a_damaged_checkpoint_is_skipped_aloud_or_refused_by_name(tmp_path, caplog, damage, said):
    run(tmp_path, [8, 9, 10])
    damage(tmp_path / "checkpoint-10")
    with pytest.raises(InputError, match=rf"checkpoint-10 is not a whole .*{said}.*newest whole one is .*checkpoint-9"):
        find_checkpoint(tmp_path, tmp_path / "checkpoint-10")
    assert find_checkpoint(tmp_path, True).step == 9
    assert f"checkpoint-10: {said}" in caplog.text


def test_a_path_names_a_checkpoint_under_any_name_or_a_run(tmp_path):
    run(tmp_path / "run", [1, 2])
    (tmp_path / "run/checkpoint-2/notes.txt").write_text("added by a callback")
    shutil.copytree(tmp_path / "run/checkpoint-1", tmp_path / "copy")
    steps = {"run": 2, "run/checkpoint-1": 1, "copy": 1}
    assert {path: find_checkpoint(Path("elsewhere"), str(tmp_path / path)).step for path in steps} == steps


def test_finding_nothing_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"no checkpoint to resume in .*absent.*leave out resume_from_checkpoint"):
        find_checkpoint(tmp_path / "absent", True)
    run(tmp_path, [1])
    with pytest.raises(InputError, match=r"no checkpoint at .*checkpoint-7.*newest whole one is .*checkpoint-1"):
        find_checkpoint(tmp_path, tmp_path / "checkpoint-7")
    flip_a_bit(tmp_path / "checkpoint-1/config.json")
    with pytest.raises(InputError, match=r"no whole checkpoint .*checkpoint-1: config.json does not match"):
        find_checkpoint(tmp_path, True)


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    run(tmp_path, [1, 2])
    edit_marker(tmp_path / "checkpoint-2", format_version=3)
    with pytest.raises(InputError, match=r"checkpoint-2 has format version 3.*Upgrade burnish"):
        find_checkpoint(tmp_path, True)


# A folder that was used before


def used(folder):
    run(folder, [2, 100])
    writing("old", (*SHARDED, "critic/model.safetensors", "record/run.json"))(folder)
    (folder / "completions.jsonl").write_text('{"format_version":1,"step":0,"model_type":"old"}')
    writing("mine", ("README.md", "train.jsonl", "data/model.safetensors", "checkpoint-notes/a"))(folder)


def test_a_new_run_moves_the_earlier_one_aside_and_leaves_the_users_files(tmp_path, caplog):
    used(tmp_path)
    before = texts(tmp_path)
    run(tmp_path, [], limit=1)
    assert texts(tmp_path) == {f"earlier-run-1/{k}" if text == "old" else k: text for k, text in before.items()}
    [warning] = caplog.messages
    assert f"resume_from_checkpoint={str(tmp_path / 'earlier-run-1')!r}" in warning
    with pytest.raises(InputError, match=r"An earlier run's are in .*earlier-run-1"):
        find_checkpoint(tmp_path, True)
    run(tmp_path, [1], "new")
    run(tmp_path, [101], resumed=find_checkpoint(tmp_path, tmp_path / "earlier-run-1"))
    assert names(tmp_path / "earlier-run-2") == ["checkpoint-1"]
    assert verify(tmp_path / "earlier-run-1/checkpoint-100").step == 100


def test_a_folder_without_a_checkpoint_or_a_model_is_left_alone(tmp_path, caplog):
    writing("mine", ("tokenizer.json", "config.json", "completions.jsonl"))(tmp_path)
    run(tmp_path, [])
    assert names(tmp_path) == ["completions.jsonl", "config.json", "tokenizer.json"]
    assert not caplog.messages


def test_another_librarys_model_and_checkpoints_stay_until_a_save_needs_their_place(tmp_path, caplog):
    theirs = dict.fromkeys((*FULL, "checkpoint-2/model.safetensors", "checkpoint-2/trainer_state.json"), "mine")
    writing("mine", theirs)(tmp_path)
    run(tmp_path, [], needed=tmp_path)
    assert texts(tmp_path) == theirs and not caplog.messages
    run(tmp_path, [2], "new")
    publish(tmp_path, writing("new"))
    kept = {name for name, text in texts(tmp_path).items() if text == "mine"}
    assert kept == {f"{'earlier-run' if name in FULL else 'set-aside'}-1/{name}" for name in theirs}


def test_weights_that_were_saved_over_an_earlier_runs_keep_its_tokenizer(tmp_path):
    run(tmp_path, [1])
    publish(tmp_path, writing("old"), run="earlier")
    writing("mine", ["model.safetensors"])(tmp_path)
    run(tmp_path, [])
    assert texts(tmp_path, "*") == dict.fromkeys(FULL, "old") | {"model.safetensors": "mine"}
    assert names(tmp_path / "earlier-run-1") == ["checkpoint-1"]


def test_an_earlier_adapter_leaves_the_users_base_behind(tmp_path):
    writing("mine")(tmp_path)
    publish(tmp_path, writing("old", ADAPTER, base_model_name_or_path=str(tmp_path)), run="earlier")
    run(tmp_path, [], needed=tmp_path)
    assert texts(tmp_path, "*").keys() == set(FULL)
    assert names(tmp_path / "earlier-run-1") == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_kill_while_moving_a_run_aside_does_not_split_it(tmp_path):
    for folder in deaths(tmp_path, used, lambda folder: run(folder, [])):
        run(folder, [])
        assert names(folder) == ["README.md", "checkpoint-notes", "data", "earlier-run-1", "train.jsonl"]
        assert len(texts(folder / "earlier-run-1")) == 16


@pytest.mark.parametrize("base", [".", "checkpoint-2"])
def test_the_base_of_the_adapter_is_not_moved(tmp_path, base):
    used(tmp_path)
    before = texts(tmp_path)
    with pytest.raises(InputError, match=r"base model.*Choose another output_dir"):
        run(tmp_path, [1], needed=tmp_path / base)
    assert texts(tmp_path) == before
    run(tmp_path, [1], needed=tmp_path / "data")


def test_a_checkpoint_is_not_taken_as_output_dir(tmp_path):
    run(tmp_path, [1])
    with pytest.raises(InputError, match="is itself a checkpoint"):
        run(tmp_path / "checkpoint-1", [2])


def test_the_branch_that_a_resume_abandons_is_never_resumed(tmp_path, caplog):
    used(tmp_path)
    run(tmp_path, [], resumed=find_checkpoint(tmp_path, tmp_path / "checkpoint-2"))
    assert find_checkpoint(tmp_path, True).step == 2
    assert names(tmp_path / "earlier-run-1") == ["checkpoint-100"]
    assert "Moved checkpoint-100" in caplog.text
    assert "will be replaced" in caplog.text


def test_a_live_run_keeps_its_folder_and_its_save_under_way(tmp_path):
    def write(folder):
        writing("first")(folder)
        with pytest.raises(InputError, match="Another run is training in"):
            run(tmp_path, [1], "second")
        assert find_checkpoint(tmp_path, True).step == 1

    first = Checkpoints(tmp_path, limit=None)
    with first.claimed(None):
        first.save(1, writing("first"), resumable=False)
        assert texts(first.save(2, write, resumable=False)) == dict.fromkeys(FULL, "first")
    run(tmp_path, [1], "second")


def test_a_worker_that_outlives_its_run_does_not_hold_the_folder(tmp_path):
    with Checkpoints(tmp_path, limit=None).claimed(None):
        if not (worker := os.fork()):
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(0)
    try:
        os.waitpid(worker, os.WUNTRACED)
        run(tmp_path, [1])
    finally:
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
    assert names(tmp_path) == ["checkpoint-1"]


def test_a_leftover_that_points_outside_the_folder_moves_nothing(tmp_path):
    writing("mine", ("outside", "run/.saving-x/new/a"))(tmp_path)
    plan = {"format_version": 1, "renames": [["../outside", ".saving-x/outside"]]}
    (tmp_path / "run/.saving-x/renames.json").write_text(json.dumps(plan))
    with pytest.raises(InputError, match="unfinished save"):
        run(tmp_path / "run", [1])
    assert (tmp_path / "outside").exists()


# Exports


@pytest.mark.parametrize(("old", "new"), list(itertools.product([SHARDED, ADAPTER, WITH_CRITIC], repeat=2)))
def test_an_export_leaves_nothing_of_the_one_before(tmp_path, old, new):
    writing("mine", ("README.md", "notes.json"))(tmp_path)
    publish(tmp_path, writing("old", old))
    publish(tmp_path, writing("new", new))
    assert texts(tmp_path) == dict.fromkeys(new, "new") | {"README.md": "mine", "notes.json": "mine"}


def test_an_export_keeps_what_the_user_has_in_a_folder_of_the_same_name(tmp_path):
    writing("mine", ["critic/train.py"])(tmp_path)
    for text in ("first", "second"):
        publish(tmp_path, writing(text, WITH_CRITIC))
        assert texts(tmp_path) == dict.fromkeys(WITH_CRITIC, text) | {"critic/train.py": "mine"}


def test_an_adapter_saved_beside_its_own_base_keeps_it(tmp_path):
    publish(tmp_path, writing("base"))
    for text in ("first", "second"):
        publish(tmp_path, writing(text, ADAPTER, base_model_name_or_path=str(tmp_path)))
        assert texts(tmp_path) == dict.fromkeys(FULL, "base") | dict.fromkeys(ADAPTER, text)


@pytest.mark.parametrize(("old", "new"), [(SHARDED, SHARDED), (ADAPTER, FULL), (FULL, ADAPTER)])
def test_a_kill_at_any_point_of_an_export_leaves_no_mixture_that_loads(tmp_path, old, new):
    whole = [dict.fromkeys(old, "old"), dict.fromkeys(new, "new")]
    before, after = (partial(publish, write=writing(*each)) for each in (("old", old), ("new", new)))
    for folder in deaths(tmp_path, before, after):
        visible = texts(folder, "*")
        if visible.keys() & {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}:
            assert visible in whole
        recover(folder)
        assert texts(folder) in whole
