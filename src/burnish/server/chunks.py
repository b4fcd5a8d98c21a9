"""Joins the chunks of a model input into a `Prompt`. It reads only what the request holds, and fetches nothing."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from burnish.chat import media as pixels
from burnish.errors import InputError
from burnish.sequence import Media, Prompt
from burnish.server.tensors import numbers
from burnish.server.workshop import Workshop

MAX_IMAGE_BYTES = 2**32  # in one request, once decoded: a file of a hundred bytes can become megabytes
_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
_REFUSED = {
    "dmel": "Audio (DmelChunk) is not supported. Leave it out.",
    "image_asset_pointer": "ImageAssetPointerChunk is not supported, since the server fetches nothing. "
    "Send the image's bytes in an ImageChunk.",
}


class Picture(NamedTuple):
    data: bytes
    format: str
    expected_tokens: int | None


Chunk = NDArray[Any] | Picture


def from_proto(chunk: pb.Chunk) -> Chunk:
    if chunk.HasField("encoded_text"):
        return numbers(chunk.encoded_text.tokens, "<i4", "A text chunk")
    if chunk.HasField("image"):
        image = chunk.image
        return Picture(image.data, image.format, image.expected_tokens if image.HasField("expected_tokens") else None)
    raise _refusal(next((field.name for field, _ in chunk.ListFields()), ""))


def from_json(chunk: types.ModelInputChunk) -> Chunk:
    if isinstance(chunk, types.EncodedTextChunk):
        return np.array(chunk.tokens, dtype=object)  # JSON's integers have no bound
    if isinstance(chunk, types.ImageChunk):
        return Picture(chunk.data, chunk.format, chunk.expected_tokens)
    raise _refusal(chunk.type)


def _refusal(kind: str) -> InputError:
    return InputError(_REFUSED.get(kind, "A chunk is neither text nor an image."))


def checked_ids(ids: NDArray[Any], vocab_size: int, name: str) -> NDArray[np.int64]:
    if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(
            f"{name} holds the token id {wrong[0]}, which is out of range: the model's ids go from 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer."
        )
    return ids.astype(np.int64)


class Prompts:
    """The reader for one request, whose images share one allowance. An image that recurs is processed once."""

    def __init__(self, workshop: Workshop) -> None:
        self._workshop = workshop
        self._images: dict[bytes, Prompt] = {}
        self._image_bytes = 0

    def read(self, chunks: Iterable[Chunk], name: str) -> Prompt:
        workshop, parts, media, length = self._workshop, [], list[Media](), 0
        for chunk in chunks:
            if isinstance(chunk, Picture):
                part = self._image(chunk)
            else:
                part = Prompt(checked_ids(chunk, workshop.vocab_size, name))
            parts.append(part.tokens)
            media += [shown.moved(length) for shown in part.media]
            if (length := length + len(part.tokens)) > workshop.max_length:
                raise InputError(
                    f"{name} is too long: it has at least {length} tokens, and this server's limit is "
                    f"{workshop.max_length}. Shorten it."
                )
        if not length:
            raise InputError(f"{name} is empty. Give it at least one token.")
        return Prompt(np.concatenate(parts), tuple(media))

    def _image(self, picture: Picture) -> Prompt:
        if picture.format not in _SIGNATURES or not picture.data.startswith(_SIGNATURES[picture.format]):
            raise InputError("An image is not of the format that its chunk names. Send a png or a jpeg, and say which.")
        if (shown := self._images.get(picture.data)) is None:
            try:
                image = pixels.as_image(picture.data)
            except InputError as error:
                raise InputError(f"In an ImageChunk, {error}") from error
            shown = self._images[picture.data] = self._workshop.chat._image(image)
            processed = sum(array.nbytes for media in shown.media for array in media.inputs.values())
            self._image_bytes += max(processed, 3 * image.width * image.height)
            if self._image_bytes > MAX_IMAGE_BYTES:
                raise InputError(
                    f"The request's images take more than {MAX_IMAGE_BYTES >> 20} MiB once decoded. "
                    "Send fewer at a time."
                )
        if picture.expected_tokens not in (None, len(shown.tokens)):
            raise InputError(
                f"An image has expected_tokens={picture.expected_tokens}, but the model's processor makes "
                f"{len(shown.tokens)} tokens of it."
            )
        return shown
