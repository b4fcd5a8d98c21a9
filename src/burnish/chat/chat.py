"""`Chat`, which holds the tokenizer or processor and knows the pad, eos and stop ids."""

import hashlib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from transformers import PreTrainedTokenizerBase

from burnish.chat import loading, probes, saving
from burnish.chat.dialect import Renderer
from burnish.chat.encoder import Encoder
from burnish.chat.grammar import TURN_CAPABILITIES, Grammar, mode_notice
from burnish.chat.media import MediaExpander, ServedTokens
from burnish.chat.messages import escape_all, read_messages
from burnish.chat.parsing.parser import PARSING, TOOL_PARSING, Parser
from burnish.chat.parsing.replies import ReplyDecoder
from burnish.chat.sequences import turn_sequences
from burnish.chat.template import Template
from burnish.chat.transcripts import RenderedText, transcribe
from burnish.chat.turns import require_uncut
from burnish.chat.vocabulary import Vocabulary
from burnish.errors import InputError
from burnish.runtime.hub import pick_hub_options
from burnish.runtime.logs import log
from burnish.sequence import IntArray, Prompt, Sequence

Messages = list[dict[str, Any]]
Variables = Mapping[str, Any] | None

CAPABILITIES = (*TURN_CAPABILITIES, PARSING, TOOL_PARSING)


class Chat:
    """Turns text and conversations into the ids that a model is served, and says which of them are trained.

    `model`, a name, folder or object, is consulted only for its name and its eos ids. The tokenizer is changed only
    by the overrides `eos_token` and `chat_template`. `stop_tokens`, `reasoning_markers` (an opener and a closer) and
    `response_template` are for what probing gets wrong or cannot see. A template that cannot serve a conversation
    raises an `InputError` when it meets one, so it never stands in the way of those it can serve, or of plain text.
    """

    def __init__(
        self,
        processing_class: Any,
        *,
        model: Any = None,
        eos_token: str | None = None,
        chat_template: str | dict[str, str] | None = None,
        chat_template_kwargs: Variables = None,
        stop_tokens: Collection[str] = (),
        reasoning_markers: tuple[str, str] | None = None,
        response_template: Mapping[str, Any] | None = None,
        hub_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._is_processor = not isinstance(processing_class, PreTrainedTokenizerBase)
        tokenizer = getattr(processing_class, "tokenizer", None) if self._is_processor else processing_class
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            kind = type(processing_class).__name__
            raise InputError(f"processing_class must be a tokenizer or a processor that has one, not a {kind}.")
        self.processing_class, self._tokenizer = processing_class, tokenizer
        self._name = loading.name_of(model) or tokenizer.name_or_path or "The model"
        if eos_token is not None:
            if eos_token not in tokenizer.get_vocab():
                raise InputError(f"eos_token {eos_token!r} is not in the vocabulary. Give a token that is.")
            tokenizer.eos_token = eos_token
        if chat_template is not None:
            processing_class.chat_template = tokenizer.chat_template = chat_template

        model_eos = loading.model_eos_ids(model, **pick_hub_options(hub_options))
        eos_ids = loading.as_ids(tokenizer.eos_token_id) + model_eos
        if not eos_ids:
            raise InputError(
                f"{self._name} has no end-of-sequence token in its tokenizer, config or generation config. "
                "Set eos_token to the token that should end a text."
            )
        self.eos_token_id: int = eos_ids[0]
        self.pad_token_id: int = self.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self.vocab_size: int = len(tokenizer)
        self.has_template: bool = bool(processing_class.chat_template)
        self.vocabulary, self._response_template = Vocabulary(tokenizer), response_template
        _check_overrides(self.vocabulary, stop_tokens, reasoning_markers)
        self._overrides = eos_ids, chat_template_kwargs, stop_tokens, reasoning_markers
        self._grammar = self._probe(datetime.now())
        stops = self._grammar.stops if isinstance(self._grammar, Grammar) else set()
        self.turn_stops = frozenset(self.vocabulary.markers[stop] for stop in stops)
        self.stop_tokens: frozenset[int] = self.turn_stops.union(eos_ids)
        if model_eos and (unlisted := sorted(s for s in stops if self.vocabulary.markers[s] not in model_eos)):
            log.info("Turns end with %s, which the model's config does not stop on. Adding it.", " or ".join(unlisted))

    @classmethod
    def load(
        cls,
        model: Any,
        *,
        processing_class: Any = None,
        processor_kwargs: Variables = None,
        chat_template_path: str | os.PathLike[str] | None = None,
        eos_token: str | None = None,
        chat_template_kwargs: Variables = None,
        stop_tokens: Collection[str] = (),
        reasoning_markers: tuple[str, str] | None = None,
        response_template: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
        hub_options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load the `Chat` of a model, given as a name, a folder or an object.

        `chat_template_path` is a Jinja file, or a model to take the template from. Of `hub_options` only those that
        locate files are used, so it can be all of a model's loading options. A `Chat` given as `processing_class` is
        used as it is, which is how its overrides reach a trainer. `processor_kwargs` change the settings of the
        processor that is loaded, and are saved with it.
        """
        if processor_kwargs and processing_class is not None:
            raise InputError("processor_kwargs cannot apply to a given processing_class. Load that with them.")
        if isinstance(processing_class, cls):
            options = (chat_template_path, eos_token, chat_template_kwargs, stop_tokens, reasoning_markers)
            if any(options) or response_template:
                raise InputError(
                    "processing_class is a Chat already. Give the template and token options to that Chat."
                )
            return processing_class
        hub = pick_hub_options(hub_options)
        if processing_class is None:
            processing_class = loading.load_processing_class(
                model, trust_remote_code=trust_remote_code, processor_kwargs=processor_kwargs, **hub
            )
        template = None
        if chat_template_path is not None:
            template = loading.load_template(chat_template_path, trust_remote_code=trust_remote_code, **hub)
        return cls(
            processing_class,
            model=model,
            eos_token=eos_token,
            chat_template=template,
            chat_template_kwargs=chat_template_kwargs,
            stop_tokens=stop_tokens,
            reasoning_markers=reasoning_markers,
            response_template=response_template,
            hub_options=hub,
        )

    @property
    def refusals(self) -> dict[str, str]:
        """The reason for each capability that the template cannot serve. Those not named are served."""
        if isinstance(self._grammar, str):
            return dict.fromkeys(CAPABILITIES, self._grammar)
        try:
            return self._grammar.refusals | self._parser.refusals
        except InputError as error:
            return self._grammar.refusals | dict.fromkeys((PARSING, TOOL_PARSING), str(error))

    def describe(self) -> dict[str, str]:
        """Say in words what was derived from the template: its form of messages, its thinking mode and its stops."""
        return self._grammar.describe() if isinstance(self._grammar, Grammar) else {}

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash that is equal only for `Chat`s that give text the same ids. None if Python code affects those."""
        if (vocabulary := self.vocabulary.fingerprint()) is None:
            return None
        facts: list[Any] = [vocabulary, self._is_processor, self.eos_token_id, sorted(self.stop_tokens)]
        if isinstance(grammar := self._grammar, Grammar):
            template = grammar.render.template
            facts += [template.sources, template.special_tokens, template.dates(), grammar.render.variables]
            facts += [grammar.channel, grammar.text, grammar.call]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def prompt(self, messages: Messages | str, *, tools: Any = None, template_kwargs: Variables = None) -> Prompt:
        """Return the ids to sample after: plain text as it is, or a conversation with its generation prompt.

        A conversation that ends with the assistant's turn is a prefill, which sampling continues.
        """
        if not isinstance(messages, str):
            served = self._encoder.prompt(*self._encoder.read(messages, tools, template_kwargs))
        elif self.is_rendered(messages):
            served = ServedTokens(self._rendered.prompt(messages))
        else:
            served = ServedTokens(self.vocabulary.encode_plain(messages))
        if not served.ids:
            raise InputError("The prompt is empty, so the model has nothing to continue.")
        return served.as_prompt()

    def sequences(
        self,
        messages: Messages,
        *,
        tools: Any = None,
        template_kwargs: Variables = None,
        start: int = 0,
        append_only: bool = False,
    ) -> list[Sequence]:
        """Encode each assistant turn from message `start` on, after the prompt that it would be sampled from.

        There are several sequences if the template rewrites history, and none if no turn is to be trained. With
        `append_only` history is never rewritten, as in an episode: the first prompt, then turns and bridges.
        """
        read = self._encoder.read(messages, tools, template_kwargs, start=start)
        return turn_sequences(self._encoder, *read, append_only=append_only)

    def bridge(
        self,
        history: Messages,
        new_messages: Messages,
        *,
        tools: Any = None,
        template_kwargs: Variables = None,
        sampled: ArrayLike | None = None,
    ) -> Prompt:
        """Return the untrained ids to append to a sampled turn so that the model can answer `new_messages`.

        `history` ends with that turn, of which only the names and ids of its calls are read. Give its ids as `sampled`
        unless it is known to end with the right stop: one that was cut off, or stopped on another, is then closed.
        """
        if not isinstance(history, list | tuple) or not isinstance(new_messages, list | tuple):
            raise InputError("`history` and `new_messages` must each be a list of messages.")
        encoder = self._encoder
        read, schemas, variables = encoder.read([*history, *new_messages], tools, template_kwargs, new=len(history))
        index = len(history) - 1
        if not history or read[index].role != "assistant":
            raise InputError("`history` must end with the assistant turn that was sampled.")
        if sampled is None:
            ending = (read[index].calls and encoder.grammar.call) or encoder.grammar.text
            sampled = [self.vocabulary.markers[ending.stop]] if ending else []
        return encoder.bridge(read, index, schemas, variables, np.asarray(sampled, dtype=np.int64).tolist()).as_prompt()

    def transcript(self, messages: Messages, *, tools: Any = None, template_kwargs: Variables = None) -> Sequence:
        """Encode the whole render. Every token but the first is a target, except media and what has weight 0."""
        return transcribe(self._encoder, *self._encoder.read(messages, tools, template_kwargs, start=0))

    def encode_as_rendered(
        self, messages: Messages, *, tools: Any = None, template_kwargs: Variables = None, sampled: bool = False
    ) -> IntArray:
        """Return the ids of the template's whole render, with no stop added: what a reward model reads.

        An answer that the template would cut is refused, unless it was `sampled`: a model may write anything.
        """
        if any(message.visuals for message in read_messages(messages, str)):
            raise InputError("A reward model reads only text, and this has images or videos. Use a reward function.")
        encoder = self._encoder
        read, schemas, variables = encoder.read(messages, tools, template_kwargs)
        render = encoder.grammar.for_transcript(read, bool(schemas), variables)
        text = render(read, schemas)
        for index, message in enumerate(read):
            if message.role == "assistant" and not sampled:
                require_uncut(render, encoder.grammar.channel, message, index, text)
        return np.asarray(encoder.encode(text, read).ids, dtype=np.int64)

    def is_rendered(self, text: str) -> bool:
        """Return whether a plain text has the template's turn markers. It is then encoded as a server would show it."""
        return isinstance(self._grammar, Grammar) and self._rendered.matches(text)

    def text(self, text: str) -> Sequence:
        """Encode plain text and one eos. Every token but the first is a target."""
        if self.is_rendered(text):
            return self._rendered.text(text)
        return Sequence.from_completion([], self._with_eos(self.vocabulary.encode_plain(text)))

    def continuation(self, prompt: str, completion: str) -> Sequence:
        """Encode plain text. The targets are `completion`, one eos and any token that straddles the boundary."""
        if self.is_rendered(prompt + completion):
            return self._rendered.continuation(prompt, completion)
        head, ids = self.vocabulary.encode_plain(prompt), self.vocabulary.encode_plain(prompt + completion)
        start = probes.shared_length(head, ids)
        return Sequence.from_completion(ids[:start], self._with_eos(ids[start:]))

    def fill_template(self, template: str, prompt: str, quoted: Mapping[str, str]) -> IntArray:
        """Encode a plain prompt within `template`, beside `quoted` texts in which control tokens stay text."""
        vocabulary = self.vocabulary
        text = template.format(prompt=prompt, **escape_all(dict(quoted), vocabulary.escape))
        return np.asarray(vocabulary.with_leading(vocabulary.encode(text)), dtype=np.int64)

    def image_prompt(self, image: Any) -> Prompt:
        """Return the ids that stand for one decoded image, for a caller that writes the rest of the prompt."""
        if isinstance(self._grammar, str):
            raise InputError("This model cannot see images. Use a vision-language model that has a chat template.")
        return self._expander.expand_image(self.vocabulary, image).as_prompt()

    def decode(self, tokens: ArrayLike, *, verbatim: bool = False) -> str:
        """Return the text of `tokens`. Unless `verbatim`, special tokens and a closing stop are left out."""
        ids = np.asarray(tokens, dtype=np.int64).tolist()
        if not verbatim and ids and ids[-1] in self.stop_tokens:
            ids.pop()
        return self._tokenizer.decode(ids, skip_special_tokens=not verbatim, clean_up_tokenization_spaces=False)

    def parse(
        self, tokens: ArrayLike, *, tools: Any = None, prompt: Prompt | ArrayLike | None = None
    ) -> dict[str, Any]:
        """Return the message that `tokens` spell after `prompt`, which by default is the template's generation prompt.

        It has `content`, and any of `reasoning_content`, `tool_calls` and `invalid_tool_calls` that are not empty.
        `tools` gives the types of arguments that the template writes without quotes.
        """
        return self._parser.parse(tokens, tools, prompt.tokens if isinstance(prompt, Prompt) else prompt)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the tokenizer or processor, and add the stops to the folder's generation config.

        The saved template has `chat_template_kwargs` as its defaults.
        """
        self.processing_class.save_pretrained(folder)
        self.save_template_variables(folder, {})
        saving.save_stops(folder, self.stop_tokens, self.pad_token_id)

    def save_template_variables(self, folder: str | os.PathLike[str], more: Mapping[str, Any]) -> bool:
        """Make the variables, and `more`, the saved template's defaults. Returns whether that changed it."""
        if not isinstance(self._grammar, Grammar):
            return False
        render, special = self._grammar.render, self._tokenizer.special_tokens_map
        lacking = {name: token for name, token in render.template.special_tokens.items() if name not in special}
        return saving.save_variables(folder, {**lacking, **render.variables, **more}, special)

    def thinking_mode_in(self, notices: Iterable[str]) -> dict[str, bool]:
        """Return the thinking switch that these notices say was flipped. Workers and the cache keep only notices."""
        said, modes = set(notices), self._grammar.render.modes() if isinstance(self._grammar, Grammar) else ()
        return {name: value for mode in modes for name, value in mode.items() if mode_notice(name, value) in said}

    @property
    def template_date(self) -> datetime | None:
        """The moment that the template takes for now, or None if it prints no date."""
        template = self._grammar.render.template if isinstance(self._grammar, Grammar) else None
        return template.now if template and template.dates() else None

    def set_template_date(self, now: datetime) -> bool:
        """Have the template take `now` for the present. Returns whether that changes what it writes."""
        if not isinstance(self._grammar, Grammar):
            return False
        template = self._grammar.render.template
        if replace(template, now=now).dates() == template.dates():
            return False
        self._grammar = self._probe(now)
        for derived in ("fingerprint", "_parser", "_encoder", "_rendered"):
            vars(self).pop(derived, None)
        return True

    @cached_property
    def _encoder(self) -> Encoder:
        if isinstance(self._grammar, str):
            raise InputError(self._grammar)
        return Encoder(self._grammar, self.vocabulary, self._expander, self.stop_tokens)

    @cached_property
    def _rendered(self) -> RenderedText:
        return RenderedText(self._encoder)

    @cached_property
    def _parser(self) -> Parser:
        return Parser(self._encoder.grammar, ReplyDecoder(self.vocabulary, self.stop_tokens), self._response_template)

    def _probe(self, now: datetime) -> Grammar | str:
        """Return the template's grammar, or the reason why conversations are refused."""
        eos_ids, variables, stops, markers = self._overrides
        source = self.processing_class.chat_template
        if not source:
            return (
                f"{self._name} has no chat template, but the data is a conversation. "
                "Set chat_template_path to a .jinja file, or to a model whose template it should use."
            )
        special = {"eos_token": self._tokenizer.convert_ids_to_tokens(eos_ids[0]), **self._tokenizer.special_tokens_map}
        template = Template(source if isinstance(source, dict) else {"default": source}, special, now)
        render = Renderer(template, variables=dict(variables or {}))
        try:
            grammar = Grammar(render, self.vocabulary, eos_ids, stops, markers)
        except InputError as error:
            return f"{error} Set chat_template_path to a template that works."
        processor = self.processing_class if self._is_processor else None
        self._expander = MediaExpander(processor, grammar.render, self.vocabulary)
        self.vocabulary = Vocabulary(self._tokenizer, grammar.structural | self._expander.media_tokens(self.vocabulary))
        return grammar

    def _with_eos(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.eos_token_id] else [*ids, self.eos_token_id]


def _check_overrides(vocabulary: Vocabulary, stops: Collection[str], markers: tuple[str, str] | None) -> None:
    if isinstance(stops, str) or not all(stop in vocabulary.markers for stop in stops):
        raise InputError(f"stop_tokens must be a list of the tokenizer's added tokens, spelt out, not {stops!r}.")
    is_pair = isinstance(markers, list | tuple) and len(markers) == 2
    if markers is not None and not (is_pair and all(isinstance(text, str) and text.strip() for text in markers)):
        raise InputError(f"reasoning_markers must be the texts that open and close reasoning, not {markers!r}.")
