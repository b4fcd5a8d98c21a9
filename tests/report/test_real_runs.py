"""The page of real runs, in a browser. Records in stored/ stand for those that users hold: never write them again."""

import json
import re
import shutil
from pathlib import Path

import pytest
import real_runs
from pages import chart, open_page, report
from playwright.sync_api import expect
from real_runs import ROWS, trainer_for
from transformers import TrainerCallback

from burnish.report.comparison import compare
from burnish.runtime.records import read_record


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored")


def result(card, name):
    return card.locator(".results > div").filter(has=card.page.get_by_text(name, exact=True))


def differences(*runs):
    return {option.name: option.values for option in compare(list(map(read_record, runs))) if option.differs}


def test_a_run_that_went_nan_says_so_and_from_which_step(browser, tmp_path, stored):
    run = real_runs.diverged(tmp_path)
    with open_page(browser, report(run, stored / "diverged")) as page:
        new, old = page.locator("#cards article").all()
        for card in (new, old):
            expect(card.locator(".title .tag.bad")).to_be_visible()
            expect(card.locator(".notes")).to_contain_text("loss is NaN or infinite from step 2 on.")
            expect(card.locator(".results .number")).to_have_text(["4.86 → NaN"] * 2)
        expect(new.locator(".notes")).to_contain_text(read_record(run).run["error"] or "were skipped")
        expect(old.locator(".title .tag")).to_have_text("finished, with NaN")
        expect(old.locator(".notes")).to_contain_text(re.compile("11 of 12 steps were skipped.*eval_loss .* step 3 on"))
        expect(chart(page, "loss").locator("figcaption .keyed")).to_have_text(["NaN from 2", "eval NaN from 3"] * 2)
        page.get_by_role("combobox").select_option(index=1)
        expect(page.locator("#sampled")).to_contain_text("This step was skipped")


def test_a_run_that_was_killed_and_resumed(browser, tmp_path):
    with open_page(browser, report(*real_runs.killed_and_resumed(tmp_path))) as page:
        killed, resumed = page.locator("#cards article").all()
        expect(killed.locator(".title .tag")).to_have_text("running or killed")
        expect(killed).to_contain_text(re.compile("last step, 6, was recorded .* before this page.*6 of 12"))
        expect(resumed.locator(".title .tag")).to_have_text("finished")
        expect(resumed.locator(".notes")).to_contain_text("resuming at step 4: learning_rate was 0.01 and is 0.005")
        expect(resumed.locator(".notes li")).to_have_count(1)
        expect(page.locator("#chart-key")).to_contain_text("A dotted upright line is a resume.")
        chart(page, "loss").get_by_role("img").press("Home")
        for _ in range(4):
            page.keyboard.press("ArrowRight")
        losses = chart(page, "loss").locator(".tooltip b")
        at_5 = [read_record(tmp_path / name).steps[4]["metrics"]["loss"] for name in ("killed", "resumed")]
        assert list(map(float, losses.all_text_contents())) == pytest.approx(at_5, rel=1e-3)


def test_a_run_with_tools_and_lora(browser, tmp_path):
    runs = real_runs.with_tools_and_lora(tmp_path), real_runs.with_tools(tmp_path, "plain", tools=None)
    with open_page(browser, report(*runs), viewport={"width": 320, "height": 640}) as page:
        expect(page.locator(".episode .note code").first).to_have_text("add(a=2, b=3) → 5")
        expect(page.locator(".episode").first.locator("mark")).to_have_text([re.compile("^<call>"), "Five<|im_end|>"])
        expect(chart(page, "tools/call_frequency").locator("figcaption b")).to_have_text("1")
        tags = page.locator("#cards article").first.locator(".differences li")
        expect(tags).to_contain_text(["peft LORA", 'tools ["add"]'])
        assert not any(name.startswith(("peft.", "train_dataset")) for name in differences(*runs))
        page.get_by_label("Filter all options").fill("peft.r")
        expect(page.locator("#option-table tbody tr").first.locator("code")).to_have_text(["peft.r", "2"])
        assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_run_with_several_evaluation_sets(browser, tmp_path, stored, is_stored):
    run = stored / "several" if is_stored else real_runs.several_sets(tmp_path)
    lines = [line for line in read_record(run).evals if "eval_unlike_loss" in line["metrics"]]
    *during, after = [(line["metrics"]["eval_unlike_loss"], line["step"]) for line in lines]
    (first, _), (best, step), (last, _) = during[0], min(during), during[-1]
    assert after[0] == pytest.approx(best) and last > 2 * best
    with open_page(browser, report(run)) as page:
        card = page.locator("#cards article")
        expect(result(card, "eval_unlike_loss")).to_contain_text(
            f"{first:.3g} → {last:.3g}best {best:.3g} at step {step}"
        )
        expect(result(card, "eval_unlike_loss after training").locator(".number")).to_have_text(f"{best:.3g}")
        expect(result(card, "eval_long_loss")).to_contain_text("on 1 of 10 rows")
        expect(card.locator(".notes")).to_contain_text("the model is the best checkpoint")
        titles = ["train_dataset", "eval_dataset['unlike']", "eval_dataset['long']"]
        expect(page.locator("#datasets h3")).to_have_text(titles)
        expect(page.locator("#datasets pre")).to_contain_text(["Kept 4 of 4", "Kept 2 of 2", "Kept 1 of 10"])


def test_samples_say_how_much_of_the_step_they_are(browser, tmp_path, stored):
    with open_page(browser, report(real_runs.ranked(tmp_path), stored / "ranked")) as page:
        expect(page.locator("#sampled")).to_contain_text("2 of 16 groups recorded, with the step's best and worst")
        expect(page.locator("b.reward")).to_have_text(["5", "1", "0", "-3"])
        expect(page.locator(".prompt .tag")).to_have_text(["has the step's best", "has the step's worst"])
        page.get_by_role("combobox").select_option(index=1)
        expect(page.locator("#sampled")).to_contain_text("2 of 16 groups recorded, from the start of the step.")
        expect(page.locator("#sampled")).to_contain_text("Its best episode, with a reward of 5, was not recorded.")
        expect(page.locator("#cards .notes, #cards .results .caution")).to_have_count(0)


def test_the_sides_of_a_pair_look_different(browser, tmp_path):
    rows = [{"prompt": "Say", "chosen": " yes", "rejected": " no"}] * 4
    trainer_for("DPO", tmp_path / "dpo", rows, max_steps=1).train()
    with open_page(browser, report(tmp_path / "dpo")) as page:
        expect(page.locator("#sampled")).to_contain_text("2 of 4 pairs recorded")
        marks = page.locator(".group").first.locator("mark")
        colors = marks.evaluate_all("marks => marks.map(mark => getComputedStyle(mark).backgroundColor)")
        assert len(colors) == len(set(colors)) == 2


def test_a_run_that_failed_and_one_that_was_stopped_early(browser, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    class Fail(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            raise ConnectionError("the judge is down")

    trainer_for("SFT", tmp_path / "early", given={"callbacks": [Stop]}).train()
    with pytest.raises(Exception, match="the judge is down"):
        trainer_for("SFT", tmp_path / "failed", given={"callbacks": [Fail]}).train()
    with open_page(browser, report(tmp_path / "early", tmp_path / "failed")) as page:
        expect(page.locator("#cards .title .tag")).to_have_text(["finished early", "failed"])
        expect(page.locator(".notes")).to_contain_text(["ends after step 2 of 12", "Failed after step 1."])
        expect(page.locator(".notes").last).to_contain_text(read_record(tmp_path / "failed").run["error"] or "not say")


def test_data_is_named_and_compared_by_what_it_holds(tmp_path):
    def run(name, rows, **options):
        trainer_for("SFT", tmp_path / name, rows, max_steps=1, **options).train()
        return tmp_path / name

    (file := tmp_path / "words.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    listed, swapped = run("listed", ROWS), run("swapped", [row | {"prompt": row["prompt"].upper()} for row in ROWS])
    named, cut = run("named", file), run("cut", file, max_length=12)
    assert differences(listed, named) == {}
    assert differences(named, cut) == {"max_length": ["auto", "12"]}
    assert differences(named, swapped) == {"train_dataset": ["words.jsonl, 4 rows", "4 rows"]}
    one, other = differences(listed, swapped)["train_dataset"]
    assert one != other and one.startswith("4 rows #")


def test_a_reward_that_was_edited_is_a_difference(tmp_path):
    rewards = [
        lambda prompts: [index % 2 for index in range(len(prompts))],
        lambda prompts: [index % 3 for index in range(len(prompts))],
    ]
    for name, reward in zip("abc", [rewards[0], *rewards], strict=True):
        options = {"num_generations": 2, "max_completion_length": 2, "max_steps": 1}
        trainer_for("GRPO", tmp_path / name, [{"prompt": "Go"}] * 2, {"reward_funcs": reward}, **options).train()
    assert differences(tmp_path / "a", tmp_path / "b") == {}
    assert differences(tmp_path / "b", tmp_path / "c").keys() == {"reward_funcs"}


def test_a_set_that_is_first_evaluated_after_training_has_its_report(tmp_path):
    trainer = trainer_for("SFT", tmp_path / "run", given={"eval_dataset": ROWS[:3]}, max_steps=1)
    trainer.train()
    trainer.evaluate()
    record = read_record(tmp_path / "run")
    assert record.run["datasets"]["eval_dataset"]["summary"].startswith("Kept 3 of 3 rows")
    assert (record.run["status"], record.evals[0]["after_training"]) == ("finished", True)


def test_a_late_evaluation_stays_out_of_another_runs_record(tmp_path):
    earlier = trainer_for("SFT", tmp_path / "run", given={"eval_dataset": ROWS}, max_steps=1)
    earlier.train()
    trainer_for("SFT", tmp_path / "run", max_steps=2).train()
    before = read_record(tmp_path / "run")
    earlier.evaluate()
    assert read_record(tmp_path / "run") == before
