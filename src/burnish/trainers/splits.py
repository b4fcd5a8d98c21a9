"""A trainer's datasets: has its method prepare each, and prepares it again when what it depends on changes."""

from dataclasses import replace
from functools import cache
from typing import Any

import transformers

from burnish.chat import Chat
from burnish.data import Rows, as_rows
from burnish.data.encoding.encode import encode_on_all_ranks, note_overlap
from burnish.errors import InputError
from burnish.runtime.logs import log, warn_once
from burnish.trainers.description import chats
from burnish.trainers.loading import check_fit, refuse_media
from burnish.trainers.method import Method, Models
from burnish.training.checkpoint.resuming import Resumption
from burnish.training.evaluation import own_randomness
from burnish.training.split import EvaluationSets, Split, naming_errors


class Splits:
    """The training split and the held-out sets. Without training rows, the first held-out set stands in for checks."""

    train: Split | None = None
    _chat: Chat
    _models: Models

    def __init__(self, method: Method[Any], train_dataset: Any, eval_dataset: Any) -> None:
        self._method, self.held_out = method, EvaluationSets(eval_dataset, self._prepare_held_out)
        self.train_dataset = self._default_rows() if train_dataset is None else train_dataset
        if self.train_dataset is not None and eval_dataset is not None and not method.args.evaluates_in_training:
            warn_once('eval_dataset is unused in training while eval_strategy is "no". evaluate() scores it.')
        self._first_title, first = None, self.train_dataset
        if first is None:
            self._first_title, first = next(iter(self.held_out.by_title.items()))
        with naming_errors(self._first_title):
            self._first_rows = as_rows(first)

    def encode_first(self, chat: Chat) -> Split:
        """Encode the first dataset, before there are any models to check it against."""
        self._chat = chat
        with naming_errors(self._first_title):
            split = self._encode(self._first_rows, self._first_title)
        if split.held_out:
            self.held_out.keep(split)
        else:
            self.train = split
        return split

    def check_against(self, models: Models, first: Split) -> None:
        """Refuse the first dataset unless these models can take it. Later ones are checked against them too."""
        self._models = models
        with naming_errors(first.title):
            self._check(first)

    def prepare(self, rows: Rows, title: str | None = None) -> Split:
        """Encode and check the rows. Those with a `title` are held out."""
        split = self._encode(rows, title)
        self._check(split)
        return split

    def for_run(self, resumption: Resumption | None) -> Split:
        """The training split as a run needs it, with every set that the run will evaluate prepared."""
        args, split = self._method.args, self.train
        assert split is not None
        has_changed = resumption is not None and self._restore_encoding(split, resumption)
        if has_changed:
            self.held_out.forget()
        has_other_length = (
            split.rows.is_stream and args.make_encode_settings().stream_rows != split.settings.stream_rows
        )
        if has_changed or has_other_length:
            split = self.train = self.prepare(split.rows)
        if args.evaluates_in_training:
            self.held_out.all()
        return split

    def _restore_encoding(self, split: Split, resumption: Resumption) -> bool:
        """Go back to the checkpoint's date and to its `max_length`. Returns whether rows now get other tokens."""
        args, has_changed = self._method.args, resumption.restore_dates(chats(self._method, split))
        if isinstance(length := resumption.max_length, int) and getattr(args, "max_length", None) == "auto":
            log.info("max_length is unset, and goes back to this run's: %d.", length)
            args.max_length, has_changed = length, True
        return has_changed

    def _default_rows(self) -> Any:
        try:
            return self._method.default_rows()
        except InputError:
            if not self.held_out.by_title:
                raise
            return None

    def _prepare_held_out(self, dataset: Any, title: str) -> Split:
        with own_randomness(self._method.args.seed, self._models.learner.policy.device):
            return self.prepare(as_rows(dataset), title)

    def _encode(self, rows: Rows, title: str | None) -> Split:
        args = self._method.args
        settings = args.make_encode_settings()
        if title:
            settings = replace(settings, stream_rows=None, held_out=True)
        elif rows.is_transformed:  # so that a resumed run, and every rank, draws alike
            transformers.set_seed(args.seed)
        prepare = cache(lambda: self._method.prepare(rows, self._chat, settings))
        examples = encode_on_all_ranks(rows, lambda: prepare().examples)
        if title and self.train:
            note_overlap(examples, rows, self.train.examples)
        examples.report.show(title)
        return replace(prepare(), title=title)

    def _check(self, split: Split) -> None:
        check_fit(split, self._models.learner, self._method.args)
        if self._models.critic:
            refuse_media(split)
