"""The trainer that every method shares: it loads, hands a `Method`'s parts to a `Run`, evaluates and saves."""

import copy
import io
import math
import os
import weakref
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cached_property, partial
from inspect import signature
from pathlib import Path
from typing import Any

import transformers
from transformers import EvalPrediction, trainer_pt_utils
from transformers.trainer_utils import PredictionOutput, TrainOutput

from burnish.chat import Chat
from burnish.chat.loading import name_of
from burnish.configs.loading import context_length, load_chat, load_options
from burnish.configs.options import check_needs
from burnish.configs.unknown import checking_keywords
from burnish.configs.workload import describe_workload
from burnish.distributed.collectives import together
from burnish.distributed.mesh import Mesh
from burnish.distributed.world import ALONE, world
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.memory.report import require_room
from burnish.model.memory.workload import Workload
from burnish.runtime.logs import log, warn_once
from burnish.runtime.progress import moving_weights
from burnish.runtime.terminal import forgiving, say
from burnish.trainers import description, unserved
from burnish.trainers.accelerator import restore_accelerate_state
from burnish.trainers.loading import load_learner, plan_memory
from burnish.trainers.members import TrainerMembers
from burnish.trainers.method import Config, Method, Models
from burnish.trainers.optimizers import Optimization, Optimizers, Recipe
from burnish.trainers.splits import Splits
from burnish.training.callbacks import Callbacks
from burnish.training.checkpoint.checkpoints import require_writable
from burnish.training.checkpoint.resuming import Resumption
from burnish.training.evaluation import Evaluator
from burnish.training.export.precision import given_dtype
from burnish.training.export.publisher import OwnSave, Publisher
from burnish.training.export.writer import ModelWriter, taught_stops, taught_variables
from burnish.training.interruptions import Signals
from burnish.training.loop import Loop
from burnish.training.predictions import Predictions
from burnish.training.run import Run
from burnish.training.run_callback import prepare_callbacks
from burnish.training.split import Split, by_title


class Trainer(TrainerMembers[Config]):
    """Trains `model` (a name, a folder or an object) by `method`.

    Each of TRL's trainers is a subclass whose constructor has TRL's signature and builds the method.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls) and cls.__module__.startswith("burnish."):
            cls.__init__ = checking_keywords(cls.__init__)  # type: ignore[method-assign]

    @forgiving()
    def __init__(
        self,
        model: Any,
        method: Method[Config],
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: Any = None,
        *,
        quantization_config: Any = None,
        optimizer_cls_and_kwargs: Recipe | None = None,
        compute_metrics: Any = None,
        preprocess_logits_for_metrics: Any = None,
    ) -> None:
        # The weights come last, so that most mistakes show before the wait for them.
        self._method, args = method, self._config(type(method.args), model, method.args)
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        self._check_evaluation(eval_dataset)
        self._splits = Splits(method, train_dataset, eval_dataset)
        self._optimizations = {"": Optimization(args, *optimizers, recipe=optimizer_cls_and_kwargs)}
        require_writable(Path(args.output_dir))
        trainer = weakref.proxy(self)  # so that deleting the trainer frees its memory at once
        self._callbacks = Callbacks(args, callbacks or (), lambda entry: trainer.log(entry))

        self.chat: Chat = load_chat(model, args, processing_class)
        method.context_length = context_length(model, args)
        split = self._splits.encode_first(self.chat)
        self._stops = taught_stops(self.chat, split.examples)
        came_in = getattr(model, "dtype", None)  # the learner widens what it trains
        with moving_weights("loading", show_bar=args.shows_bars):
            self.learner: Learner = load_learner(
                model,
                args,
                peft_config,
                quantization_config,
                workload=self._workload(split),
                dropout=method.dropout,
                scalar_head=method.scalar_head,
                stop_tokens=self._stops,
            )
        restore_accelerate_state(self.accelerator)
        self._splits.check_against(Models(self.learner), split)
        self._callbacks.initialize(self.model, self.processing_class, *optimizers)
        with moving_weights("loading", show_bar=args.shows_bars):
            self._models = method.load(self.learner, split)
        if not isinstance(self._models, Models):
            raise InputError(f"{type(method).__name__}.load must return the models, as in Models(learner).")
        self._splits.check_against(self._models, split)

        if self._models.critic:
            self._optimizations["critic"] = Optimization(args, rate_option="critic_learning_rate")
        dtype = given_dtype(self.model, came_in, load_options(args)[0])
        writer = ModelWriter(self._models.trained, self.chat, taught_variables(split), method.amend_tokenizer, dtype)
        self._publisher = Publisher(writer, self._callbacks, method.name, lambda: description.card_settings(method))
        method.rollouts.trainer_state = self.state
        self._first_args = copy.copy(args)
        self._is_built = True

    @forgiving()
    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Train from step 0, or from a checkpoint. A second call goes on from the present weights, as a new run."""
        unserved.refuse_arguments(trial=trial)
        self.args.validate()
        unserved.warn_of_late_options(self._first_args, self.args)
        if self._splits.train is None:
            raise InputError("train_dataset is missing, so this trainer can only evaluate. Make one that has it.")
        self._check_evaluation(self._splits.held_out.datasets)
        self._require_own_model()
        with self._method.connected(self._models):
            run = self._build_run(resume_from_checkpoint)
            self._is_training = True
            try:
                summary = run.train()
            finally:
                self._is_training = False
        return TrainOutput(self.state.global_step, summary["train_loss"], summary)

    @forgiving()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Score the trainer's `eval_dataset`, one set of it by name, or other rows. Log the metrics and return them.

        `ignore_keys` has no effect: the logits are the only output that reaches `compute_metrics`.
        """
        evaluator = self._evaluator(self.compute_metrics)
        metrics: dict[str, float] = {}
        with self._method.connected(self._models):
            chosen = self._splits.held_out.chosen(eval_dataset)
            self.learner.refresh()  # once, since every copy of the weights is brought up to date after it
            for suffix, split in chosen:
                metrics |= evaluator.evaluate(split, metric_key_prefix + suffix)
        return metrics

    @forgiving()
    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Score these rows as `evaluate` does, but log nothing, and also return what `compute_metrics` is given."""
        kept = [EvalPrediction(None, None)]

        def keep(found: EvalPrediction) -> Any:
            kept.append(found)
            return self.compute_metrics(found) if self.compute_metrics else {}

        evaluator = self._evaluator(self.compute_metrics if self.args.batch_eval_metrics else keep)
        with self._method.connected(self._models):
            split = self._splits.one_held_out(test_dataset, on_all_ranks=True)
            self.learner.refresh()
            metrics = evaluator.score(split, metric_key_prefix)
        self._callbacks.fire("on_predict", metrics)
        labels = kept[-1].label_ids
        return PredictionOutput(kept[-1].predictions, None if isinstance(labels, tuple) else labels, metrics)

    @forgiving()
    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save the weights or the adapter, with the tokenizer, for plain transformers and peft to load."""
        folder = Path(self.args.output_dir if output_dir is None else output_dir).expanduser()
        # A script may call this on the first rank alone.
        with Signals(ALONE), moving_weights("saving", show_bar=self.args.shows_bars):
            self._publisher.save_model(folder, may_push=not _internal_call)

    def save_state(self) -> None:
        """Write `state` to trainer_state.json in output_dir."""
        self._publisher.save_state()

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        """Write <split>_results.json to output_dir, and if `combined` add to this run's all_results.json."""
        self._publisher.save_metrics(split, metrics, combined)

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        """Print them as a table, on the first rank."""
        with redirect_stdout(io.StringIO()) as table:
            trainer_pt_utils.log_metrics(self, split, metrics)
        say(table.getvalue(), end="")

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | list[str] | None = None
    ) -> None:
        """Write README.md to output_dir, unless the user's own is there. Later cards keep these arguments."""
        self._publisher.create_model_card(model_name, dataset_name, tags)

    def describe_model(self, **facts: Any) -> None:
        """Give `create_model_card`'s arguments to every later card, without writing one now."""
        self._publisher.describe(**facts)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save to output_dir, and upload the model's files. `kwargs` are `create_model_card`'s.

        Returns the `CommitInfo`, or unless `blocking` a `Future` of it. Ranks other than the first get None.
        """
        self.describe_model(**kwargs)
        place = {"token": token, "revision": revision, "private": private}
        write_card = partial(self.create_model_card, **kwargs)
        return self._publisher.push_to_hub(commit_message, blocking, write_card, self._own_save(), **place)

    def end(self) -> None:
        """Wait for every rank, as a script's last call. `report_to` integrations close themselves."""
        world().barrier()

    def _config(self, config_class: type[Config], model: Any, args: Any, **refused: Any) -> Config:
        """`args` as a checked config, or the default one. `refused` are TRL's arguments that must be left out."""
        unserved.refuse_overrides(type(self), self._overridable)
        unserved.refuse_arguments(**refused)
        if args is None:
            method_name = config_class.__name__.removesuffix("Config")
            args = config_class(f"{Path(name_of(model)).name or 'model'}-{method_name}")
        config = config_class.from_arguments(args)
        Mesh(config.parallelism, world())  # too few processes are refused before the wait for the data
        if not world().is_first:
            transformers.logging.disable_progress_bar()
        if config.log_level != "passive":
            transformers.logging.set_verbosity(config.get_process_log_level())
            log.setLevel(config.get_process_log_level())
        return config

    def _build_run(self, resume_from_checkpoint: Any) -> Run:
        args, method, models = self.args, self._method, self._models
        with together(world()):
            require_writable(Path(args.output_dir))
        asked = args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        resumption = Resumption.find(asked, Path(args.output_dir))
        split = self._splits.for_run(resumption)
        given = description.describe_run(method, split, models, self._first_digests)
        if resumption:
            resumption.check(given, split, models.trained)
            if args.ignore_data_skip:
                log.info("ignore_data_skip has no effect: going to the saved place in the data takes no time.")
        self._callbacks.reset()
        prepare_callbacks(self._callbacks.handler.callbacks, args, self.learner, self._publisher.export)
        check_needs(args, callbacks=self._callbacks.handler.callbacks)
        method.rollouts.trainer_state = self.state

        algorithm = method.algorithm(split, models)
        method.before_run(split, self._splits.held_out, models)
        max_steps = self._max_steps(algorithm.steps_per_epoch)
        for optimization in self._optimizations.values():
            optimization.begin_run(resumed=resumption is not None)
        self.create_optimizer_and_scheduler(num_training_steps=max_steps)
        schedules = {
            name: self._optimizations[name].schedule(learner, args, max_steps)
            for name, learner in models.trained.items()
        }
        self._callbacks.handler.optimizer, self._callbacks.handler.lr_scheduler = self.optimizer, self.lr_scheduler
        plan_memory(models, self._workload(split))
        if not self._callbacks.may_edit:  # or else a callback may be about to freeze much of the model
            require_room(self.learner.memory.planner, self.model.name_or_path)
        log.info(description.opening(args, split, models, algorithm, max_steps))
        facts = {"trainer": type(self).__name__, "max_steps": max_steps, "headline": algorithm.headline}
        loop = Loop(
            algorithm=algorithm,
            learners=models.trained,
            schedules=schedules,
            settings=description.loop_settings(args, split, max_steps),
            syncs=method.syncs(),
            rollouts=method.rollouts,
            callbacks=self._callbacks,
            recorder=description.make_recorder(method, split, self._splits.held_out, self.learner, facts),
        )
        return Run(
            loop=loop,
            output_dir=Path(args.output_dir),
            best=description.best_settings(args),
            save_total_limit=args.save_total_limit,
            save_only_model=bool(args.save_only_model),
            restore_callback_states=bool(args.restore_callback_states_from_checkpoint),
            publisher=self._publisher,
            own_save=self._own_save(),
            evaluate=self._evaluate_in_training,
            description=given,
            resumption=resumption,
        )

    def _workload(self, split: Split) -> Workload:
        given = self._method.given_models
        workload = describe_workload(self.args, split.format, split.examples, given, trains=not split.held_out)
        return replace(workload, optimizer=self._optimizations[""].own_kind or workload.optimizer)

    def _own_save(self) -> OwnSave | None:
        """A program's override of `save_model`, which writes checkpoints and uploads as it does in TRL."""
        if getattr(self.save_model, "__func__", None) is Trainer.save_model:
            return None
        parameters = signature(self.save_model).parameters.values()
        is_told = any(each.name == "_internal_call" or each.kind is each.VAR_KEYWORD for each in parameters)
        return partial(self.save_model, _internal_call=True) if is_told else self.save_model

    def _require_own_model(self) -> None:
        if self.model is not self.learner.model:
            raise InputError(
                "trainer.model was replaced, so this trainer can only save and push it. To train or evaluate that "
                "model, give it to a new trainer."
            )

    @cached_property
    def _first_digests(self) -> dict[str, str]:
        """Digests of the weights as they were before this trainer first trained them."""
        return self.learner.storage.digests()

    def _max_steps(self, steps_per_epoch: int) -> int:
        epochs = self.args.num_train_epochs
        max_steps = math.ceil(epochs * steps_per_epoch) if self.args.max_steps < 0 else self.args.max_steps
        if not max_steps:
            raise InputError(f"num_train_epochs={epochs} makes 0 steps. Raise it, or set max_steps.")
        return max_steps

    def _evaluate_in_training(self) -> dict[str, float]:
        if self._splits.held_out.datasets is None:
            warn_once("A callback set should_evaluate, but there is no eval_dataset.")
            return {}
        return self.evaluate()

    def _check_evaluation(self, eval_dataset: Any) -> None:
        args = self.args
        if args.evaluates_in_training and not by_title(eval_dataset):
            option = "eval_on_start" if args.eval_strategy == "no" else "eval_strategy"
            raise InputError(f"{option} needs rows to evaluate on. Give eval_dataset, or leave {option} out.")
        for name in ("compute_metrics", "preprocess_logits_for_metrics"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise InputError(f"{name} cannot be called. Give a function.")
        if self.compute_metrics is None:
            if self.preprocess_logits_for_metrics is not None:
                warn_once("preprocess_logits_for_metrics has no effect without compute_metrics.")
        elif self._method.predictions is None:
            raise InputError(
                f"compute_metrics is not supported by {type(self).__name__}, whose rows have no labels. "
                "Have a reward function call log_metric."
            )
        elif args.batch_eval_metrics and "compute_result" not in signature(self.compute_metrics).parameters:
            raise InputError("batch_eval_metrics needs compute_metrics to take compute_result. Add that parameter.")

    def _evaluator(self, compute_metrics: Any) -> Evaluator:
        self.args.validate()
        self._check_evaluation(self._splits.held_out.datasets)
        self._require_own_model()
        return Evaluator(
            make_algorithm=lambda split: self._method.algorithm(split, self._models),
            learner=self.learner,
            callbacks=self._callbacks,
            predictions=self._predictions(compute_metrics),
            seed=self.args.seed,
            show_bar=self.args.shows_bars,
        )

    def _predictions(self, compute_metrics: Any) -> Predictions | None:
        args, spec = self.args, self._method.predictions
        if compute_metrics is None or spec is None or args.prediction_loss_only:
            return None
        return Predictions(
            compute_metrics=compute_metrics,
            preprocess=self.preprocess_logits_for_metrics,
            spec=spec,
            batch_size=args.per_device_eval_batch_size,
            pad_token_id=self.chat.pad_token_id,
            include=args.include_for_metrics,
            by_batch=args.batch_eval_metrics,
            concatenate=args.eval_do_concat_batches,
        )
