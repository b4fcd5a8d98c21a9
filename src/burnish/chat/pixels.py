"""Decodes images and frames that are in memory. It opens no path and no URL, since a model may have chosen those."""

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from burnish.errors import InputError, first_line

MAX_PIXELS = 8192 * 8192
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to a program.
_TOO_LARGE = f"the limit of {MAX_PIXELS:,} pixels. Shrink it or remove it."


def as_image(source: Any) -> Image.Image:
    """An object stays as it is. An encoded image is turned upright and made RGB, as transformers loads a file."""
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
    """From an array [T, H, W, C] or [T, C, H, W], or a list of images."""
    if not (isinstance(source, list | tuple) or np.ndim(source) == 4) or not len(source):
        raise InputError("a video must be a list of one or more frames, or an array of frames with four axes.")
    frames = list(map(as_image, source))
    if len({frame.size for frame in frames}) > 1:
        raise InputError("the frames of a video differ in size. Resize them to one.")
    return frames


def upright(file: Path | io.BytesIO) -> Image.Image:
    """The image in a file, turned as its EXIF orientation says."""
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
    """Arrow and JSON hold an array as nested lists."""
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
    """Opening reads only the header, so the size is known before any memory is taken."""
    if image.width * image.height > MAX_PIXELS:
        raise InputError(f"the image is {image.width} by {image.height}, past {_TOO_LARGE}")
    try:
        image.load()
    except Exception as error:
        raise _damaged(error) from error
    return image


def _damaged(error: Exception) -> InputError:
    return InputError(f"the image cannot be read: {first_line(error)} Replace it or remove it.")
