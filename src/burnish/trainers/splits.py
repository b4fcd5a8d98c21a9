"""A trainer's datasets: has its method prepare each, and prepares it again when what it depends on changes."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import transformers

from burnish.chat import Chat
from burnish.data import Rows, as_rows
from burnish.data.encoding.encode import encode_in_turns, note_overlap, require_same_on_all_ranks
from burnish.data.formats.as_dataset import tokenized_dataset
from burnish.data.formats.packing import PackedFormat
from burnish.data.readers.arrow import has_transform
from burnish.distributed.world import world
from burnish.errors import InputError
from burnish.runtime.logs import log, warn_once
from burnish.runtime.randomness import own_randomness
from burnish.trainers.description import chats
from burnish.trainers.loading import check_fit, refuse_media
from burnish.trainers.method import Method, Models
from burnish.training.checkpoint.resuming import Resumption
from burnish.training.split import EvaluationSets, Split, naming_errors


class SharedEvaluationSets(EvaluationSets):
    """Sets that the ranks compare at every use, since a program may have had one rank alone prepare some already."""

    _is_alone = False

    def split(self, title: str, dataset: Any) -> Split:
        prepare = partial(super().split, title, dataset)
        if self._is_alone or world().size == 1:
            return prepare()
        split = encode_in_turns(prepare, is_stream=not isinstance(dataset, Sized))
        with naming_errors(title):
            require_same_on_all_ranks(split.examples)
        return split

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Prepare sets without waiting for another rank."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False


class Splits:
    """The training split and the held-out sets. Without training rows, the first held-out set stands in for checks."""

    train: Split | None = None
    _chat: Chat
    _models: Models

    def __init__(self, method: Method[Any], train_dataset: Any, eval_dataset: Any) -> None:
        self._method, self.held_out = method, SharedEvaluationSets(eval_dataset, self._prepare_held_out)
        self._given = [train_dataset, *self.held_out.by_title.values()]
        self._tokenized = WeakKeyDictionary[Split, Any]()
        self._shown: dict[str, tuple[Any, Rows]] = {}  # by title: what `eval_dataset` showed, and its source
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
            split = self._encode_on_all_ranks(self._first_rows, self._first_title)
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

    def prepare(self, rows: Rows) -> Split:
        """Encode and check the training rows. All ranks call this together."""
        split = self._encode_on_all_ranks(rows, None)
        self._check(split)
        return split

    def prepare_assigned(self, dataset: Any) -> Split:
        """Prepare training rows that a program has assigned, and may have made from those that it was shown."""
        return self.prepare(self._rows_of(dataset))

    def source_of(self, dataset: Any) -> Any:
        """The rows that `dataset` was made from, if it is what `shown_train` gave and is unchanged. Else itself."""
        is_shown = dataset is not None and self.train is not None and dataset is self._tokenized.get(self.train)
        return self.train_dataset if is_shown and not has_transform(dataset) else dataset

    def shown_train(self) -> Any:
        """What `train_dataset` shows a program."""
        tokenized = self.train and self._tokenized_rows(self.train)
        return self.train_dataset if tokenized is None else tokenized

    def shown_held_out(self) -> Any:
        """What `eval_dataset` shows a program. It takes the place of what was given, so that edits to a dict apply."""
        sets, shown, splits = self.held_out, self.held_out.by_title, list[Split]()
        for title, dataset in sets.by_title.items():
            if not self._shows_tokens(as_rows(dataset)):
                continue
            with sets.alone():
                split = sets.split(title, dataset)
            if (tokenized := self._tokenized_rows(split)) is not None and tokenized is not dataset:
                shown[title], self._shown[title] = tokenized, (tokenized, split.rows)
                splits.append(split)
        if splits:
            is_several = isinstance(sets.datasets, Mapping)
            sets.datasets = dict(zip(sets.datasets, shown.values(), strict=True)) if is_several else shown.popitem()[1]
        for split in splits:
            sets.keep(split)
        return sets.datasets

    def one_held_out(self, given: Any, *, on_all_ranks: bool = False) -> Split:
        """The set that `evaluate(given)` would score, which must be only one."""
        with nullcontext() if on_all_ranks else self.held_out.alone():
            chosen = self.held_out.chosen(given)
        if len(chosen) > 1:
            raise InputError("There are several held-out sets, where one is needed. Give one, or its name.")
        return chosen[0][1]

    def _tokenized_rows(self, split: Split) -> Any:
        """The split as a `Dataset` with `input_ids` and `labels`, made at the first call. None: as given."""
        if split.rows.is_prepared or not self._shows_tokens(split.rows) or split.examples.media_rows:
            return None
        if split not in self._tokenized:
            is_packed = isinstance(split.format, PackedFormat)
            self._tokenized[split] = tokenized_dataset(split.examples, None if is_packed else split.rows)
        return self._tokenized[split]

    def for_run(self, resumption: Resumption | None) -> Split:
        """The training split as a run needs it, with every set that the run will evaluate prepared."""
        args, split = self._method.args, self.train
        assert split is not None
        if has_transform(dataset := self._tokenized.get(split, self.train_dataset)) and not split.rows.is_transformed:
            split = self.train = self.prepare_assigned(dataset)
            self.train_dataset = dataset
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
        """This waits for no rank. A set that was only looked at is made from its source, as on the other ranks."""
        sources = [rows for shown, rows in self._shown.values() if dataset is shown and not has_transform(dataset)]
        with own_randomness(self._method.args.seed, self._models.learner.policy.device):
            split = self._encode(sources[0] if sources else self._rows_of(dataset), title)
            split.examples.report.show(title)
            self._check(split)
        return split

    def _rows_of(self, dataset: Any) -> Rows:
        """As in TRL, rows that come after the constructor and have their labels are not formatted or packed again."""
        rows = as_rows(dataset)
        if self._method.shows_tokens(rows) and not any(dataset is given for given in self._given):
            rows.is_prepared = {"input_ids", "labels"} <= rows.first().keys()
        return rows

    def _shows_tokens(self, rows: Rows) -> bool:
        """The tokens of a stream are only those read so far, and a transform may give others each time."""
        return self._method.shows_tokens(rows) and not (rows.is_stream or rows.is_transformed)

    def _encode_on_all_ranks(self, rows: Rows, title: str | None) -> Split:
        split = encode_in_turns(partial(self._encode, rows, title), is_stream=rows.is_stream)
        require_same_on_all_ranks(split.examples)
        split.examples.report.show(title)
        return split

    def _encode(self, rows: Rows, title: str | None) -> Split:
        args = self._method.args
        settings = args.make_encode_settings()
        if title:
            settings = replace(settings, stream_rows=None, held_out=True)
        elif rows.is_transformed:  # so that a resumed run, and every rank, draws alike
            transformers.set_seed(args.seed)
        split = self._method.prepare(rows, self._chat, settings)
        if title and self.train:
            note_overlap(split.examples, rows, self.train.examples)
        return replace(split, title=title)

    def _check(self, split: Split) -> None:
        check_fit(split, self._models.learner, self._method.args)
        if self._models.critic:
            refuse_media(split)
