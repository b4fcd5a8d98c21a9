"""Uses a sequence classifier as a reward function. It reads text with its own tokenizer, not the policy's ids."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from burnish.chat import Chat
from burnish.chat.loading import load_processing_class, name_of
from burnish.chat.vocabulary import Vocabulary
from burnish.data.schema.canonical import template_options
from burnish.data.schema.columns import Columns
from burnish.errors import InputError
from burnish.kernels.selection import tolerance
from burnish.learner.plan import plan
from burnish.model.device_map import gather, is_spread
from burnish.model.hardware import reclaim_memory
from burnish.model.hub_kernels import fetching_nothing, import_bitsandbytes, settle_kernels
from burnish.model.load import ModelSource, base_model
from burnish.model.memory.loading import refusing_too_large, straight_onto
from burnish.model.overflow import load_in_range, overflow_error
from burnish.model.rope import RopeScaling
from burnish.rewards.completions import prefill_of
from burnish.rollouts.contents import joined
from burnish.rollouts.user_functions import SampleError
from burnish.runtime.hub import ADAPTER_CONFIG, find_file, load_pretrained, read_base
from burnish.runtime.logs import warn_once
from burnish.runtime.threads import claim_training_thread
from burnish.sequence import IntArray

# Set by the reward trainer, in the model's config and in the saved tokenizer's, since an adapter has no config.
ENDS_WITH_EOS = "scores_text_with_eos"
_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_REMEDY = "Give a model that was trained with a score head, such as one from RewardTrainer."


def is_reward_model(func: Any) -> bool:
    """Return whether this names or is a transformers model. Any other module is called like a function."""
    is_model = isinstance(func, nn.Module) and isinstance(base_model(func), transformers.PreTrainedModel)
    return is_model or isinstance(func, str | os.PathLike)


class RewardModel:
    """Gives each prompt with its completion the score that the model gives that text alone.

    `dtype` is for a model given by name. `hub_options` must hold for any repository, as a token does.
    """

    def __init__(
        self,
        source: ModelSource,
        processing_class: Any = None,
        *,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        trust_remote_code: bool = False,
        **hub_options: Any,
    ) -> None:
        options = {"trust_remote_code": trust_remote_code, **hub_options}
        self.__name__ = Path(name_of(source)).name or type(source).__name__
        if isinstance(source, nn.Module) and base_model(source).can_generate():
            raise InputError(f"The reward model {self.__name__} is a language model. {_REMEDY}")
        if processing_class is None:
            if not name_of(source):
                raise InputError(f"The reward model {self.__name__} needs its tokenizer in reward_processing_classes.")
            processing_class = load_processing_class(source, **options)
        self._given = processing_class
        own = processing_class.processing_class if isinstance(processing_class, Chat) else processing_class
        self._tokenizer = getattr(own, "tokenizer", own)
        if not isinstance(self._tokenizer, transformers.PreTrainedTokenizerBase):
            raise InputError(f"reward_processing_classes has a {type(own).__name__}. Give tokenizers, or None.")
        self._has_template = bool(own.chat_template)

        def load(precision: torch.dtype) -> Any:
            model: Any = source
            with refusing_too_large(source, device, remedy="Use a smaller reward model"):
                if not isinstance(source, nn.Module):
                    model = _load(os.fspath(source), device, precision, self._tokenizer, options)
                if is_spread(model):
                    gather(model, device)
                settle_kernels(model.to(device))
            return model

        # Rewards are numbers in any precision, so fp32 serves for this model even where fp16 was asked for.
        is_named = not isinstance(source, nn.Module)
        self.model = load_in_range(source, load, dtype, asked=False)[0] if is_named else load(dtype)
        self._config = self.model.config.get_text_config()
        self._vocabulary = Vocabulary(self._tokenizer)
        self._max_positions = _position_limit(self.model)
        self._rope = RopeScaling(self.model)
        self._can_pad = self._ignores_padding()

    def __call__(
        self, prompts: list[Any], completions: list[Any], tools: Any = None, chat_template_kwargs: Any = None
    ) -> list[float]:
        claim_training_thread()
        rows, nothing = [], [None] * len(prompts)
        for index, row in enumerate(
            zip(prompts, completions, tools or nothing, chat_template_kwargs or nothing, strict=True)
        ):
            try:
                rows.append(self._checked(self._encode(*row)))
            except InputError as error:
                raise SampleError(index, str(error)) from error
        rewards = np.empty(len(rows))
        with self._scoring(rows) as pad:
            for indices in self._batches(rows):
                rewards[indices] = self._forward([rows[index] for index in indices], pad)
        return rewards.tolist()

    def _batches(self, rows: list[IntArray]) -> Iterator[list[int]]:
        alike = defaultdict[int, list[int]](list)
        for index, row in enumerate(rows):
            alike[0 if self._can_pad else len(row)].append(index)
        for indices in alike.values():
            for places, _ in plan([[rows[i]] for i in indices], "rows", _BATCH_TOKENS[self.model.device.type]):
                yield [indices[place] for place in places]

    def _ignores_padding(self) -> bool:
        """Test that padding changes no score. Some classifiers read the last position, or ignore the mask."""
        size, special = self.model.get_input_embeddings().weight.shape[0], set(self._tokenizer.all_special_ids)
        words = [token for token in range(len(special) + 3) if token not in special]
        longest = min(24, self._max_positions or 24) - len(self._ending)
        rows = [np.array([*np.resize(words, length), *self._ending]) % size for length in (1, 2, 3, longest)]
        with self._scoring(rows) as pad:
            alone, padded = [self._forward([row], pad)[0] for row in rows], self._forward(rows, pad)
        return bool(np.abs(np.subtract(padded, alone)).max() <= tolerance(self.model.dtype) * np.abs(alone).max())

    def _encode(self, prompt: Any, completion: Any, tools: Any, variables: Any) -> IntArray:
        if isinstance(prompt, str):
            ids = self._vocabulary.with_leading(self._vocabulary.encode(prompt + self._vocabulary.escape(completion)))
            return np.array(ids + self._ending, dtype=np.int64)
        if not self._has_template:
            raise InputError(
                "The prompt is a conversation, and the reward model has no chat template. Give it a tokenizer with "
                "one in reward_processing_classes, or use plain-text prompts."
            )
        options = template_options(Columns({"tools": tools, "chat_template_kwargs": variables}), ("prompt",))
        return self.chat.encode_as_rendered(_conversation(prompt, completion), **options, sampled=True)

    @cached_property
    def _ending(self) -> list[int]:
        """The ids that follow plain text: what the tokenizer adds, such as an encoder's separator, or else an eos."""
        tokenizer = self._tokenizer
        if getattr(self.model.config, ENDS_WITH_EOS, False) or tokenizer.init_kwargs.get(ENDS_WITH_EOS):
            return [tokenizer.eos_token_id]
        probe = tokenizer("a", return_special_tokens_mask=True)
        return probe["input_ids"][np.flatnonzero(np.equal(probe["special_tokens_mask"], 0))[-1] + 1 :]

    @cached_property
    def chat(self) -> Chat:
        if isinstance(self._given, Chat):
            return self._given
        if self._tokenizer.eos_token is None and self._tokenizer.sep_token is not None:  # an encoder's
            return Chat(copy.deepcopy(self._given), eos_token=self._tokenizer.sep_token)
        return Chat(self._given)

    def _checked(self, tokens: IntArray) -> IntArray:
        size = self.model.get_input_embeddings().weight.shape[0]
        trained = getattr(self._config, "max_position_embeddings", None)
        if not len(tokens):
            raise InputError("The reward model's tokenizer makes no token of it. Give the model's own tokenizer.")
        if tokens.max() >= size:
            raise InputError(f"The tokenizer gives id {tokens.max()}, but the model has {size} tokens. Use its own.")
        if self._max_positions is not None and len(tokens) > self._max_positions:
            raise InputError(
                f"With its prompt it has {len(tokens)} tokens, and the reward model has {self._max_positions} "
                "positions. Lower the maximum length of completions, or use a model with a longer context."
            )
        if trained and len(tokens) > trained:
            warn_once(f"{self.__name__} is scoring texts longer than its context of {trained} tokens. None is cut.")
        return tokens

    @contextmanager
    def _scoring(self, rows: list[IntArray]) -> Iterator[int]:
        """Enter evaluation mode and yield the pad id. A model without one gets an id that ends none of `rows`."""
        reclaim_memory()
        config, was_training = self._config, self.model.training
        own = getattr(config, "pad_token_id", None)
        unused = min(set(range(len(rows) + 1)) - {int(row[-1]) for row in rows})
        config.pad_token_id = unused if own is None or own < 0 else own
        self.model.eval()
        try:
            with torch.no_grad():
                yield config.pad_token_id
        finally:
            config.pad_token_id = own
            self.model.train(was_training)

    def _forward(self, rows: list[IntArray], pad: int) -> list[float]:
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, pad)
        tokens[mask] = np.concatenate(rows)
        input_ids, attention_mask = torch.tensor(np.stack([tokens, mask]), device=self.model.device)
        no_cache = {"use_cache": False} if getattr(self._config, "use_cache", False) else {}
        with self._rope.by_sequence(mask * lengths[:, None]):
            logits = self.model(input_ids=input_ids, attention_mask=attention_mask, **no_cache).logits
        if self.model.dtype == torch.float16 and not logits.isfinite().all():  # NaN would pass for "no reward"
            error = overflow_error(f"the reward model {self.__name__}")
            raise InputError(f"{error} If you give it as an object, load that in another dtype.")
        if logits.ndim != 2:
            raise InputError(f"{type(self.model).__name__} gives no single score for a text. {_REMEDY}")
        if logits.shape[1] > 1:
            labels = ", ".join(map(str, self.model.config.id2label.values()))
            raise InputError(
                f"The reward model {self.__name__} has {logits.shape[1]} labels ({labels:.80}), and nothing says which "
                "is good. Give a model with one label, or a reward function that runs this one and returns the score "
                "of the label that you want."
            )
        return logits[:, 0].tolist()


def _conversation(prompt: list[Any], completion: list[Any]) -> list[Any]:
    """Join a prompt and its completion, with a prefill and its continuation as one turn."""
    if not (prefill := prefill_of(prompt)):
        return prompt + completion
    first = completion[0]
    begun = [key for key in ("reasoning_content", "content") if prefill.get(key)]
    return [*prompt[:-1], first | {key: joined(prefill[key], first.get(key) or "") for key in begun}, *completion[1:]]


def _load(name: str, device: torch.device, dtype: torch.dtype, tokenizer: Any, options: dict[str, Any]) -> Any:
    hub = {key: value for key, value in options.items() if key != "trust_remote_code"}
    if not load_pretrained(lambda name, **_: find_file(name, ADAPTER_CONFIG, **hub), name, **options):
        return _load_classifier(name, device, dtype, options, needs_head=True)
    import_bitsandbytes()
    import peft  # slow to import, and needed only with adapters

    adapter = peft.PeftConfig.from_pretrained(name, **hub)
    has_head = adapter.task_type == peft.TaskType.SEQ_CLS
    base = _load_classifier(read_base(name, **hub)["weights"], device, dtype, options, needs_head=not has_head)
    if tokenizer.pad_token_id is not None:  # the base model's config knows nothing of how the adapter was trained
        base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    try:
        return peft.PeftModel.from_pretrained(base, name, **hub)
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The adapter in {name} does not fit {type(base).__name__} with one label. Load it yourself, and give "
            "that object."
        ) from error


def _load_classifier(
    name: str, device: torch.device, dtype: torch.dtype, options: dict[str, Any], *, needs_head: bool
) -> Any:
    config = load_pretrained(transformers.AutoConfig.from_pretrained, name, **options)
    if not needs_head and not any("Classification" in kind for kind in config.architectures or ()):
        config.num_labels = 1
    auto = transformers.AutoModelForSequenceClassification
    with (
        fetching_nothing(auto, config, options) as safe,
        straight_onto(device, config, safe | {"dtype": dtype}) as placed,
    ):
        model, report = load_pretrained(auto.from_pretrained, name, config=config, output_loading_info=True, **placed)
    if needs_head and report["missing_keys"]:
        raise InputError(
            f"The reward model {name} has no weights for {min(report['missing_keys'])}, so its rewards would be "
            f"random. {_REMEDY}"
        )
    return model


def _position_limit(model: Any) -> int | None:
    """Return the context of a model that looks positions up in a table. Some tables start after their pad id."""
    limit, words = getattr(model.config.get_text_config(), "max_position_embeddings", 0), model.get_input_embeddings()
    for table in model.modules():
        if isinstance(table, nn.Embedding) and table is not words and limit <= table.num_embeddings <= limit + 2:
            return limit if table.padding_idx is None else limit - table.padding_idx - 1
    return None
