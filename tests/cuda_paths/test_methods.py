"""Every method trains, saves and resumes on a GPU."""

import pytest
import torch
import transformers
from algorithms.test_every_method import CASES
from cuda_paths.counters import counting
from resuming import Runs, checkpoint

OPTIONS = {"use_cpu": False, "bf16": None, "max_steps": 2, "report_to": "none"}


def by_place(completions, **_):
    """All completions are the same here, so the reward goes by their place."""
    return [float(index) for index in range(len(completions))]


@pytest.mark.parametrize("case", CASES)
def test_trains_saves_and_resumes(case, tmp_path):
    runs = Runs(tmp_path, end_id=5)  # every sampled id is 0 here, and completions should not end at once
    arguments = {"reward_funcs": by_place} if "reward_funcs" in CASES[case][3] else {}
    first = runs(case, OPTIONS, **arguments)
    assert (first.learner.policy.device.type, first.learner.policy.dtype) == ("cuda", torch.bfloat16)
    first.train()
    first.save_model()
    assert first.state.global_step == 2
    assert transformers.AutoModel.from_pretrained(first.args.output_dir).config.num_hidden_layers == 1

    resumed, steps = runs(case, OPTIONS, **arguments), []
    resumed.add_callback(Steps(steps))
    with counting() as counts:
        resumed.train(resume_from_checkpoint=checkpoint(first, 1))
    assert steps == [2]
    assert counts.launches > 0


def test_saving_in_another_dtype_makes_no_copy_on_the_card(tmp_path):
    trainer = Runs(tmp_path)("sft", OPTIONS | {"save_dtype": "float16"})
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    trainer.save_model()
    sample = 2**13  # the report reads a sample of one tensor at a time
    assert torch.cuda.max_memory_allocated() - held <= sample < 2 * trainer.model.num_parameters()
    assert transformers.AutoModel.from_pretrained(trainer.args.output_dir).dtype == torch.float16


class Steps(transformers.TrainerCallback):
    def __init__(self, steps):
        self.steps = steps

    def on_step_end(self, args, state, control, **_):
        self.steps.append(state.global_step)
