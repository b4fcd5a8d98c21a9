"""The steps of the manual that `make test` does not take. Each is named by a piece of its text."""

# These cannot run in a test. The reason names what covers them.
NOT_RUN = {
    "pip install": "It changes the environment. `make test-install` covers the package, and other targets its extras.",
    "make demo": "It trains a real model for minutes, and is its own check.",
    "make test": "It runs this test.",
}

# These need further processes or another environment. By the file in this folder that takes them, then by page.
SLOW = {
    "check_hub.py": {"docs/guides/checkpoints.md": ["--push_to_hub"]},
    "check_megatron.py": {"docs/guides/scaling.md": ["--learner_backend megatron"]},
    "check_scaling.py": {"docs/guides/scaling.md": ["--num_processes", "torchrun", "--load_in_4bit"]},
    "check_serving.py": {"docs/guides/serving.md": ["burnish serve", "tinker", "TINKER"]},
    "check_vllm.py": {"docs/guides/vllm.md": ["vllm serve", "--use_vllm"]},
}


def is_run(step):
    return not (step.kind == "sh" and step.text.startswith(tuple(NOT_RUN)))


def slow_check(step):
    """The file that takes this step, or None if `make test` does."""
    for check, pages in SLOW.items():
        if step.kind != "file" and any(piece in step.text for piece in pages.get(step.page, ())):
            return check
    return None
