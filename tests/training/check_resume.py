"""`make test-resume`: every method and every kind of state, resumed from every step of a run that spans epochs."""

import pytest
from algorithms.test_every_method import CASES
from resuming import Runs, check_resumes
from training.test_resume import VARIED, lora, varied


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


@pytest.mark.parametrize("case", CASES)
def test_in_full(runs, case):
    check_resumes(lambda: runs(case, {"max_steps": 7}))


@pytest.mark.parametrize("case", CASES)
def test_under_lora_in_bf16_with_accumulation(runs, case):
    options = {"bf16": True, "gradient_accumulation_steps": 2}
    check_resumes(lambda: runs(case, options, peft_config=lora(lora_dropout=0.2)))


@pytest.mark.parametrize("case", ["grpo", "dppo", "grpo_with_replay_buffer", "rloo", "sdft", "sdpo"])
def test_a_batch_that_serves_six_steps(runs, case):
    check_resumes(lambda: runs(case, {"steps_per_generation": 3, "num_iterations": 2, "max_steps": 8}))


@pytest.mark.parametrize("name", VARIED)
def test_whatever_a_run_keeps(runs, name):
    check_resumes(varied(runs, name))
