"""Every relative link in the project's Markdown leads to a file, and to a heading if it names one."""

import re
from functools import cache
from itertools import pairwise
from urllib.parse import unquote, urlsplit

import pytest
from docs.manual import ROOT, parse

MARKDOWN = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def links(page):
    for block in parse(page):
        for token in block.children or ():
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href") or token.attrs["src"]


@cache
def anchors(page):
    """The anchors that GitHub gives the page's headings. A repeated one gets a number."""
    blocks, found = parse(page), set()
    for opening, inline in pairwise(blocks):
        if opening.type == "heading_open":
            text = "".join(token.content for token in inline.children)
            anchor = first = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
            number = 0
            while anchor in found:
                number += 1
                anchor = f"{first}-{number}"
            found.add(anchor)
    return found


def is_broken(page, link):
    url = urlsplit(link)
    if url.scheme:
        return False
    target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
    return not target.exists() or bool(url.fragment and unquote(url.fragment) not in anchors(target))


@pytest.mark.parametrize("page", MARKDOWN)
def test_every_link_resolves(page):
    assert [link for link in links(page) if is_broken(page, link)] == []


def test_a_missing_file_or_heading_is_found():
    assert not is_broken("README.md", "docs/start/concepts.md#layout")
    assert is_broken("README.md", "docs/start/concepts.md#no-such-heading")
    assert is_broken("README.md", "docs/no-such-page.md")


def test_the_readme_lists_every_page():
    assert {page for page in MARKDOWN if page != "README.md"} <= set(links("README.md"))
