"""What one rank alone would fall back from, or give up on, all ranks do together."""

import os

import pytest
import torch
from learner_steps import failing_compiler, next_norm, save
from ranks import on_ranks
from vision import picture, tiny_vlm

from burnish import InputError, Learner, Parallel, Sequence
from burnish.kernels import sdpa
from burnish.learner import compiling, placement
from burnish.model import checks
from burnish.runtime.logs import take_warnings

FSDP = Parallel(shard=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def norm(folder):
    return pytest.approx(next_norm(Learner(folder, bf16=False)), rel=1e-4)


def is_second():
    return os.environ["RANK"] == "1"


def test_a_compiler_that_fails_on_one_rank_is_dropped_by_all(folder, norm):
    def work():
        found = []
        for parallel, stage in [(FSDP, "forward"), (FSDP, "backward"), (Parallel(), "backward")]:
            compiling.compiled_kernels = failing_compiler(stage, ranks=[1])
            learner = Learner(folder, bf16=False, compile=True, parallel=parallel)
            found.append((len(learner.policy.kernels.forwards), next_norm(learner)))
        return found, take_warnings()[-1]

    warning = "The model's layers will run uncompiled, so training is slower: no compiler"
    assert on_ranks(2, work, seconds=120) == [([(0, norm)] * 3, warning)] * 2


def test_all_take_the_slowest_layout_and_the_widest_type_of_any(folder, norm):
    def work():
        if is_second():
            checks._check_isolation = None
        placement.choose_dtype = lambda *_: torch.float32 if is_second() else torch.bfloat16
        learners = [Learner(folder, parallel=parallel) for parallel in (Parallel(), FSDP)]
        return [(learner.policy.layout, learner.policy.dtype, next_norm(learner)) for learner in learners]

    assert on_ranks(2, work) == [[("rows", torch.float32, norm)] * 2] * 2


def test_all_lay_images_out_in_rows_if_attention_fails_on_one():
    def layout(learner):
        learner.forward([Sequence.from_completion(picture("idefics3", 0), [5, 6])])
        return learner.policy.layout

    def work():
        sound, *others = (Learner(tiny_vlm("idefics3"), bf16=False, parallel=each) for each in (FSDP, FSDP, Parallel()))
        found = [layout(sound)]
        if is_second():
            sdpa._attend = None
        return found + list(map(layout, others))

    assert on_ranks(2, work, seconds=120) == [["tree", "rows", "rows"]] * 2


def test_all_give_up_when_one_has_no_memory_left_and_can_go_on_afterwards(folder, norm):
    def exhaust(*_):
        if is_second():
            raise torch.OutOfMemoryError

    def work():
        learner = Learner(folder, bf16=False, parallel=Parallel())
        with learner.model.register_forward_hook(exhaust), pytest.raises(InputError, match="Out of memory on a single"):
            next_norm(learner)
        learner.zero_grad()
        return next_norm(learner)

    assert on_ranks(2, work, seconds=120) == [norm] * 2


def test_a_rank_that_has_lost_its_gpu_is_named(folder):
    def work():
        placement.choose_device = lambda _: torch.device("cpu" if is_second() else "cuda")
        placement.choose_dtype = lambda *_: torch.float32
        with pytest.raises(InputError, match="Rank 0 has a GPU and rank 1 has none"):
            Learner(folder, parallel=Parallel())

    on_ranks(2, work)
