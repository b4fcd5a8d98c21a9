"""Tracks which pages of the KV cache are in use, and which can be found again by their tokens. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Iterator
from hashlib import blake2b

from burnish.sequence import IntArray

PAGE_SIZE = 16  # tokens
NULL_PAGE = 0  # never handed out: it pads page tables, and takes the writes of idle rows


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class PagePool:
    """Hands out page numbers, and counts the requests that hold each.

    A page that is published can be found by its tokens and all those before them, and shared. It is never written
    again: a request that wants to add to it gets a copy.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit  # the most pages that may exist
        self._holders = [0]  # by page
        self._empty: list[int] = []
        self._evictable = OrderedDict[int, None]()  # published pages that nobody holds, the oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        """How many pages have been handed out so far. They are numbered from 1."""
        return len(self._holders) - 1

    @property
    def num_free(self) -> int:
        return self.limit - self.size + len(self._empty) + len(self._evictable)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def is_shared(self, page: int) -> bool:
        return self._holders[page] > 1

    def is_writable(self, page: int) -> bool:
        return not self.is_shared(page) and page not in self._hash_of

    def allocate(self) -> int:
        """Take an empty page if there is one, else a new one, and only at the limit one that might yet be wanted."""
        if self._empty:
            page = self._empty.pop()
        elif self.size < self.limit:
            page = len(self._holders)
            self._holders.append(0)
        else:
            page, _ = self._evictable.popitem(last=False)
            self._unpublish(page)
        self._holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._evictable.pop(page, None)

    def free(self, pages: list[int], *, keep: bool) -> None:
        """Let go of pages. With `keep`, published ones stay findable until they are needed, the last evicted first."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if keep and page in self._hash_of:
                self._evictable[page] = None
            else:
                self._unpublish(page)
                self._empty.append(page)

    def publish(self, pages: list[int], tokens: IntArray) -> None:
        """Make `pages` findable by the tokens that they start with. The last that those reach may be partly filled."""
        for page, digest in zip(pages, _hashes(tokens), strict=False):
            if digest not in self._by_hash and page not in self._hash_of:
                self._by_hash[digest], self._hash_of[page] = page, digest

    def find(self, tokens: IntArray) -> tuple[list[int], int]:
        """Return the published pages that `tokens` start with, and how many tokens they hold."""
        pages, before = list[int](), b""
        for digest in _hashes(tokens[: len(tokens) - len(tokens) % PAGE_SIZE]):
            if digest not in self._by_hash:
                break
            pages.append(self._by_hash[digest])
            before = digest
        start = len(pages) * PAGE_SIZE
        for stop in range(min(len(tokens), start + PAGE_SIZE - 1), start, -1):
            if (page := self._by_hash.get(_hash(before, tokens[start:stop]))) is not None:
                return [*pages, page], stop
        return pages, start

    def _unpublish(self, page: int) -> None:
        if page in self._hash_of:
            del self._by_hash[self._hash_of.pop(page)]


def _hashes(tokens: IntArray) -> Iterator[bytes]:
    """For each page, a hash of its tokens and of all those before them."""
    digest = b""
    for start in range(0, len(tokens), PAGE_SIZE):
        digest = _hash(digest, tokens[start : start + PAGE_SIZE])
        yield digest


def _hash(before: bytes, tokens: IntArray) -> bytes:
    # Clients of a server share these pages, so the hash is one that nobody can make collide.
    return blake2b(tokens.tobytes(), digest_size=16, salt=before).digest()
