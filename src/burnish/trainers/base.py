"""What every trainer does: check the options, load, translate the config for the loop, train and save.

A trainer adds a constructor with TRL's signature, and `_algorithm` for its method. Its config says how rows are read.
"""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerControl, TrainerState, TrainingArguments, trainer_pt_utils
from transformers.trainer_utils import TrainOutput

from burnish.algorithms.base import Algorithm, WeightSync
from burnish.algorithms.precomputed import PrecomputedReference, Units
from burnish.chat import Chat
from burnish.configs.base import BaseConfig
from burnish.configs.loading import context_length, load_chat, load_options, model_source
from burnish.configs.reference import ReferenceOptions
from burnish.data import EncodeSettings, Examples, Format, Order, Rows, as_rows, encode_rows
from burnish.data.encoding.encode import encode_on_all_ranks, note_overlap
from burnish.distributed.mesh import Mesh
from burnish.distributed.world import ALONE, world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.runtime.logs import log, warn_once
from burnish.runtime.terminal import forgiving, say
from burnish.sampling import Sampler, VLLMSampler
from burnish.sampling.base import BaseSampler
from burnish.sequence import Prompt
from burnish.trainers import optimizers as optimization
from burnish.trainers import publishing, run
from burnish.trainers.accelerator import Accelerator
from burnish.trainers.evaluation import Evaluation, blaming
from burnish.trainers.loading import check_vocabulary, load_learner, model_name
from burnish.trainers.split import Split
from burnish.trainers.taught import taught_stops, taught_variables
from burnish.trainers.unserved import refuse_arguments, refuse_overrides
from burnish.training.callbacks import Callbacks
from burnish.training.checkpoint.checkpoints import require_writable
from burnish.training.interruptions import Signals
from burnish.training.predictions import PredictionSpec

Config = TypeVar("Config", bound=BaseConfig)
Optimizers = tuple[Optimizer | None, LRScheduler | None]

_EVALUATED_AT_ONCE = 256  # rows or completions: enough to keep a device busy, however small the training batch is


class BaseTrainer(ABC, Generic[Config]):
    args: Config
    hub_model_id: str | None = None  # as in transformers, unset while nothing has been pushed
    _config_class: type[Config]
    compute_metrics: Any = None
    preprocess_logits_for_metrics: Any = None
    _shown: PredictionSpec | None = None  # what compute_metrics is given, if the method takes one
    _trained_on: Examples | None = None
    _servers: VLLMSampler | None = None
    _scalar_head = _has_reference = _freed_reference = False

    @abstractmethod
    def _algorithm(self) -> Algorithm:
        """The method over the rows of `_split`, at step 0 of a new run. If they are held out, it only measures."""

    def _configure(
        self, model: Any, args: TrainingArguments | None, quantization_config: Any = None, **unserved: Any
    ) -> None:
        """The first half of a constructor, which loads nothing: refuse what is not served, and set `args`."""
        refuse_overrides(type(self))
        refuse_arguments(unserved)
        self._quantization_config = quantization_config
        if args is None:
            method = self._config_class.__name__.removesuffix("Config")
            args = self._config_class(f"{Path(model_name(model)).name or 'model'}-{method}")
        self.args = self._config_class.from_arguments(args)
        Mesh(self.args.parallelism, world())  # too few processes are refused before the wait for the data
        if not world().is_first:
            transformers.logging.disable_progress_bar()
        if self.args.log_level != "passive":
            transformers.logging.set_verbosity(self.args.get_process_log_level())
            log.setLevel(self.args.get_process_log_level())

    @forgiving()
    def _load(
        self,
        model: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        callbacks: Iterable[Any] | None,
        optimizers: Optimizers,
        peft_config: Any,
        *,
        recipe: optimization.Recipe | None = None,
        dropout: bool = False,
    ) -> None:
        """The second half. The weights come last, so that most mistakes show before the wait for them."""
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._evaluation = Evaluation(self)
        self._evaluation.check()
        self._split = self._first_split()
        self.optimizer, self.lr_scheduler = optimizers
        self._recipe = recipe
        self._own_optimizer: Optimizer | None = None
        self._own_scheduler: LRScheduler | None = None
        self._origins = run.Origins()
        if self.optimizer is not None and self._recipe is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both choose the optimizer. Give only one.")
        if self.optimizer is None and self._recipe is None:
            optimization.named_recipe(self.args)
        require_writable(Path(self.args.output_dir))
        self._callbacks = Callbacks(self.args, callbacks or ())

        self.chat: Chat = load_chat(model, self.args, processing_class)
        self._context = context_length(model, self.args)
        with blaming(self._split.title):
            self._prepare()
        self._taught_variables = taught_variables(self.chat, self._rows, self._examples)
        self.learner: Learner = load_learner(
            model,
            self.args,
            peft_config,
            self._quantization_config,
            dropout=dropout,
            scalar_head=self._scalar_head,
            stop_tokens=taught_stops(self.chat, self._examples),
        )
        with blaming(self._split.title):
            self._fit_to_model()

        self._callbacks.handler.model = self.model
        self._callbacks.handler.processing_class = self.processing_class
        self._callbacks.handler.optimizer, self._callbacks.handler.lr_scheduler = optimizers
        self._callbacks.fire("on_init_end")

    def _first_split(self) -> Split:
        """The training rows. A trainer that has none can still evaluate."""
        if self.train_dataset is None:
            try:
                self.train_dataset = self._default_rows()
            except InputError:
                if (held_out := self._evaluation.first()) is None:
                    raise
                return held_out
        if self.eval_dataset is not None and not self.args.evaluates_in_training:
            warn_once('eval_dataset is unused in training while eval_strategy is "no". evaluate() scores it.')
        return Split(as_rows(self.train_dataset))

    def _default_rows(self) -> Any:
        raise InputError("train_dataset is missing. Give a datasets.Dataset or a list of dicts.")

    @contextmanager
    def _using(self, split: Split) -> Iterator[None]:
        """Within this, `_prepare`, `_fit_to_model` and `_algorithm` work on other rows."""
        before, self._split = self._split, split
        try:
            yield
        finally:
            self._split = before

    def _while_evaluating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _prepare(self) -> None:
        split, effort = self._split, self.args.make_encode_settings()
        if split.rows.is_transformed and not split.held_out:  # so that a resumed run, and every rank, draws alike
            transformers.set_seed(self.args.seed)
        split.effort = replace(effort, stream_rows=None, held_out=True) if split.held_out else effort
        split.examples = encode_on_all_ranks(split.rows, lambda: self._encode(split.effort))
        if not split.held_out:
            self._trained_on = split.examples
        elif self._trained_on is not None:
            note_overlap(split.examples, split.rows, self._trained_on)
        split.examples.report.show(split.title)

    def _encode(self, effort: EncodeSettings) -> Examples:
        return encode_rows(self._rows, self.chat, self._format(), effort)

    def _format(self) -> Format:
        return self.args.make_format(self._context)

    def _fit_to_model(self) -> None:
        policy = self.learner.policy
        check_vocabulary(self.chat, policy.vocab_size, self._examples.highest_token)
        self._require_sight("policy", *self.learner.attached)
        row, length = self._examples.longest()
        for name, other in self.learner.attached.items():
            other.check_length(length, f"For the {name} model, {self._rows.label(row)}")
        if policy.max_positions is not None:
            with self._rows.blame(row):
                self.args.make_format().check_length(length, policy.max_positions)

    def _require_sight(self, *weights: str) -> None:
        """Refuse rows with images unless each of these models can see them."""
        if found := self._examples.first_with_media():
            row, sequence = found
            for name in weights:
                shown = Prompt(sequence.tokens, sequence.media)
                self.learner.policy_of(name).vision.check(shown, f"For the {name} model, {self._rows.label(row)}")

    def _load_reference(self, ref_model: Any) -> None:
        """Give the learner its "reference": `ref_model`, or else its own weights as they are now."""
        if ref_model is None:
            self.learner.snapshot("reference")
        else:
            self.learner.attach("reference", model_source(ref_model), trust_remote_code=load_options(self.args)[1])
            self._require_sight("reference")
        self._has_reference = True
        if ref_model is not None and any(sync.mix < 1 for sync in self._syncs()):
            try:  # a move of no length, so that a misfit shows now and not at the first sync
                self.learner.snapshot("reference", mix=0)
            except InputError as error:
                raise InputError(
                    "sync_ref_model needs a ref_model with the model's shape, adapter included. "
                    "Leave ref_model out to start from a copy of the model."
                ) from error

    def _precomputed(self, units: Units) -> Units:
        """`units` with the reference's logprobs, taken once. Training then frees the reference."""
        split = self._split
        if split.precomputed is None:
            if self._freed_reference:
                raise InputError(
                    "precompute_ref_log_probs has freed the reference, so new rows cannot be scored. "
                    "Give them to the trainer as eval_dataset, and not as a stream, or leave that option out."
                )
            split.precomputed = PrecomputedReference(units, self.learner, show_bar=self.args.shows_bars)
        if not (split.held_out or self._freed_reference):
            self._evaluation.precompute()
            self.learner.forget("reference")
            self._freed_reference = True
        return split.precomputed.covering(units)

    def _syncs(self) -> tuple[WeightSync, ...]:
        args = self.args
        if self._has_reference and isinstance(args, ReferenceOptions) and args.sync_ref_model:
            return (WeightSync("reference", args.ref_model_sync_steps, args.ref_model_mixup_alpha),)
        return ()

    def _sampler(self, weights: str = "policy") -> BaseSampler:
        """Kept, so that a second run does not repeat the first one's random numbers."""
        kept, servers = self._samplers.get(weights), self._servers if weights == "policy" else None
        if kept and (servers.shares_link(kept) if servers else not kept.is_remote):  # a link lasts for one run
            return kept
        seed = self.args.seed + len(self._samplers) + 2**32 * self._split.held_out
        sampler = servers.fork(seed) if servers else Sampler(self.learner.policy_of(weights), seed=seed)
        if kept:
            sampler.load_state_dict(kept.state_dict())
        self._samplers[weights] = sampler
        return sampler

    def _make_servers(self) -> VLLMSampler | None:
        """Not yet connected."""
        return None

    @contextmanager
    def _with_servers(self) -> Iterator[None]:
        """Within this, a run and its evaluations share any vLLM servers."""
        if self._servers is not None:
            yield
            return
        self._servers = servers = self._make_servers()
        try:
            yield
        finally:
            self._servers = None
            if servers:
                servers.close()

    def _order(self, num_rows: int | None = None, *, dataset_seed: int | None = None) -> Order:
        """The batches of a method that trains on the dataset's own completions. A stream keeps its order."""
        args, num_rows = self.args, num_rows or len(self._examples)
        size = args.batch_size_over_ranks * args.gradient_accumulation_steps
        if self._split.held_out:
            size = self._held_out_step(size)
            return Order(num_rows, size, seed=0, shuffle=False, micro_batch_size=args.batch_size_over_ranks)
        return Order(
            num_rows,
            size,
            seed=args.order_seed,
            shuffle=args.train_sampling_strategy == "random" and not self._rows.is_stream,
            drop_last=args.dataloader_drop_last,
            micro_batch_size=args.batch_size_over_ranks,
            dataset_seed=dataset_seed,
        )

    def _held_out_step(self, size: int) -> int:
        """How much to evaluate at a time, if training takes `size`. Images and environments allow no more."""
        roomy = self._examples.originals is None and not self._has_episodes
        return self._split.step_rows or size * (max(_EVALUATED_AT_ONCE // size, 1) if roomy else 1)

    @property
    def _has_episodes(self) -> bool:
        return False

    @property
    def _rows(self) -> Rows:
        return self._split.rows

    @property
    def _examples(self) -> Examples:
        return self._split.examples

    @property
    def _samplers(self) -> dict[str, BaseSampler]:
        return self._split.samplers

    @property
    def model(self) -> Any:
        return self.learner.model

    @property
    def processing_class(self) -> Any:
        return self.chat.processing_class

    @property
    def state(self) -> TrainerState:
        return self._callbacks.state

    @property
    def control(self) -> TrainerControl:
        return self._callbacks.control

    @property
    def accelerator(self) -> Accelerator:
        return Accelerator(self.learner.policy.device)

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    def add_callback(self, callback: Any) -> None:
        """Add a `TrainerCallback`, or an instance of a class of them."""
        self._callbacks.handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        """Remove and return this callback, or the first of this class. None if there is none."""
        return self._callbacks.handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self._callbacks.handler.remove_callback(callback)

    @forgiving()
    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train from step 0, or from a checkpoint. A second call goes on from the present weights, as a new run."""
        refuse_arguments({"trial": trial})
        args = self._callbacks.args = self.args
        args.validate()
        if self._split.held_out:
            raise InputError("train_dataset is missing, so this trainer can only evaluate. Make one that has it.")
        if self._rows.is_stream and args.make_encode_settings().stream_rows != self._split.effort.stream_rows:
            self._prepare()  # the run's length was changed after the stream was read
            self._fit_to_model()
        self._evaluation.prepare()
        with self._with_servers():
            return run.train(self, resume_from_checkpoint)

    def _prepare_optimizer(self, max_steps: int) -> LRScheduler:
        if self.optimizer is None:
            recipe = self._recipe or optimization.named_recipe(self.args)
            self.optimizer = optimization.build_optimizer(self.model, recipe, self.args.weight_decay)
            self._own_optimizer = self.optimizer
        optimization.check_optimizer(self.optimizer, self.model)
        if self.lr_scheduler is None or self.lr_scheduler is self._own_scheduler:
            self.lr_scheduler = self._own_scheduler = optimization.build_scheduler(self.optimizer, self.args, max_steps)
        optimization.check_scheduler(self.lr_scheduler, self.optimizer)
        self.learner.optimizer = self._callbacks.handler.optimizer = self.optimizer
        self._callbacks.handler.lr_scheduler = self.lr_scheduler
        return self.lr_scheduler

    def _forget_optimizers(self) -> None:
        """Before a resume: have those that follow from the options built again."""
        if self.optimizer is self._own_optimizer and self.lr_scheduler is self._own_scheduler:
            self.optimizer = None

    @property
    def _schedulers(self) -> dict[str, Any]:
        """One for each of `_learners`."""
        return {"": self.lr_scheduler}

    def _prepare_again(self) -> None:
        """After a change to `chat`, or to `max_length`."""
        self._prepare()
        self._fit_to_model()
        self._evaluation = Evaluation(self)
        self._evaluation.prepare()

    @forgiving()
    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the weights or the adapter, with the tokenizer, for plain transformers and peft to load."""
        with Signals(ALONE):  # a script may call this on the first rank alone
            publishing.save_model(self, Path(self.args.output_dir if output_dir is None else output_dir))

    @property
    def _learners(self) -> dict[str, Learner]:
        """All that is trained, by the subfolder that it is saved in."""
        return {"": self.learner}

    def _write_tokenizers(self, folder: Path) -> None:
        for name in self._learners:
            self.chat.save(folder / name)

    def end(self) -> None:
        """A script's last call, which waits for every rank. `report_to` integrations close themselves."""
        world().barrier()

    @forgiving()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the trainer's `eval_dataset`, one set of it by name, or other rows. Log the metrics and return them.

        `ignore_keys` has no effect: the logits are the only output that reaches `compute_metrics`.
        """
        self._callbacks.args = self.args
        self.args.validate()
        with self._with_servers(), self._while_evaluating():
            return self._evaluation(eval_dataset, metric_key_prefix)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print them as a table, on the first rank."""
        with redirect_stdout(io.StringIO()) as table:
            trainer_pt_utils.log_metrics(self, split, metrics)
        say(table.getvalue(), end="")

    save_metrics = publishing.save_metrics
    save_state = publishing.save_state
    push_to_hub = publishing.push_to_hub
    create_model_card = publishing.create_model_card
