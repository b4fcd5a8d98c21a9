"""What a reader could take the wrong way, on records that are written to show it."""

import re

import pytest
from pages import BLUE, PAINTED, chart, evaluated, open_page, report, write_record
from playwright.sync_api import expect

from burnish.report.comparison import compare
from burnish.report.page import describe
from burnish.runtime.records import read_record

SFT = {"headline": "loss", "trainer": "SFTTrainer"}
LONG = "qwen3-8b-grpo-math-lr-1e-6-beta-0.04-seed-00"
PHONE = {"width": 390, "height": 800}
# Notes what the charts write, which is their axes.
SPY = """() => {
    const write = CanvasRenderingContext2D.prototype.fillText;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...place) {
        if (this.textAlign === "right") (this.canvas.ticks ??= new Set()).add(text);
        write.call(this, text, ...place);
    };
}"""


def cards(*runs):
    records = list(map(read_record, runs))
    return describe(records, compare(records))


def notes(card):
    return [card["status"]["text"], *(note["text"] for note in card["notes"])]


def ticks(page, metric):
    expect(canvas := chart(page, metric).last.locator("canvas")).to_be_visible()
    return canvas.evaluate("canvas => [...canvas.ticks]")


def zoom(page, first, last):
    page.get_by_label("First step").fill(str(first))
    page.get_by_label("Last step").fill(str(last))
    page.keyboard.press("Enter")


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """They share one warning, the last has another, and the first has half the batch."""
    folder, runs = tmp_path_factory.mktemp("runs"), []
    for index, rate in enumerate((1e-5, 0.001, 0.02)):
        message = f"Most are cut off: {60 + index}% reached the limit. Raise it."
        warnings = [{"step": 10, "kind": "cut_off", "message": message}, {"step": 0, "kind": None, "message": "Slow."}]
        warnings += [{"step": 50, "kind": "flat_groups", "message": "Flat: check it."}] * (index == 2)
        metrics = {"tokens": 200 if index else 100, "kl": 0, "huge": 3e37}
        runs.append(
            write_record(
                folder / f"{LONG}{index}",
                [{"reward": step / 100, "loss": 1.0} | metrics for step in range(100)],
                evals=[{"step": step, "metrics": {"eval_loss": 2.0, "eval_bleu": step}} for step in (0, 100)],
                warnings=warnings,
                rewards={"exact": 1.0} if index else {"judge": 2.0},
                config={"learning_rate": rate, "seed": 0, "reward_weights": [index]} | dict.fromkeys("uvwx", index),
            )
        )
    return report(*runs)


def test_an_evaluation_shows_its_best_beside_its_last(tmp_path):
    evals = evaluated(eval_loss=[7.8, 3.2, 6.9], eval_errors=[5, 1, 2], eval_other=[1, 2, 3])
    config = {"metric_for_best_model": "errors", "greater_is_better": False}
    [card] = cards(write_record(tmp_path, [{"loss": 1.0}] * 30, evals=evals, config=config, **SFT))
    assert [(figure["name"], figure["values"], figure["best"]) for figure in card["figures"][1:]] == [
        ("eval_loss", [7.8, 6.9], (3.2, "step 20")),
        ("eval_errors", [5, 2], (1, "step 20")),
    ]


def test_a_reward_that_rose_and_collapsed_shows_its_peak(tmp_path):
    collapsed, noisy = ([0.1] * 20 + [0.9] * 10 + [last] * 10 for last in (0.2, 0.8))
    runs = [write_record(tmp_path / str(r[-1]), [{"reward": value} for value in r]) for r in (collapsed, noisy)]
    assert [card["figures"][0]["best"] for card in cards(*runs)] == [(0.9, "steps 21\N{EN DASH}22"), None]


def test_nan_that_passes_is_told_from_nan_that_lasts(tmp_path):
    steps = [{"loss": 1.0, "grad_norm": None if step in (3, 7, 8) else 1.0} for step in range(1, 31)]
    passing = write_record(tmp_path / "a", steps, evals=evaluated(eval_loss=[2.0, None, 1.0]), **SFT)
    lasting = write_record(tmp_path / "b", [{"loss": 1.0}] * 30, evals=evaluated(eval_loss=[2.0, 0.1, None]), **SFT)
    passing, lasting = cards(passing, lasting)
    assert notes(passing) == [
        "finished",
        "3 of 30 steps were skipped and changed no weight: the gradient was not finite at steps 3, 7 to 8.",
        "eval_loss is NaN or infinite at step 20.",
    ]
    assert notes(lasting) == ["finished, with NaN", "eval_loss is NaN or infinite from step 30 on."]
    assert (passing["status"]["tone"], lasting["figures"][1]["values"]) == ("caution", [2.0, None])


def test_rewards_that_stop_coming_leave_no_result(tmp_path):
    steps = [{"reward": 0.9, "groups": 2}, {}, {"groups": 2}, {}] + [{"groups": 2}] * 16
    evals = evaluated(eval_runtime=[1, 1])
    evals[0]["metrics"]["eval_reward"] = 0.9
    [card] = cards(write_record(tmp_path, steps, evals=evals, rewards={"judge": 1.0}))
    assert [figure["values"] for figure in card["figures"]] == [[0.9, None], [0.9, None]]
    assert "reward is NaN or infinite from step 3 on." in notes(card)


def test_a_metric_of_a_model_whose_loss_is_nan_is_marked(tmp_path):
    [card] = cards(write_record(tmp_path, [{"accuracy": 1.0, "loss": None}], headline="accuracy"))
    assert card["figures"][0]["caveats"] == ["measured while the loss was NaN"]


def test_a_record_that_is_not_one_whole_run_says_so(tmp_path):
    path = (
        write_record(tmp_path, [{"reward": 1.0}] * 6, status="failed", error="The disk is full.") / "record/steps.jsonl"
    )
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[index] for index in (2, 2, 5)))
    status, failure, start, gaps, twice = notes(*cards(tmp_path))
    assert (status, failure) == ("failed", "Failed after step 6. The disk is full.")
    assert "starts at step 3" in start and "lacks 2 of its steps" in gaps and "two runs wrote" in twice


def test_the_last_evaluation_counts_in_the_time(tmp_path):
    [card] = cards(write_record(tmp_path, [{}] * 10, evals=evaluated(eval_runtime=[9.0])))
    assert dict(card["seconds"]) == {"sampling": 30.0, "training": 10.0, "evaluation": 9.0}


def test_records_that_do_not_name_their_data_are_compared_by_its_counts(tmp_path):
    data = {"num_rows": 8, "num_kept": 8, "counts": {}, "first_rows": {}}
    runs = [write_record(tmp_path / str(n), [{"loss": 1.0}], data=data | {"num_tokens": n}, **SFT) for n in (80, 90)]
    [option] = [option for option in compare(list(map(read_record, runs))) if option.differs]
    assert (option.name, option.values) == ("train_dataset", ["8 rows, 80 tokens", "8 rows, 90 tokens"])
    assert cards(*runs)[0]["figures"][0]["caveats"] == ["runs have different data"]


def test_cards_name_what_differs_and_what_their_numbers_are(browser, three):
    with open_page(browser, three) as page:
        card = page.locator("#cards article").first
        tags = ["reward_funcs 2 * judge", "learning_rate 1e-05", "u 0", "v 0", "2 more differ"]
        expect(card.locator(".differences li")).to_have_text(tags)
        basis = ["mean of 5 steps, at 1–5 and 96–100", "by 2 * judge", "runs have different reward functions"]  # noqa: RUF001
        expect(card.locator(".basis p")).to_have_text(basis)
        expect(page.locator("#unequal-steps")).to_contain_text(f"Tokens a step: 100 in {LONG}0, 200 in {LONG}1")
        expect(page.locator("#chart-key")).to_contain_text("their numbers are means over 5 steps")
        card.get_by_role("link").click()
        expect(page.locator("#option-count")).to_be_in_viewport()


def test_a_shared_warning_is_given_once_after_those_that_differ(browser, three):
    with open_page(browser, three) as page:
        expect(page.locator(".warning p")).to_have_text(["Flat: check it.", "Most are cut off: Raise it."])
        origins = [f"{LONG}{index} · step 10 · {60 + index}% reached the limit." for index in range(3)]
        expect(page.locator(".warning").last.locator(".origins > span")).to_have_text(origins)
        expect(page.locator(".notices li .keyed")).to_have_count(3)
        expect(page.locator(".notices li")).to_have_count(1)


@pytest.mark.parametrize("width", [1280, 390, 320])
def test_an_address_opens_its_section_with_every_runs_options_in_view(browser, three, width):
    with open_page(browser, three, "#options", viewport={"width": width, "height": 640}) as page:
        for _ in range(2):
            row = page.locator("tr", has_text="learning_rate").locator("code")
            expect(row).to_have_text(["learning_rate", "1e-05", "0.001", "0.02"])
            expect(page.locator("#options h2")).to_be_in_viewport()
            page.reload()
        row.last.scroll_into_view_if_needed()
        for cell in row.all():
            expect(cell).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_filters_find_what_is_there(browser, three):
    with open_page(browser, three) as page:
        page.get_by_label("Filter all options").fill("seed")
        page.get_by_label("Only those that differ").check()
        expect(page.locator("#option-count")).to_contain_text("No matching option differs.")
        page.get_by_role("button", name="Show 1 more option").click()
        expect(page.locator("#option-table tbody code")).to_have_text(["seed", "0", "0", "0"])
        for wanted, found in {"eval_loss": "loss", "eval_bleu": "eval/bleu", "rew": "reward"}.items():
            page.locator("#metric-filter").fill(wanted)
            expect(page.locator("#others h3")).to_have_text([found])


def test_axes_suit_a_constant_zero_and_a_huge_value(browser, three):
    with open_page(browser, three) as page:
        page.evaluate(SPY)
        page.locator("#metric-filter").fill("kl")
        assert max(map(float, ticks(page, "kl"))) == 1
        page.locator("#metric-filter").fill("huge")
        assert max(map(float, ticks(page, "huge"))) >= 3e37


def test_a_typed_zoom_may_pass_the_last_one_and_keeps_the_evaluation_line(browser, tmp_path):
    evals = [{"step": step, "metrics": {"eval_loss": 10 + step}} for step in (0, 100)]
    with open_page(browser, report(write_record(tmp_path / "run", [{"loss": 1.0}] * 100, evals=evals, **SFT))) as page:
        page.evaluate(SPY)
        zoom(page, 10, 20)
        zoom(page, 40, 50)
        expect(page.get_by_label("First step")).to_have_value("40")
        expect(page.get_by_label("Last step")).to_have_value("50")
        assert 60 <= max(map(float, ticks(page, "loss"))) < 100
        upper = PAINTED.replace("canvas.height)", "canvas.height / 2)")
        assert chart(page, "loss").locator("canvas").evaluate(upper, BLUE)
        chart(page, "loss").get_by_role("img").press("Home")
        expect(page.locator(".tooltip p").first).to_have_text("Step 40")


def test_a_line_breaks_at_nan_and_smoothing_does_not_mend_it(browser, tmp_path):
    steps = [{"loss": None if 30 < step <= 70 else 2.0} for step in range(1, 101)]
    with open_page(browser, report(write_record(tmp_path / "run", steps, **SFT))) as page:
        below_the_crosses = PAINTED.replace("(0, 0,", "(0, 40,")
        canvas = chart(page, "loss").locator("canvas")
        assert canvas.evaluate(below_the_crosses, BLUE)
        zoom(page, 31, 70)
        expect(chart(page, "loss").locator("figcaption .keyed")).to_have_text("NaN from 31")
        assert canvas.evaluate(PAINTED, BLUE) and not canvas.evaluate(below_the_crosses, BLUE)
        zoom(page, 1, 71)
        chart(page, "loss").get_by_role("img").press("End")
        expect(page.locator(".tooltip p").last).to_have_text("run2mean 2")


@pytest.mark.parametrize("viewport", [{"width": 1280, "height": 720}, PHONE])
def test_a_tooltip_leaves_its_chart_in_view(browser, three, viewport):
    with open_page(browser, three, viewport=viewport) as page:
        area, tooltip = chart(page, "reward").locator(".u-over"), chart(page, "reward").locator(".tooltip")
        area.hover()
        expect(tooltip).to_contain_text(re.compile(f"Step 50.*{LONG}2"))
        expect(tooltip).to_be_in_viewport(ratio=1)
        plot, tip = area.bounding_box(), tooltip.bounding_box()
        assert tip["y"] >= plot["y"] + plot["height"] or tip["y"] + tip["height"] <= plot["y"]


def test_no_two_runs_have_one_colour(browser, tmp_path):
    with open_page(browser, report(*(write_record(tmp_path / str(n), [{"reward": n}]) for n in range(12)))) as page:
        color = "keys => keys.map(key => getComputedStyle(key, '::before').backgroundColor)"
        assert len(set(page.locator("#cards .keyed").evaluate_all(color))) == 12
