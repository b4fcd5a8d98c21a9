"""Records written directly, and a headless Chromium with no network to open their reports in."""

import shutil
from contextlib import contextmanager

from burnish.cli import main
from burnish.runtime.records import FOLDER, append_lines, write_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PAINTED = """(canvas, color) => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.some((_, at) => at % 4 === 0 && color.every((value, part) => Math.abs(data[at + part] - value) < 4));
}"""
BLUE, ORANGE, BLUE_IN_THE_DARK = [0x2A, 0x66, 0xC9], [0xCF, 0x63, 0x17], [0x6E, 0xA5, 0xF7]
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def write_record(folder, metrics, *, evals=(), warnings=(), samples=(), **facts):
    """A finished run with one step for each dict of `metrics`. A step takes 3 s to sample and 1 s to train."""
    run = {
        "name": folder.name,
        "trainer": "GRPOTrainer",
        "model": "tiny",
        "headline": "reward",
        "status": "finished",
        "started": "2026-01-02T03:04:05+00:00",
        "max_steps": len(metrics),
        "resumed_at": [],
        "config": {"output_dir": str(folder), "seed": 0},
        "data_summary": "Kept 8 of 8 rows (prompts).",
    }
    write_run(folder / FOLDER, run | facts)
    steps = [
        {"step": step, "elapsed": 4.0 * step, "seconds": {"sampling": 3.0, "training": 1.0}, "metrics": values}
        for step, values in enumerate(metrics, 1)
    ]
    for name, lines in {"steps": steps, "evals": evals, "warnings": warnings, "samples": samples}.items():
        append_lines(folder / FOLDER / f"{name}.jsonl", lines)
    return folder


def evaluated(**curves):
    """The lines of evaluations at steps 10, 20, ..."""
    rows = enumerate(zip(*curves.values(), strict=True), 1)
    return [{"step": 10 * number, "metrics": dict(zip(curves, row, strict=True))} for number, row in rows]


def report(*runs):
    path = runs[0].parent / "report.html"
    assert main(["report", *map(str, runs), "--output", str(path)]) == 0
    return path


def chart(page, metric):
    return page.locator("figure").filter(has=page.get_by_role("heading", name=metric, exact=True))


def episode(prompt, completion, reward, advantage, **more):
    spans = [{"text": prompt, "trained": False}, {"text": completion, "trained": True}]
    sizes = {"tokens": len(prompt + completion), "trained_tokens": len(completion)}
    return {"spans": spans, "rewards": {"judge": reward}, "reward": reward, "advantage": advantage} | sizes | more


def group(step, episodes, kind="group"):
    return {"step": step, "kind": kind, "size": len(episodes), "episodes": episodes}


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser:
        yield browser


@contextmanager
def open_page(browser, path, fragment="", **options):
    """The page once it is filled in. Any request, error or dialog while it is open fails the caller."""
    address, faults = path.resolve().as_uri(), []
    with browser.new_context(offline=True, **options) as context:
        page = context.new_page()
        page.on("request", lambda request: request.url.partition("#")[0] == address or faults.append(request.url))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        try:
            page.goto(address + fragment)
            page.wait_for_selector("main[aria-busy=false]")
            yield page
        finally:
            assert not faults, faults
