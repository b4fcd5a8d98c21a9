"""Opens the images and videos that a row names: files beside the data, and URLs if the user allows it."""

import hashlib
import io
import shutil
import tempfile
import time
import urllib.request
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from http.client import HTTPException
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from burnish.chat import media
from burnish.errors import InputError
from burnish.runtime.files import replacing

MAX_DOWNLOAD_BYTES = 100_000_000
TIMEOUT_SECONDS = 30


class Spool:
    """A temporary folder that forked workers share, for downloads and for videos that a decoder wants as files."""

    def __init__(self) -> None:
        self._name = f"burnish-{uuid.uuid4().hex}"
        weakref.finalize(self, _remove, self._name)

    def file(self, key: bytes, content: Callable[[], bytes]) -> Path:
        """Return the file for `key`, which is written only once."""
        path = Path(tempfile.gettempdir(), self._name, hashlib.sha256(key).hexdigest())
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(content())
        return path


@dataclass
class MediaLoader:
    """Opens a row's images and videos, and counts them."""

    folder: Path = Path()  # what paths are relative to
    fetch_urls: bool = False
    spool: Spool = field(default_factory=Spool)
    num_opened: int = 0

    def open(self, kind: str, source: Any) -> Any:
        """Return an image as a PIL image, and a video as a list of those or as the `Path` of its file."""
        self.num_opened += 1
        return self._image(source) if kind == "image" else self._video(source)

    def _image(self, source: Any) -> Image.Image:
        if isinstance(source, Mapping):  # `datasets` leaves the conversion to RGB to the processor
            stored = source.get("bytes")
            return media.upright(io.BytesIO(stored)) if isinstance(stored, bytes) else self._read(source.get("path"))
        return self._read(source).convert("RGB") if _is_location(source) else media.as_image(source)

    def _video(self, source: Any) -> Path | list[Image.Image]:
        if isinstance(source, Mapping):
            source = source.get("bytes") or source.get("path")
        if _is_location(source):
            return self._locate(source)
        if isinstance(source, str | bytes):
            content = media.from_data_url(source) if isinstance(source, str) else source
            return self.spool.file(content, lambda: content)
        return media.as_frames(list(map(self._image, source)) if isinstance(source, list | tuple) else source)

    def _read(self, location: Any) -> Image.Image:
        path = self._locate(location)
        try:
            return media.upright(path)
        except InputError as error:
            raise InputError(f"{_shown(location)}: {error}") from None

    def _locate(self, location: Any) -> Path:
        if not isinstance(location, str | PathLike):
            raise InputError('an image or video given as an object needs its "bytes" or its "path".')
        if _is_url(location):
            if not self.fetch_urls:
                raise InputError(f"{_shown(location)} is a URL. Set fetch_urls=True to download it, or give a file.")
            return self.spool.file(str(location).encode(), lambda: _download(str(location)))
        path = self.folder / location
        try:
            if path.is_file():
                return path
        except OSError:  # the name is too long, or a folder is closed
            pass
        raise InputError(f"there is no file {_shown(path.absolute())}. Correct the path or remove the row.")


def _is_location(source: Any) -> bool:
    return isinstance(source, PathLike) or (isinstance(source, str) and not source.startswith("data:"))


def _is_url(location: Any) -> bool:
    return isinstance(location, str) and location[:8].lower().startswith(("http://", "https://"))


def _shown(location: Any) -> str:
    """Quote a location without the password or signature that a URL may carry."""
    if _is_url(location):
        scheme, _, rest = location.partition("?")[0].partition("://")
        host, slash, path = rest.partition("/")
        location = f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
    return f"{str(location)!r:.200}"


def _download(url: str) -> bytes:
    content, deadline = bytearray(), time.monotonic() + TIMEOUT_SECONDS
    try:
        if urlsplit(url).username is not None:
            raise ValueError("a URL with a user name is not supported")
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            while piece := response.read1(1 << 20):
                content += piece
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"it is larger than the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
                if time.monotonic() > deadline:
                    raise TimeoutError("timed out")
    except (OSError, ValueError, HTTPException) as error:
        reason = "the URL or the reply is malformed" if isinstance(error, HTTPException) else error
        raise InputError(f"cannot fetch {_shown(url)}: {reason}. Give a file, or remove the row.") from None
    return bytes(content)


def _remove(name: str) -> None:
    if tempfile.tempdir is not None:
        shutil.rmtree(Path(tempfile.tempdir, name), ignore_errors=True)
