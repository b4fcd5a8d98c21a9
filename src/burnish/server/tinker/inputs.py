"""Decodes and checks the text, images and tensors of a request. It fetches nothing that the request does not hold."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from burnish.chat import media as pixels
from burnish.errors import InputError
from burnish.sequence import FloatArray, Media, Prompt
from burnish.server.hosted_model import HostedModel

MAX_IMAGE_BYTES = 2**32  # in one request, once decoded: a file of a hundred bytes can become megabytes
_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
_REFUSED = {
    "dmel": "Audio (DmelChunk) is not supported. Leave it out.",
    "image_asset_pointer": "ImageAssetPointerChunk is not supported, since the server fetches nothing. "
    "Send the image's bytes in an ImageChunk.",
}
MAX_SPARSE_CELLS = 2**25  # in one request, once filled in
_DTYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}


class EncodedImage(NamedTuple):
    data: bytes
    format: str
    expected_tokens: int | None


Chunk = NDArray[Any] | EncodedImage


class PromptReader:
    """Joins chunks into one request's prompts. Its images share a size limit, and a repeat is processed once."""

    def __init__(self, hosted: HostedModel) -> None:
        self._hosted = hosted
        self._images: dict[bytes, Prompt] = {}
        self._image_bytes = 0

    def read(self, chunks: Iterable[Chunk], name: str) -> Prompt:
        hosted, parts, media, length = self._hosted, [], list[Media](), 0
        for chunk in chunks:
            if isinstance(chunk, EncodedImage):
                part = self._image(chunk)
            else:
                part = Prompt(checked_ids(chunk, hosted.vocab_size, name))
            parts.append(part.tokens)
            media += [placed.moved(length) for placed in part.media]
            if (length := length + len(part.tokens)) > hosted.max_length:
                raise InputError(
                    f"{name} is too long: it has at least {length} tokens, and this server's limit is "
                    f"{hosted.max_length}. Shorten it."
                )
        if not length:
            raise InputError(f"{name} is empty. Give it at least one token.")
        return Prompt(np.concatenate(parts), tuple(media))

    def _image(self, encoded: EncodedImage) -> Prompt:
        if encoded.format not in _SIGNATURES or not encoded.data.startswith(_SIGNATURES[encoded.format]):
            raise InputError("An image is not of the format that its chunk names. Send a png or a jpeg, and say which.")
        if (placed := self._images.get(encoded.data)) is None:
            try:
                image = pixels.as_image(encoded.data)
            except InputError as error:
                raise InputError(f"In an ImageChunk, {error}") from error
            placed = self._images[encoded.data] = self._hosted.chat.image_prompt(image)
            processed = sum(array.nbytes for media in placed.media for array in media.inputs.values())
            self._image_bytes += max(processed, 3 * image.width * image.height)
            if self._image_bytes > MAX_IMAGE_BYTES:
                raise InputError(
                    f"The request's images take more than {MAX_IMAGE_BYTES >> 20} MiB once decoded. "
                    "Send fewer at a time."
                )
        if encoded.expected_tokens not in (None, len(placed.tokens)):
            raise InputError(
                f"An image has expected_tokens={encoded.expected_tokens}, but the model's processor makes "
                f"{len(placed.tokens)} tokens of it."
            )
        return placed


class TensorReader:
    """Decodes and checks one request's tensors. Those that are sparse share one size limit."""

    def __init__(self) -> None:
        self._cells = 0

    def read(self, tensor: pb.Tensor, name: str) -> NDArray[Any]:
        if tensor.dtype not in _DTYPES:
            raise InputError(f"{name} must be float32 or int64.")
        dtype, shape = _DTYPES[tensor.dtype], tuple(tensor.shape)
        if len(shape) > 2 or min(shape, default=1) < 1:
            raise InputError(f"{name} has the shape {list(shape[:8])}. Give it one or two axes, neither empty.")
        if tensor.HasField("sparse_csr"):
            array = self._filled(tensor.sparse_csr, dtype, shape, name)
        else:
            array = read_numbers(tensor.dense, dtype, name)
            if shape and math.prod(shape) != len(array):
                raise InputError(f"{name} has the shape {list(shape)}, but holds {len(array)} numbers.")
            array = array.reshape(shape or -1)
        if not np.isfinite(array).all():
            raise InputError(f"{name} holds {array[~np.isfinite(array)][0]}. Give finite numbers.")
        return array

    def _filled(self, sparse: pb.SparseCsr, dtype: str, shape: tuple[int, ...], name: str) -> NDArray[Any]:
        self._cells += math.prod(shape)
        if self._cells > MAX_SPARSE_CELLS:
            raise InputError(
                f"{name} has the shape {list(shape)}, which takes the request's sparse tensors past "
                f"{MAX_SPARSE_CELLS:,} cells. Send fewer datums at a time, or fewer targets for each position."
            )
        values = read_numbers(sparse.values, dtype, name)
        starts, columns = read_numbers(sparse.crow_indices, "<i8", name), read_numbers(sparse.col_indices, "<i8", name)
        rows = sparse_rows(starts, columns, len(values), shape, name)
        array = np.zeros(shape, dtype)
        np.add.at(array, (rows, columns), values)
        return array


def from_proto(chunk: pb.Chunk) -> Chunk:
    if chunk.HasField("encoded_text"):
        return read_numbers(chunk.encoded_text.tokens, "<i4", "A text chunk")
    if chunk.HasField("image"):
        image = chunk.image
        return EncodedImage(
            image.data, image.format, image.expected_tokens if image.HasField("expected_tokens") else None
        )
    raise _refusal(next((field.name for field, _ in chunk.ListFields()), ""))


def from_json(chunk: types.ModelInputChunk) -> Chunk:
    if isinstance(chunk, types.EncodedTextChunk):
        return np.array(chunk.tokens, dtype=object)  # JSON's integers have no bound
    if isinstance(chunk, types.ImageChunk):
        return EncodedImage(chunk.data, chunk.format, chunk.expected_tokens)
    raise _refusal(chunk.type)


def checked_ids(ids: NDArray[Any], vocab_size: int, name: str) -> NDArray[np.int64]:
    if len(wrong := ids[(ids < 0) | (ids >= vocab_size)]):
        raise InputError(
            f"{name} holds the token id {wrong[0]}, which is out of range: the model's ids go from 0 to "
            f"{vocab_size - 1}. Use the model's own tokenizer."
        )
    return ids.astype(np.int64)


def read_numbers(data: bytes, dtype: str, name: str) -> NDArray[Any]:
    if len(data) % np.dtype(dtype).itemsize:
        raise InputError(f"{name} ends in the middle of a number.")
    return np.frombuffer(data, dtype)


def sparse_rows(
    starts: NDArray[Any], columns: NDArray[Any], num_values: int, shape: tuple[int, ...], name: str
) -> NDArray[np.int64]:
    """Check the indices of a CSR tensor, and return the row of each value."""
    if not (
        len(shape) == 2
        and len(starts) == shape[0] + 1
        and starts[0] == 0
        and starts[-1] == num_values == len(columns)
        and (starts[:-1] <= starts[1:]).all()
        and ((columns >= 0) & (columns < shape[1])).all()
    ):
        raise InputError(f"{name} is sparse, but its indices do not fit its shape {list(shape)} or its values.")
    return np.repeat(np.arange(shape[0]), np.diff(starts).astype(np.int64))


def float_bytes(array: FloatArray) -> bytes:
    return np.asarray(array, dtype="<f4").tobytes()


def _refusal(kind: str) -> InputError:
    return InputError(_REFUSED.get(kind, "A chunk is neither text nor an image."))
