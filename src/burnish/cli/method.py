"""A training command, which reads its flags, trains with one method's trainer and saves the model."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.cli.accelerate_config import AccelerateArguments, with_accelerate_config
from burnish.cli.arguments import CommandArguments, ModelConfig, check_model_flags, get_peft_config, init_kwargs
from burnish.cli.config_outline import outline
from burnish.cli.help import asks_for_help, method_help
from burnish.cli.launching import LaunchArguments
from burnish.cli.mixture import DatasetMixtureConfig, command_rows
from burnish.cli.parser import Setting, apply_environment, fill, read_command_line, split_known
from burnish.cli.user_code import NO_REWARDS
from burnish.errors import InputError
from burnish.launch.job import Recovery
from burnish.runtime.logs import log
from burnish.runtime.terminal import say


@dataclass
class _Placement:
    """What a launcher needs of a config, which it does not build: that would import transformers and claim a GPU."""

    output_dir: str | None = None
    use_cpu: bool = False
    learner_backend: str = "torch"
    vllm_weight_transfer: str = "folder"


@dataclass(frozen=True)
class TrainingCommand:
    summary: str
    trainer: str  # "module:name", so that listing the commands imports no trainer
    extras: tuple[type, ...] = ()  # dataclasses of further flags, each with a `trainer_arguments()`
    highlights: tuple[str, ...] = ()  # the config's fields that --help explains
    sides: tuple[str, ...] = ()  # what `burnish inspect` calls the sequences of a row, if they have names

    @property
    def config(self) -> Any:
        """The config class, which is named after the trainer."""
        return pkgutil.resolve_name(self.trainer.removesuffix("Trainer") + "Config")

    def run(self, name: str, words: list[str]) -> int | None:
        if asks_for_help(words):
            config = outline(self.trainer.partition(":")[2].removesuffix("Trainer") + "Config")
            say(method_help(name, self.summary, self.extras, config, self.highlights))
            return None
        settings, variables = with_accelerate_config(*apply_environment(*read_command_line(words)))
        classes = (LaunchArguments, _Placement)
        launch, placement = fill(classes, split_known(classes, settings)[0])
        recovery = Recovery(Path(placement.output_dir or "trainer_output").expanduser().absolute())
        status: int | None = launch.launch(
            [name, *words],
            variables,
            recovery=recovery,
            use_gpu=not placement.use_cpu,
            engine=placement.learner_backend,
            sends_weights=placement.vllm_weight_transfer == "nccl",
        )
        if status is None:
            self._train(settings)
        return status

    def _train(self, settings: list[Setting]) -> None:
        from burnish.model.load import has_adapter

        script, mixture, model, config, extras = self.configure(settings)
        arguments = {key: value for extra in extras for key, value in extra.trainer_arguments().items()}
        has_environment = arguments.get("environment_factory") is not None  # it may bring rewards and tasks of its own
        if arguments.get("reward_funcs") == []:
            has_model = getattr(config, "reward_model_path", None) != getattr(type(config), "reward_model_path", None)
            if not (has_environment or has_model):
                raise InputError(NO_REWARDS)
            del arguments["reward_funcs"]
        rows, held_out = command_rows(
            script, mixture, evaluates=config.evaluates_in_training, needs_rows=not has_environment
        )

        hide_loading_bars()
        trainer = pkgutil.resolve_name(self.trainer)(
            model=model.model_name_or_path,
            args=config,
            train_dataset=rows,
            eval_dataset=held_out,
            peft_config=get_peft_config(model),
            **arguments,
        )
        trainer.describe_model(dataset_name=script.dataset_name)
        trainer.train()
        trainer.save_model(config.output_dir)
        log.info("Saved the %s to %s", "adapter" if has_adapter(trainer.model) else "model", config.output_dir)
        trainer.end()  # torchrun gives the first rank only minutes to save and upload, once another machine is done

    def classes(self) -> tuple[type, ...]:
        """The dataclasses whose fields are this command's flags."""
        common = (CommandArguments, DatasetMixtureConfig, ModelConfig, LaunchArguments, AccelerateArguments)
        return (*common, *self.extras, self.config)

    def configure(
        self, settings: list[Setting]
    ) -> tuple[CommandArguments, DatasetMixtureConfig, ModelConfig, Any, list[Any]]:
        script, mixture, model, _, _, *extras, config = fill(self.classes(), settings)
        check_model_flags(model, [setting.name.removeprefix("no_") for setting in settings])
        config.model_init_kwargs = init_kwargs(
            model, config.model_init_kwargs, use_cpu=config.use_cpu, bf16=config.bf16, fp16=config.fp16
        )
        return script, mixture, model, config, extras


def hide_loading_bars() -> None:
    """Hide transformers' bars for reading and writing weights. Its warnings and the hub's download bars stay."""
    from transformers.utils import logging

    def hidden(bar: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return bar(*args, **kwargs | {"disable": True})

    logging.set_tqdm_hook(hidden)
