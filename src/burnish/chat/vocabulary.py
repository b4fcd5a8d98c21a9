"""Turns rendered text into ids, keeping what a user typed apart from what the template wrote.

A *marker* is any token added to the vocabulary. A *control token* is one that is special or *reserved*, and the
reserved ones part the turns or stand for media. `escape` hides their strings before rendering, and `encode` spells them
out as ordinary text afterwards.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from burnish.errors import InputError

# Letters and digits survive any trimming and quoting that a template applies.
_ESCAPE = "x7kq9esc"
_ESCAPED = re.compile(rf"{_ESCAPE}(\d*)x")
_CACHED_CHARACTERS = 1 << 19
VISUAL = f"{_ESCAPE}vx"
"""Where an image or a video stands in escaped text. No text escapes to it."""


class Vocabulary:
    """Encodes text with a tokenizer that it never changes. Without `reserved`, all special markers are reserved."""

    def __init__(self, tokenizer: Any, reserved: Collection[str] | None = None) -> None:
        self.tokenizer = tokenizer
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._added = {i: token for i, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self.markers = {token.content: i for i, token in self._added.items()}
        named = {*tokenizer.all_special_tokens, *(reserved or ())}
        self.control = {t.content: i for i, t in self._added.items() if t.special or t.content in named}
        self.reserved = {text: i for text, i in self.control.items() if reserved is None or text in reserved}
        self._marker = re.compile(longest_of(self.markers))
        self._control = re.compile(f"({longest_of(self.control)})")
        self._typed = re.compile(longest_of([*self.reserved, _ESCAPE]))
        # The tokenizer itself cuts the text before these, whatever surrounds them, so the pieces encode independently.
        self._split_markers = {
            token.content
            for token in self._added.values()
            if self._backend is not None and not (token.lstrip or token.normalized or token.single_word)
        }
        self._cache: dict[str, list[int]] = {}
        self._cached = 0

    def find_markers(self, text: str) -> list[re.Match[str]]:
        return list(self._marker.finditer(text))

    def find_split_points(self, text: str) -> list[re.Match[str]]:
        """Return the markers before which the text can be cut without changing its ids."""
        return [match for match in self._marker.finditer(text) if match[0] in self._split_markers]

    def fingerprint(self) -> str | None:
        """Return a hash of all that decides the ids of a text, or None if Python code has a say in them."""
        try:
            definition = self.tokenizer.backend_tokenizer.to_str()
        except Exception:  # There is no backend, or it has a custom part. tokenizers raises no narrower class.
            return None
        facts = definition, sorted(self.control), sorted(self.reserved), self._leading
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def escape(self, text: str) -> str:
        if not self._typed.search(text):
            return text
        return self._typed.sub(lambda match: f"{_ESCAPE}{self.control.get(match[0], '')}x", text)

    def verbatim(self, text: str) -> str:
        """Prepare `text` for `encode` so that all its markers become their own ids."""
        return text.replace(_ESCAPE, f"{_ESCAPE}x")

    def encode(self, text: str) -> list[int]:
        """Encode a render and add nothing. Headers, system prompts and earlier turns come from a cache."""
        ids: list[int] = []
        start = 0
        for match in self._marker.finditer(text):
            if match[0] in self._split_markers:
                ids += self._piece(text[start : (start := match.start())])
        return ids + self._piece(text[start:])

    def merges(self, text: str, start: int, place: int) -> bool:
        """Return whether the ids of `text[start:place]` change with the text that follows."""
        end = self._marker.search(text, place)
        while end and end[0] not in self._split_markers:
            end = self._marker.search(text, end.end())
        own = self._piece(text[start:place])
        return self._piece(text[start : end.start() if end else None])[: len(own)] != own

    def has_escapes(self, text: str) -> bool:
        return _ESCAPE in text

    def respell(self, ids: list[int]) -> list[int]:
        """Turn the tokenizer's own `ids` for a text with escapes into those that `encode` would have given."""
        text = self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self._ids(text) != ids:
            raise InputError("A message with images spells a control token, which cannot stay text here. Remove it.")
        return self.encode(text)

    def encode_after(self, prompt: str, prompt_ids: list[int], completion: str) -> list[int]:
        """Return the ids that a model writes for `completion` once it has been given `prompt_ids`."""
        joint = self.encode(prompt + completion)
        if joint[: len(prompt_ids)] == prompt_ids:
            return joint[len(prompt_ids) :]
        # The boundary merged, which sampling cannot do. An anchor absorbs the space that some tokenizers put first.
        for anchor in ("\n", "0"):
            head, ids = self.encode(anchor), self.encode(anchor + completion)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode(completion)

    def encode_plain(self, text: str) -> list[int]:
        """Return the ids of text that no template has seen, in which control-token strings are meant as such."""
        return self.with_leading(self._ids(text))

    def with_leading(self, ids: list[int]) -> list[int]:
        """Put first what the tokenizer puts first, usually BOS or nothing, unless it is there already."""
        return ids if ids[: len(self._leading)] == self._leading else self._leading + ids

    @cached_property
    def _leading(self) -> list[int]:
        encoding = self.tokenizer("a", return_special_tokens_mask=True)
        return list(encoding["input_ids"][: [*encoding["special_tokens_mask"], 0].index(0)])

    def _piece(self, text: str) -> list[int]:
        if (known := self._cache.get(text)) is None:
            if self._cached > _CACHED_CHARACTERS:
                self._cache, self._cached = {}, 0
            self._cached += len(text) + 32
            known = self._cache[text] = self._spell_out(text) if _ESCAPE in text else self._ids(text)
        return known

    def _ids(self, text: str) -> list[int]:
        backend = self._backend
        try:
            if backend is None or backend.truncation or backend.padding or backend.encode_special_tokens:
                return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
            return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids  # which keeps no offsets
        except (TypeError, UnicodeError) as error:
            raise InputError("The text is not valid Unicode. Remove its unpaired surrogates.") from error

    def _spell_out(self, text: str) -> list[int]:
        """Encode text that holds escapes: only the control tokens outside them become ids of their own."""
        pieces = self._control.split(text)  # text, token, text, ...
        pieces[::2] = [_ESCAPED.sub(self._unescape, piece) for piece in pieces[::2]]
        written = [self.control[token] for token in pieces[1::2]]
        if self._backend is None:
            ids = []
            for piece, token in zip(pieces[::2], [*written, None], strict=True):
                ids += self.tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True)
                ids += [] if token is None else [token]
        else:
            literal, real = self._literal
            pieces[1::2] = map(_alias, written)
            ids = [real.get(i, i) for i in literal.encode("".join(pieces), add_special_tokens=False).ids]
        control, unknown = set(self.control.values()), self.tokenizer.unk_token_id
        if [i for i in ids if i in control and i != unknown] != [i for i in written if i != unknown]:
            raise InputError("A message spells a control token that this tokenizer cannot encode as text. Remove it.")
        return ids

    def _unescape(self, match: re.Match[str]) -> str:
        return self._added[int(match[1])].content if match[1] else _ESCAPE

    @cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy of the tokenizer that knows control tokens only by an alias, and the real id of each alias."""
        literal = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        literal.no_truncation()
        literal.no_padding()
        literal.add_special_tokens(list(self.control))
        literal.encode_special_tokens = True
        tokens = {i: self._added[i] for i in self.control.values()}
        literal.add_tokens(
            [AddedToken(_alias(i), lstrip=t.lstrip, rstrip=t.rstrip, normalized=False) for i, t in tokens.items()]
        )
        aliases = {token.content: i for i, token in literal.get_added_tokens_decoder().items()}
        return literal, {aliases[_alias(i)]: i for i in tokens}

    def __getstate__(self) -> dict[str, Any]:
        # A pickled backend forgets `encode_special_tokens`, so each process makes its own literal copy.
        return {key: value for key, value in vars(self).items() if key != "_literal"} | {"_cache": {}, "_cached": 0}


def _alias(token: int) -> str:
    return f"\U0010fffd{_ESCAPE}{token}\U0010fffd"


def longest_of(words: Iterable[str]) -> str:
    """Build a pattern for the longest of `words`, as a trie since a vocabulary can have thousands of markers."""
    ordered = sorted(set(words))
    if len(ordered) < 2:
        return re.escape(ordered[0]) if ordered else "(?!)"
    branches = [
        re.escape(first) + longest_of(word[1:] for word in group)
        for first, group in groupby(filter(None, ordered), key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)}){'' if ordered[0] else '?'}"
