"""A method that is defined outside the package gets all that the built-in ones get."""

import inspect

import pytest
import torch
from algorithms.test_every_method import ANSWERED
from resuming import OPTIONS, check_resumes, trained
from tiny import save_lettered

from burnish import Algorithm, Head, InputError, Mean, Method, SFTConfig, Step, Trainer


class FocalLoss:
    head = Head()

    def __call__(self, scores, batch):
        focus = (1 - scores.logprobs.exp()) ** 2
        return (batch["weights"] * focus * -scores.logprobs).sum(), {"focus": Mean(focus)}


class FocalSteps(Algorithm):
    def __init__(self, examples, order):
        self.examples, self.order, self.steps_per_epoch = examples, order, order.batches_per_epoch

    def step(self, number):
        rows = self.order.batch(number)
        sequences = [sequence for row in rows for sequence in self.examples[row]]
        num_targets = sum(len(sequence.targets) for sequence in sequences)
        return Step(
            units=[(sequence.with_columns(weights=1 / num_targets),) for sequence in sequences],
            loss=FocalLoss(),
            epoch=self.order.epoch(number),
            num_tokens=sum(len(sequence.tokens) for sequence in sequences),
            num_rows=len(rows),
            divisor=num_targets,
        )


class FocalMethod(Method):
    def algorithm(self, split, models):
        return FocalSteps(split.examples, self.order(split))


@pytest.fixture
def build(tmp_path):
    model, count = save_lettered(tmp_path / "model", num_hidden_layers=1), iter(range(100))

    def build(method_class=FocalMethod):
        options = OPTIONS | {"eval_strategy": "steps", "eval_steps": 2, "logging_steps": 1}
        method = method_class(SFTConfig(str(tmp_path / f"out-{next(count)}"), **options))
        return Trainer(model, method, train_dataset=ANSWERED[:10], eval_dataset=ANSWERED[10:])

    return build


def test_it_takes_under_sixty_lines():
    assert sum(len(inspect.getsourcelines(part)[0]) for part in (FocalLoss, FocalSteps, FocalMethod)) < 60


def test_it_is_logged_evaluated_and_resumed_exactly(build):
    trainer = check_resumes(build, unbroken=trained(build))
    history = trainer.state.log_history
    assert [entry["step"] for entry in history if "focus" in entry] == [1, 2, 3, 4]
    assert [entry["step"] for entry in history if "eval_focus" in entry] == [2, 4]


def test_its_evaluation_is_its_own_loss(build):
    trainer, logprobs = build(), []
    for row in ANSWERED[10:]:
        [sequence] = trainer.chat.sequences(row["prompt"] + row["completion"])
        logits = trainer.model(torch.tensor(sequence.tokens)[None]).logits[0, sequence.at.tolist()]
        logprobs.append(logits.log_softmax(-1).gather(-1, torch.tensor(sequence.targets)[:, None]))
    logprobs = torch.cat(logprobs)
    expected = (-((1 - logprobs.exp()) ** 2) * logprobs).mean().item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_load_that_returns_nothing_is_told_what_to_return(build):
    class Forgetful(FocalMethod):
        def load(self, learner, split):
            learner.snapshot("reference")

    with pytest.raises(InputError, match=r"Forgetful.load must return the models.*Models\(learner\)"):
        build(Forgetful)
