"""A trainer's evaluation sets, and `evaluate()`. A set is scored by the trainer's own method, built over its rows."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from typing import TYPE_CHECKING, Any

from burnish.algorithms.base import Algorithm
from burnish.data import as_rows
from burnish.data.report import Report
from burnish.distributed.world import world
from burnish.errors import InputError, SamplerLostError
from burnish.runtime.logs import warn_once
from burnish.runtime.progress import Progress
from burnish.trainers.split import Split
from burnish.training.evaluation import measure, own_randomness
from burnish.training.predictions import Predictions

if TYPE_CHECKING:
    from burnish.trainers.base import BaseTrainer

_OWN = "eval_dataset"


class Evaluation:
    def __init__(self, trainer: "BaseTrainer[Any]") -> None:
        self._trainer = trainer
        self._prepared: dict[str, tuple[Any, Split]] = {}  # by title, each with the dataset that it was made from

    def check(self) -> None:
        """What can be refused before anything is loaded."""
        trainer = self._trainer
        if trainer.args.evaluates_in_training and not self._own_sets():
            option = "eval_on_start" if trainer.args.eval_strategy == "no" else "eval_strategy"
            raise InputError(f"{option} needs rows to evaluate on. Give eval_dataset, or leave {option} out.")
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if not (getattr(trainer, name) is None or callable(getattr(trainer, name))):
                raise InputError(f"{name} cannot be called. Give a function.")
        if trainer.compute_metrics is None:
            if trainer.preprocess_logits_for_metrics is not None:
                warn_once("preprocess_logits_for_metrics has no effect without compute_metrics.")
        elif trainer._shown is None:
            raise InputError(
                f"compute_metrics is not supported by {type(trainer).__name__}, whose rows have no labels. "
                "Have a reward function call log_metric."
            )
        elif trainer.args.batch_eval_metrics and "compute_result" not in signature(trainer.compute_metrics).parameters:
            raise InputError("batch_eval_metrics needs compute_metrics to take compute_result. Add that parameter.")

    def first(self) -> Split | None:
        """For a trainer that has no other rows to check its models against. It is yet to be encoded."""
        for title, dataset in self._own_sets().items():
            with blaming(title):
                self._prepared[title] = dataset, Split(as_rows(dataset), title)
            return self._prepared[title][1]
        return None

    def prepare(self) -> None:
        """Before training: encode and check every set that the run will evaluate."""
        self.check()
        self.scheduled()

    def scheduled(self) -> list[Split]:
        """The sets that a run evaluates by itself."""
        own = self._own_sets() if self._trainer.args.evaluates_in_training else {}
        return [self._split(title, dataset) for title, dataset in own.items()]

    def precompute(self) -> None:
        """Before the reference is freed: take its logprobs for every set, also one that only `evaluate()` will read."""
        for title, dataset in self._own_sets().items():
            try:
                if (
                    self._trainer.args.evaluates_in_training or not as_rows(dataset).is_stream
                ):  # a stream may be endless
                    self._algorithm(self._split(title, dataset))
            except InputError as error:
                if self._trainer.args.evaluates_in_training:
                    raise
                warn_once(f"{title} cannot be evaluated. {error}")

    def reports(self) -> dict[str, Report]:
        return {title: split.examples.report for title, (_, split) in self._prepared.items()}

    def __call__(self, given: Any, prefix: str) -> dict[str, float]:
        self.check()
        metrics: dict[str, float] = {}
        chosen = self._chosen(given)
        self._trainer.learner.refresh()  # once, since every copy of the weights is brought up to date after it
        for suffix, split in chosen:
            metrics |= self._evaluate(split, prefix + suffix)
        return metrics

    def _own_sets(self) -> dict[str, Any]:
        return {title: dataset for _, title, dataset in _named(self._trainer.eval_dataset)}

    def _chosen(self, given: Any) -> list[tuple[str, Split]]:
        """The sets that `evaluate(given)` means, each with what it adds to the prefix."""
        own = self._trainer.eval_dataset
        if isinstance(given, str) and isinstance(own, Mapping):
            if given not in own:
                raise InputError(f"eval_dataset has no set {given!r}. It has: {', '.join(map(str, own))}.")
            given = own[given]
        if not (named := _named(own if given is None else given)):
            raise InputError("There is nothing to evaluate on. Give eval_dataset to the trainer, or to evaluate().")
        titles = {id(dataset): title for title, dataset in self._own_sets().items()}
        return [(suffix, self._split(titles.get(id(dataset), title), dataset)) for suffix, title, dataset in named]

    def _split(self, title: str, dataset: Any) -> Split:
        """The trainer's own sets are encoded once. Any other is encoded each time, and not kept."""
        if title in self._prepared and self._prepared[title][0] is dataset:
            return self._prepared[title][1]
        trainer = self._trainer
        with blaming(title), own_randomness(trainer.args.seed, trainer.learner.policy.device):
            split = Split(as_rows(dataset), title)
            with trainer._using(split):
                trainer._prepare()
                trainer._fit_to_model()
        if self._own_sets().get(title) is dataset:
            self._prepared[title] = dataset, split
        return split

    def _algorithm(self, split: Split, step_rows: int | None = None) -> Algorithm:
        """With samplers of its own, so that every evaluation draws the same random numbers."""
        split.step_rows = step_rows
        try:
            with self._trainer._using(split):
                return self._trainer._algorithm()
        finally:
            split.samplers = {}

    def _evaluate(self, split: Split, prefix: str) -> dict[str, float]:
        trainer, start = self._trainer, time.perf_counter()
        with blaming(split.title), own_randomness(trainer.args.seed, trainer.learner.policy.device):
            algorithm = self._algorithm(split)
            metrics = self._measure(algorithm) | self._users_metrics(split)
        seconds = time.perf_counter() - start
        metrics |= {
            "num_tokens": trainer.state.num_input_tokens_seen,  # of training, as in TRL
            "runtime": seconds,
            "samples_per_second": split.examples.report.num_kept / seconds,
            "steps_per_second": algorithm.steps_per_epoch / seconds,
        }
        named = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": v for name, v in metrics.items()}
        entry = trainer._callbacks.log(named)
        trainer._callbacks.fire("on_evaluate", entry)
        # What ranks decide from it, such as which checkpoint is best, must not depend on a callback of one of them.
        return world().broadcast(entry)

    def _measure(self, algorithm: Algorithm) -> dict[str, float]:
        trainer, steps = self._trainer, iter(range(1, algorithm.steps_per_epoch + 1))
        in_training = trainer.control.should_evaluate  # whose own bar then holds the terminal

        def on_step(num_rows: int) -> None:
            progress.update(num_rows, next(steps) / algorithm.steps_per_epoch)
            trainer._callbacks.fire("on_prediction_step")

        with Progress(show_bar=trainer.args.shows_bars and not in_training, doing="Evaluating") as progress:
            return measure(algorithm, trainer.learner, on_step)

    def _users_metrics(self, split: Split) -> dict[str, float]:
        trainer, args = self._trainer, self._trainer.args
        if trainer.compute_metrics is None or trainer._shown is None or args.prediction_loss_only:
            return {}
        predictions = Predictions(
            compute_metrics=trainer.compute_metrics,
            preprocess=trainer.preprocess_logits_for_metrics,
            shown=trainer._shown,
            pad_token_id=trainer.chat.pad_token_id,
            include=args.include_for_metrics,
            by_batch=args.batch_eval_metrics,
            concatenate=args.eval_do_concat_batches,
        )
        return predictions.metrics(self._algorithm(split, args.per_device_eval_batch_size), trainer.learner)


@contextmanager
def blaming(title: str | None) -> Iterator[None]:
    """Put an evaluation set's title on any `InputError` raised inside."""
    try:
        yield
    except InputError as error:
        if title is None or isinstance(error, SamplerLostError):  # which is no fault of the set
            raise
        raise InputError(f"{title}: {error}") from error.__cause__ or error


def _named(datasets: Any) -> list[tuple[str, str, Any]]:
    """Each set, after what it adds to the prefix of its metrics, and its title."""
    if isinstance(datasets, Mapping):
        return [(f"_{name}", f"{_OWN}[{name!r}]", dataset) for name, dataset in datasets.items()]
    return [] if datasets is None else [("", _OWN, datasets)]
