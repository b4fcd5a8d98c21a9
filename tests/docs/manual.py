"""Reads the code blocks of the manual's pages, and follows a page as a reader would, on tiny models.

A block's language says what is done with it:

- `python` is run, in a namespace that the page's blocks share.
- `pycon` is run in that namespace too, and must print what it shows.
- `sh` is split into commands. Each is run, unless `listed.py` says why not.
- A block with `title="name"` is written to the file of that name.
- `text` shows output or a formula, and is left alone. Any other block is an error.
"""

import doctest
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from chat.corpus import byte_tokenizer
from markdown_it import MarkdownIt
from pictured import save_seeing, small_processor
from tiny import BASE, INST, VLM, tiny_model

from burnish.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "docs/start/*.md", "docs/guides/*.md", "docs/reference/library.md")
    for path in sorted(ROOT.glob(pattern))
]
CHAT_MODELS = (INST, "HuggingFaceTB/SmolLM2-360M-Instruct", "Qwen/Qwen3-8B")
MAX_STEPS = 2


@dataclass(frozen=True)
class Step:
    """One thing that a reader does: write a file, run a block of Python, or type a command."""

    page: str
    line: int
    kind: str  # "file", "python", "pycon" or "sh"
    text: str
    filename: str = ""

    def __str__(self):
        return f"{self.page}, line {self.line}"


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def steps(page):
    found = []
    for block in parse(page):
        if block.type not in ("fence", "code_block") or block.info == "text":
            continue
        line = block.map[0] + 2
        if title := re.fullmatch(r'\w+ title="(.+)"', block.info):
            found.append(Step(page, line, "file", block.content, title[1]))
        elif block.info == "sh":
            for command in re.finditer(r"^[^#\s](?:\\\n|.)*", block.content, re.MULTILINE):
                text = re.sub(r"\s*\\\n\s*", " ", command[0])
                found.append(Step(page, line + block.content.count("\n", 0, command.start()), "sh", text))
        else:
            assert block.info in ("python", "pycon"), f"{page}, line {line}: no test can run a {block.info!r} block."
            found.append(Step(page, line, block.info, block.content))
    return found


def save_models(folder):
    """Save a tiny model under each hub name that the manual uses. A folder of such a name is found before the hub."""
    template = transformers.AutoTokenizer.from_pretrained(INST).chat_template
    for seed, name in enumerate((BASE, *CHAT_MODELS)):
        markers = ["<|im_start|>", "<|im_end|>"]
        tokenizer = byte_tokenizer(None if name == BASE else template, special=markers, eos_token=markers[1])
        options = {"initializer_range": 0.02, "max_position_embeddings": 8192, "tie_word_embeddings": False}
        model = tiny_model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, seed=seed, **options)
        with torch.no_grad():  # A feature that every token has makes the stop likely, so that samples are short.
            model.get_input_embeddings().weight[:, 0] = 1
            model.get_output_embeddings().weight[tokenizer.eos_token_id, 0] = 0.6
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    save_seeing(folder / VLM, small_processor())
    return folder


class Reader:
    """Takes the steps of one page, in the present folder."""

    def __init__(self):
        self.namespace = {"__name__": "__main__"}

    def take(self, step):
        """Take a step in this process, which saves the seconds that importing torch takes."""
        print(f"--- {step}")
        if step.kind == "file":
            Path(step.filename).write_text(step.text, encoding="utf-8")
        elif step.kind == "python":
            exec(compile("\n" * (step.line - 1) + step.text, ROOT / step.page, "exec"), self.namespace)
        elif step.kind == "pycon":
            test = doctest.DocTestParser().get_doctest(step.text, {}, str(step), step.page, step.line - 1)
            test.globs = self.namespace
            result = doctest.DocTestRunner(verbose=False).run(test, clear_globs=False)
            assert result.attempted and not result.failed, step
        else:
            self._type(step)

    def _type(self, step, words=None):
        match words or shlex.split(step.text, comments=True):
            case ["burnish", *arguments]:
                assert main(arguments) == 0, step
            case ["echo", text, "|", *command]:
                with patch("sys.stdin", io.StringIO(f"{text}\n")):
                    self._type(step, command)
            case ["python", script, *arguments]:
                with patch("sys.argv", [script, *arguments]):
                    runpy.run_path(script, run_name="__main__")
            case ["export", *assignments]:
                os.environ.update(assignment.split("=", 1) for assignment in assignments)
            case _:
                raise AssertionError(f"{step}: no test runs `{step.text}`. List it in tests/docs/listed.py.")

    def shell(self, command):
        """Run a command in a real shell. Its training is not cut short."""
        subprocess.run(["bash", "-c", command], check=True, timeout=900)


@contextmanager
def reading(folder, models):
    """A `Reader` in `folder`, which gets the models and `examples/`. The hub is off, and training stops early."""
    shutil.copytree(models, folder, dirs_exist_ok=True, copy_function=os.link)
    shutil.copytree(ROOT / "examples", folder / "examples")
    usual = transformers.DefaultFlowCallback.on_step_end

    def on_step_end(self, args, state, control, **others):
        control = usual(self, args, state, control, **others)
        if state.global_step >= MAX_STEPS:
            control.should_training_stop = True
            control.should_save |= args.save_strategy != "no"
        return control

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(patch.dict(os.environ, PATH=path, HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo"))
        stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(patch("sys.path", [str(folder), *sys.path]))
        stack.enter_context(patch.object(transformers.DefaultFlowCallback, "on_step_end", on_step_end))
        stack.callback(_forget_modules, folder)
        yield Reader()


def _forget_modules(folder):
    """Another page may have a file of the same name."""
    for name, module in list(sys.modules.items()):
        if (getattr(module, "__dict__", {}).get("__file__") or "").startswith(str(folder)):
            del sys.modules[name]
