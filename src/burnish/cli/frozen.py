"""The flags of the commands that only sample, under the names that `burnish grpo` has, and the model they load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from burnish.cli.arguments import ModelConfig, init_kwargs
from burnish.cli.commands import training_settings
from burnish.cli.method import hide_loading_bars
from burnish.cli.parser import Setting, fill, split_known
from burnish.configs.options import check_values, option
from burnish.configs.sampling import SamplingOptions, sampling_params
from burnish.configs.types import NonNegativeFloat, NonNegativeInt
from burnish.errors import InputError
from burnish.runtime.logs import log

if TYPE_CHECKING:
    from burnish.chat import Chat
    from burnish.model.policy import Policy
    from burnish.sampling import SamplingParams


@dataclass
class FrozenModel:
    """The flags that choose a model which is not trained, and the ways to load it."""

    model_name_or_path: str | None = option(None, "A model or an adapter: a hub name or a saved folder.")
    model_revision: str | None = option(None, "A branch, tag or commit on the hub.")
    chat_template_path: str | None = option(None, "A Jinja file, or a model whose chat template to use.")
    chat_template_kwargs: dict[str, Any] | None = option(None, "Variables for the chat template, as in training.")
    bf16: bool | None = option(None, "Compute in bfloat16. Unset: wherever the hardware is fast at it.")
    fp16: bool | None = option(None, "Compute in float16. Unset: on a GPU without bf16, unless bf16 is set.")
    use_cpu: bool = option(False, "Leave the GPU alone.")
    load_in_4bit: bool = option(False, "Hold the weights in 4 bits.")
    trust_remote_code: bool = option(False, "Run Python code that ships with the model or its tokenizer.")
    # Without a help text, --help lists these by name alone.
    load_in_8bit: bool = False
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = "nf4"
    use_bnb_nested_quant: bool = False
    dtype: Literal["auto", "bfloat16", "float16", "float32"] | None = None
    attn_implementation: str | None = None
    model_init_kwargs: dict[str, Any] | None = None
    processor_kwargs: dict[str, Any] | None = None
    eos_token: str | None = None

    def __post_init__(self) -> None:
        if not self.model_name_or_path:
            raise InputError(
                "--model_name_or_path is missing. Give a hub name, or a folder with a model or an adapter."
            )

    def options(self) -> dict[str, Any]:
        """Returns the arguments for `from_pretrained`."""
        shared = {name: value for name, value in vars(self).items() if name in ModelConfig.__dataclass_fields__}
        model, given = ModelConfig(**shared), self.model_init_kwargs
        options = init_kwargs(model, given, use_cpu=self.use_cpu, bf16=self.bf16, fp16=self.fp16) or {}
        return options | {"trust_remote_code": self.trust_remote_code or options.get("trust_remote_code") is True}

    def load_chat(self) -> "Chat":
        from burnish.configs.loading import load_chat

        # These flags have the names of the training options that it reads.
        return load_chat(self.model_name_or_path, cast(Any, replace(self, model_init_kwargs=self.options())))

    def load_policy(self) -> "Policy":
        from burnish.model.hardware import choose_device, choose_dtype
        from burnish.model.load import load_model
        from burnish.model.overflow import load_in_range
        from burnish.model.policy import Policy

        name, device = cast(str, self.model_name_or_path), choose_device("cpu" if self.use_cpu else None)
        hide_loading_bars()
        model, dtype = load_in_range(
            name,
            lambda dtype: load_model(name, device, dtype, init_kwargs={"dtype": dtype} | self.options()),
            choose_dtype(device, self.bf16, self.fp16),
            asked=bool(self.fp16),
        )
        return Policy(model, dtype, frozen=True)


@dataclass
class Sampling(SamplingOptions):
    """Training's options of sampling, with a seed. The temperature may be 0, since no loss divides by it."""

    temperature: NonNegativeFloat = option(1.0, "Divides the logits. 0 takes the likeliest token.")
    generation_kwargs: dict[str, Any] | None = option(None, "Overrides for the sampling flags, and stop_strings.")
    seed: NonNegativeInt = option(42, "Seeds all that is random.")

    def __post_init__(self) -> None:
        check_values(self)

    def params(self, chat: "Chat") -> "SamplingParams":
        return sampling_params(self.sampling_options(), chat)


def fill_from_run(name: str, classes: Sequence[type], settings: Sequence[Setting]) -> list[Any]:
    """Fills dataclasses as `fill` does, but skips the keys of a config file that only training reads."""
    unknown = [setting for setting in split_known(classes, settings)[1] if setting.place]
    if passed := training_settings(unknown):
        log.info("burnish %s does not use %s.", name, ", ".join(sorted({setting.name for setting in passed})))
    return fill(classes, [setting for setting in settings if setting not in passed])
