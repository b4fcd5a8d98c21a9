"""Chooses the model that `burnish eval` shows beside its result."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from burnish.cli.frozen import FrozenModel
from burnish.configs.options import option
from burnish.errors import InputError
from burnish.runtime.hub import pick_hub_options, portable, read_base
from burnish.runtime.logs import log

if TYPE_CHECKING:
    from burnish.chat import Chat


@dataclass
class BaseArguments:
    base_model_name_or_path: str | None = option(None, "A model to score beside it. Unset: an adapter's base.")
    score_base: bool = option(True, "--no_score_base leaves an adapter's base out, which halves the time.")

    def __post_init__(self) -> None:
        if self.base_model_name_or_path and not self.score_base:
            raise InputError("--base_model_name_or_path has no effect with --no_score_base. Leave one out.")

    def choose(self, model: FrozenModel, chat: "Chat") -> FrozenModel | None:
        """The base, which is given the model's own tokens. One that was not asked for is left out if it cannot be."""
        if self.base_model_name_or_path:
            base = _beside(model, self.base_model_name_or_path, None)
            if not _reads_alike(base, chat):
                raise InputError(
                    f"--base_model_name_or_path {base.model_name_or_path} has other tokens than the model, so it "
                    "cannot read the same rows. Score it with a command of its own."
                )
            return base
        return _base_of_adapter(model, chat) if self.score_base else None


def _base_of_adapter(model: FrozenModel, chat: "Chat") -> FrozenModel | None:
    import transformers

    from burnish.model.load import find_adapter
    from burnish.model.quantized import asks_to_quantize

    name, options = str(model.model_name_or_path), model.options()
    if not find_adapter(name, options):
        return None
    known = read_base(name, **pick_hub_options(options))
    if not known["weights"]:  # loading the adapter says so
        return None
    base = _beside(model, known["weights"], known["revision"])
    # Such a base may be one that the adapter's start has changed, or one that loads with an adapter on it.
    if known.get("own_weights") or find_adapter(known["weights"], base.options()) or not _reads_alike(base, chat):
        log.info("The adapter's base cannot be scored as it is. --base_model_name_or_path names a model to compare.")
        return None
    if known.get("quantization_config") and not asks_to_quantize(options):
        quantization = transformers.BitsAndBytesConfig.from_dict(known["quantization_config"])
        kwargs = (base.model_init_kwargs or {}) | {"quantization_config": quantization}
        return replace(base, model_init_kwargs=kwargs, dtype=known["dtype"])
    return base


def _beside(model: FrozenModel, name: str, revision: str | None) -> FrozenModel:
    """Another model, loaded as this one is."""
    kwargs = portable(model.model_init_kwargs or {}) or None
    return replace(model, model_name_or_path=name, model_revision=revision, model_init_kwargs=kwargs)


def _reads_alike(base: FrozenModel, chat: "Chat") -> bool:
    from burnish.chat.loading import load_processing_class, tokenizer_of

    options = base.options()
    trusted, hub = options["trust_remote_code"], pick_hub_options(options)
    theirs = load_processing_class(base.model_name_or_path, trust_remote_code=trusted, **hub)
    return bool(tokenizer_of(chat.processing_class).get_vocab().items() <= tokenizer_of(theirs).get_vocab().items())
