"""The bar: what it shows of each phase, and how it shares a terminal with whatever else is printed."""

import multiprocessing
import sys
import threading
import time
from contextlib import contextmanager

import pytest
from peft import LoraConfig
from tiny import save_lettered

from burnish import GRPOConfig, GRPOTrainer
from burnish.runtime import progress
from burnish.runtime.progress import Progress, counted, phase

ERASE = "\r\x1b[K"


@pytest.fixture
def terminal(capsys, monkeypatch):
    """Makes stderr a terminal of 80 columns. Returns a function that waits until a text has been written to it."""
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.002)
    written = []

    def until(text):
        deadline = time.monotonic() + 20
        while text not in "".join(written):
            assert time.monotonic() < deadline, "".join(written)
            time.sleep(0.002)
            with progress.drawing:
                written.append(capsys.readouterr().err)
        return "".join(written)

    return until


def test_the_bar_follows_the_phases_while_the_work_is_busy(terminal):
    with Progress(show_bar=True), phase("evaluation"):
        for number in counted("evaluation", range(4)):
            with Progress(show_bar=True), phase("sampling", lambda: 0.5):
                terminal(f"{ERASE}{'━' * 3 * number:·<12}  evaluation {25 * number}%, sampling 50%")
    assert terminal("sampling").count("━" * 12) == 0


def test_a_narrow_bar_keeps_the_phase_and_no_other_threads(terminal):
    def in_background():
        with phase("rewards"):
            terminal(f"{ERASE}━━━━━━······  5/10  {'a' * 30}  training")

    with Progress(show_bar=True, usual_phase="training") as bar:
        bar.show(f"5/10  {'a' * 30}  {'b' * 30}", 0.5)
        (thread := threading.Thread(target=in_background)).start()
        thread.join()
    shown = terminal("training")
    assert ("rewards" in shown, "bb" in shown) == (False, False)


def test_the_bar_gives_way_to_printing_and_leaves_nothing(terminal, monkeypatch):
    monkeypatch.setattr(usual := sys.stderr, "isatty", lambda: True)
    with Progress(show_bar=True), phase("loading"):
        terminal("loading")
        print("[bold]half", end="", file=sys.stderr)
        time.sleep(0.05)
        print(" a line", file=sys.stderr)
    print("after", file=sys.stderr)
    assert terminal("after").endswith(f"loading{ERASE}[bold]half a line\n{ERASE}loading{ERASE}after\n")
    assert sys.stderr is usual


def test_a_forked_process_can_print_while_the_bar_is_drawn(terminal):
    with Progress(show_bar=True), phase("rewards", lambda: time.sleep(0.02) or 0.5):
        terminal("rewards")
        child = multiprocessing.get_context("fork").Process(target=print, args=["graded"], daemon=True)
        child.start()
        child.join(20)
    assert child.exitcode == 0


def test_a_file_gets_the_phase_of_a_long_wait(terminal, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    with Progress(show_bar=True), phase("sampling", lambda: 0.25):
        assert "\r" not in terminal("sampling 25%\n")


@pytest.fixture
def phases(monkeypatch):
    """What the bar would show as each phase ends."""
    seen, usual = [], progress.phase

    @contextmanager
    def noted(name, share=None):
        with usual(name, share):
            yield
            seen.append(name if share is None else f"{name} {share():.0%}")

    for name, module in list(sys.modules.items()):
        if name.startswith("burnish.") and vars(module).get("phase") is usual:
            monkeypatch.setattr(module, "phase", noted)
    return seen


def grpo(folder, **arguments):
    options = {"max_completion_length": 4, "num_generations": 4, "micro_batch_tokens": 8, "bf16": False}
    args = GRPOConfig(str(folder / "out"), max_steps=1, eval_strategy="epoch", **options)
    rows = [{"prompt": f"{n}?"} for n in range(4)]
    model, reward = save_lettered(folder / "model"), lambda completion_ids: [ids[0] for ids in completion_ids]
    return GRPOTrainer(model, reward, args, rows, rows, **arguments)


def test_a_run_names_its_phases(phases, tmp_path):
    grpo(tmp_path).train()
    assert {"loading 100%", "sampling 100%", "rewards", "evaluation", "saving"} <= set(phases)


def test_a_run_opens_with_what_it_trains(tmp_path, caplog):
    adapter = LoraConfig(
        r=2, target_modules=r".*\.(q|down)_proj", modules_to_save=["lm_head"], trainable_token_indices=[3]
    )
    trainer = grpo(tmp_path, peft_config=adapter)
    trainer.train()
    [opening] = [message for message in caplog.messages if message.startswith("Training ")]
    trained, total = trainer.model.get_nb_trainable_parameters()
    assert " ".join(opening.split()).startswith(
        f"Training {trained:,} of {total:,} parameters ({100 * trained / total:.3g}%). "
        "Adapter: LoRA of rank 2 on embed_tokens, q_proj, down_proj; trained in full: lm_head "
        "Steps: 1, of 8 completions each, sampled 2 prompts x 4 at a time Memory plan: "
    )
