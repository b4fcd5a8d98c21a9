"""The steps of the manual that `make test` does not take. Each is named by a piece of its text."""

# These cannot run in a test. The reason names what covers them.
NOT_RUN = {
    "pip install": "It changes the environment. `make test-install` covers the package, and other targets its extras.",
    "make demo": "It trains a real model for minutes, and is its own check.",
    "make test": "It runs this test.",
}

# These need further processes or another environment. By the file in this folder that takes them, then by page.
SLOW = {}


def is_run(step):
    return not (step.kind == "sh" and step.text.startswith(tuple(NOT_RUN)))


def slow_check(step):
    """The file that takes this step, or None if `make test` does."""
    for check, pages in SLOW.items():
        if step.kind != "file" and any(piece in step.text for piece in pages.get(step.page, ())):
            return check
    return None
