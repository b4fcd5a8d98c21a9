"""Decodes images, has a processor expand their placeholders in a render, and pairs the ids with their pixels."""

import base64
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps
from tokenizers import AddedToken

from burnish.chat import probes
from burnish.chat.dialect import Renderer, shows
from burnish.chat.messages import KINDS, Message, Tools, Visual
from burnish.chat.vocabulary import VISUAL, Vocabulary
from burnish.errors import InputError, PixelsError, first_line
from burnish.sequence import Media, Prompt

MAX_PIXELS = 8192 * 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to a program.
_TOO_LARGE = f"the limit of {MAX_PIXELS:,} pixels. Shrink it or remove it."


class ServedTokens(NamedTuple):
    """Token ids as a model is served them, with the media that their placeholders stand for."""

    ids: list[int]
    media: tuple[Media, ...] = ()
    media_ids: frozenset[int] = frozenset()  # the markers that stand for media or frame them

    def then(self, more: "ServedTokens") -> "ServedTokens":
        media = (*self.media, *(media.moved(len(self.ids)) for media in more.media))
        return ServedTokens(self.ids + more.ids, media, self.media_ids | more.media_ids)

    def after(self, count: int) -> "ServedTokens":
        """Drop the first `count` ids, which hold no media."""
        return ServedTokens(self.ids[count:], tuple(media.moved(-count) for media in self.media), self.media_ids)

    def as_prompt(self) -> Prompt:
        return Prompt(np.asarray(self.ids, dtype=np.int64), self.media)


class MediaExpander:
    """Expands the placeholders of images and videos with `processor`. With None, it refuses all media."""

    def __init__(self, processor: Any, render: Renderer, vocabulary: Vocabulary) -> None:
        self.processor = processor
        self._placeholders: dict[str, str] = {}  # by kind, what the template writes once for each
        self.markers: set[str] = set()  # those, and what the template writes around them
        self._made: dict[Any, ServedTokens] = {}  # the segments of the last render
        for kind in KINDS:
            if getattr(processor, f"{kind}_processor", None) is not None:
                self._find_placeholder(kind, render, vocabulary)

    def media_tokens(self, vocabulary: Vocabulary) -> set[str]:
        """Return the placeholders, and the markers that the processor keeps at hand to expand them with."""
        kept = vars(self.processor) if self.processor is not None else {}
        texts = [str(v) for name, v in kept.items() if name != "chat_template" and isinstance(v, str | AddedToken)]
        return {match[0] for text in (*self.markers, *texts) for match in vocabulary.find_markers(text)}

    def check(self, render: Renderer, messages: list[Message], tools: Tools) -> None:
        """Refuse media that the processor or the template would ignore, or pair with the wrong placeholder."""
        for kind in {visual.kind for message in messages for visual in message.visuals}:
            if self.processor is None:
                raise InputError(
                    f"A message has {kind}s, which a tokenizer cannot serve. Use a vision-language model, and give "
                    "its processor as processing_class or leave that out."
                )
            if getattr(self.processor, f"{kind}_processor", None) is None:
                remedy = "Give the frames as images, or use" if kind == "video" else "Use"
                name = type(self.processor).__name__
                raise InputError(f"A message has {kind}s, which {name} does not support. {remedy} a model that does.")
            if kind not in self._placeholders:
                raise InputError(f"The chat template writes no placeholder for {kind}s. Set chat_template_path.")
        marks = {i: probes.sentinel("text", i) for i, m in enumerate(messages) if m.visuals and m.role == "tool"}
        if len(marks) > 1:
            probe = [replace(m, content=marks[i], visuals=()) if i in marks else m for i, m in enumerate(messages)]
            places = list(map(render(probe, tools).find, marks.values()))
            if places != sorted(places):
                raise InputError("The chat template reorders tool results that have images. Give them in call order.")

    def expand(
        self, vocabulary: Vocabulary, text: str, visuals: list[Visual], apart: Collection[int] = ()
    ) -> ServedTokens:
        """Encode a render that shows `visuals`. They share one `Media`, but a new one starts at each of `apart`."""
        places = self._places(text, visuals)
        split_points = [
            0,
            *(point.start() for point in vocabulary.find_split_points(text) if point[0] not in self.markers),
            len(text),
        ]
        segments: list[tuple[int, int, list[Visual]]] = []
        for number, (place, visual) in enumerate(zip(places, visuals, strict=True)):
            start, stop = max(s for s in split_points if s <= place), min(s for s in split_points if s > place)
            shown: list[Visual] = []
            if segments and (number not in apart or start < segments[-1][1]):
                start, _, shown = segments.pop()
            segments.append((start, stop, [*shown, visual]))
        served, done, made, settings = ServedTokens([]), 0, {}, repr(self.processor.to_dict())
        for start, stop, shown in segments:
            given = [(visual.kind, _decoded(visual)) for visual in shown]
            key = (settings, text[start:stop], *(_digest(value) for _, value in given))
            made[key] = self._made.get(key) or self._process(vocabulary, text[start:stop], given)
            served, done = served.then(ServedTokens(vocabulary.encode(text[done:start]))).then(made[key]), stop
        self._made = made
        return served.then(ServedTokens(vocabulary.encode(text[done:])))

    def expand_image(self, vocabulary: Vocabulary, image: Any) -> ServedTokens:
        """Return what the processor makes of one placeholder, without the text that a template puts around it."""
        if "image" not in self._placeholders:
            raise InputError("This model cannot see images. Use a vision-language model.")
        return self._process(vocabulary, self._placeholders["image"], [("image", image)])

    def _find_placeholder(self, kind: str, render: Renderer, vocabulary: Vocabulary) -> None:
        before, after = probes.sentinel("text", 0), probes.sentinel("text", 1)
        with suppress(InputError):
            plain = render([Message("user", before + after)])
            shown = render([Message("user", before + VISUAL + after, visuals=(Visual(kind, None),))])
            candidates = [str(getattr(self.processor, f"{kind}_token", "") or "")]
            candidates += [marker[0] for marker in vocabulary.find_markers(shown)]
            added = [text for text in candidates if text not in plain and shown.count(text) == 1]
            if added and shows(shown, before, after):
                self._placeholders[kind] = added[0]
                self.markers.update(added)

    def _places(self, text: str, visuals: list[Visual]) -> list[int]:
        kinds = {placeholder: kind for kind, placeholder in self._placeholders.items()}
        found = list(re.finditer("|".join(map(re.escape, kinds)), text))
        if [match[0] for match in found] != [self._placeholders[visual.kind] for visual in visuals]:
            fault = f"writes {len(found)} placeholders for" if len(found) != len(visuals) else "reorders"
            raise InputError(
                f"The chat template {fault} {len(visuals)} images or videos: {probes.excerpt(text)}. "
                "Move them to a user message, or set chat_template_path to a template that renders them."
            )
        return [match.start() for match in found]

    def _process(self, vocabulary: Vocabulary, text: str, given: list[tuple[str, Any]]) -> ServedTokens:
        batches = {f"{kind}s": [[value for its, value in given if its == kind]] for kind, _ in given}
        try:
            output = self.processor(text=[text], **batches, add_special_tokens=False, return_tensors="pt")
        except Exception as error:  # such as an image too thin to resize, or a video that has no decoder
            raise PixelsError(f"The processor fails on the images or videos: {first_line(error)}") from error
        arrays = {name: np.asarray(value) for name, value in output.items() if name != "attention_mask"}
        (raw,) = arrays.pop("input_ids")
        types = {name: arrays.pop(name)[0] for name in list(arrays) if name.endswith("token_type_ids")}
        for name, array in arrays.items():
            if array.shape[:2] == (1, len(raw)) and not name.startswith(("pixel", *KINDS)):
                raise InputError(f"The processor gives {name} for each token, which burnish cannot pass to a model.")
        written = {vocabulary.markers[m[0]] for m in vocabulary.find_markers(text) if m[0] not in self.markers}
        media_ids = frozenset(set(vocabulary.markers.values()).intersection(raw.tolist()) - written)
        ids = np.array(vocabulary.respell(raw.tolist()) if vocabulary.has_escapes(text) else raw)
        if not len(places := np.flatnonzero(np.isin(ids, list(media_ids)))):
            raise InputError("The processor gives the images no tokens of their own, which burnish needs.")
        start, stop = int(places[0]), int(places[-1]) + 1
        token_inputs = {
            name: _aligned(values, raw, ids, media_ids)[start:stop] for name, values in types.items() if values.any()
        }
        key = _hash(*(part for name, array in arrays.items() for part in ((name, array.shape), array)))
        return ServedTokens(ids.tolist(), (Media(start, stop, key, arrays, token_inputs),), media_ids)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": {}}


def as_image(source: Any) -> Image.Image:
    """Decode an image. Bytes are turned upright and made RGB, as transformers loads a file, and an object is kept."""
    if isinstance(source, str) and source.startswith("data:"):
        source = from_data_url(source)
    if isinstance(source, bytes | bytearray):
        return upright(io.BytesIO(source)).convert("RGB")
    if is_array(source):
        source = _from_array(source)
    if not isinstance(source, Image.Image):
        kind = type(source).__name__
        raise InputError(f"an image must be a PIL image, an array, bytes or a data URL, not a {kind}.")
    return _loaded(source)


def as_frames(source: Any) -> list[Image.Image]:
    """Decode a video's frames from an array [T, H, W, C] or [T, C, H, W], or from a list of images."""
    if not (isinstance(source, list | tuple) or np.ndim(source) == 4) or not len(source):
        raise InputError("a video must be a list of one or more frames, or an array of frames with four axes.")
    frames = list(map(as_image, source))
    if len({frame.size for frame in frames}) > 1:
        raise InputError("the frames of a video differ in size. Resize them to one.")
    return frames


def upright(file: Path | io.BytesIO) -> Image.Image:
    """Return the image in a file, turned as its EXIF orientation says."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            return ImageOps.exif_transpose(_loaded(image))
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"the image is far past {_TOO_LARGE}") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"the image is damaged, or none of {', '.join(_FORMATS)}. Replace it or remove it.") from None
    except Exception as error:  # Each decoder has exceptions of its own.
        raise _damaged(error) from error


def from_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.endswith(";base64"):
            return base64.b64decode(payload)
    except ValueError:
        pass
    raise InputError("a data URL must be of the form data:image/png;base64,... and hold valid base64.")


def is_array(value: Any) -> bool:
    """Return whether `value` is an array of pixels, which Arrow and JSON hold as nested lists."""
    while isinstance(value, list) and value:
        if isinstance(value := value[0], int | float):
            return True
        if not isinstance(value, list):
            return False
    return hasattr(value, "__array__")


def _from_array(source: Any) -> Image.Image:
    try:
        array = np.asarray(source)
    except ValueError:  # lists of unequal lengths
        array = np.zeros(0)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    has_shape = array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))
    if not has_shape or array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() <= 255:
        raise InputError("an array of pixels must be [H, W], [H, W, C] or [C, H, W], of integers from 0 to 255.")
    return Image.fromarray((array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8))


def _loaded(image: Image.Image) -> Image.Image:
    """Load the pixels unless there are too many. Opening reads only the header, so no memory is taken before."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"the image is {image.width} by {image.height}, past {_TOO_LARGE}")
    try:
        image.load()
    except Exception as error:
        raise _damaged(error) from error
    return image


def _damaged(error: Exception) -> InputError:
    return InputError(f"the image cannot be read: {first_line(error)} Replace it or remove it.")


def _aligned(values: np.ndarray, raw: np.ndarray, ids: np.ndarray, media_ids: frozenset[int]) -> np.ndarray:
    """Move `values`, one for each of `raw`, to `ids`, which differ from those only in how users' text is spelt."""
    if np.array_equal(raw, ids):
        return values
    moved = np.zeros_like(ids)
    moved[np.isin(ids, list(media_ids))] = values[np.isin(raw, list(media_ids))]
    return moved


def _decoded(visual: Visual) -> Any:
    try:
        if visual.kind == "image":
            return as_image(visual.source)
        if isinstance(visual.source, Path):  # The processor picks the frames, and reads their times.
            return str(visual.source.absolute())
        return np.stack([np.asarray(frame.convert("RGB")) for frame in as_frames(visual.source)])
    except InputError as error:
        raise PixelsError(str(error)) from error


def _digest(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(OSError):
            status = Path(value).stat()
            return value, status.st_size, status.st_ctime_ns
        return value
    if isinstance(value, np.ndarray):
        return _hash(value.shape, value)
    return _hash((value.mode, value.size, value.getpalette(), value.info.get("transparency")), value.tobytes())


def _hash(*parts: Any) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        data = part.tobytes() if isinstance(part, np.ndarray) else part
        state.update(data if isinstance(data, bytes) else repr(data).encode())
    return state.hexdigest()
