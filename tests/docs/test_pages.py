"""Every block of Python and every command in the README, the tutorial and the guides runs."""

from pathlib import Path

import pytest
from docs.listed import NOT_RUN, SLOW, is_run, slow_check
from docs.manual import PAGES, Step, steps


@pytest.mark.parametrize("page", PAGES)
def test_a_reader_can_follow_the_page(page, reader):
    for step in steps(page):
        if is_run(step) and not slow_check(step):
            reader.take(step)


@pytest.mark.parametrize("page", PAGES)
def test_a_file_that_is_shown_is_used(page):
    found = steps(page)
    for index, step in enumerate(found):
        assert step.kind != "file" or any(step.filename in later.text for later in found[index + 1 :]), step


def test_whatever_is_listed_is_in_the_manual():
    for command in NOT_RUN:
        assert any(step.text.startswith(command) for page in PAGES for step in steps(page)), command
    for check, pages in SLOW.items():
        assert Path(__file__).with_name(check).is_file()
        for page, pieces in pages.items():
            for piece in pieces:
                assert any(piece in step.text for step in steps(page)), (page, piece)


@pytest.mark.parametrize(
    ("kind", "text"), [("sh", "ls"), ("sh", "burnish sft --no_such_flag"), ("pycon", ">>> 1 + 1\n3\n")]
)
def test_an_unlisted_command_or_a_wrong_step_fails(kind, text, reader):
    with pytest.raises(AssertionError, match="line 7"):
        reader.take(Step("page.md", 7, kind, text))
