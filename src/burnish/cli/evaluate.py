"""`burnish eval`: GRPO's sampling and rewards on a frozen model, a batch at a time, with no trainer."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from burnish.cli.arguments import ColumnArguments
from burnish.cli.frozen import FrozenModel, Sampling, fill_from_run
from burnish.cli.help import asks_for_help, command_help
from burnish.cli.mixture import DatasetMixtureConfig, column_choice, hold_out, mixed_rows
from burnish.cli.parser import Setting, read_settings
from burnish.cli.user_code import NO_REWARDS, AgentArguments, RewardArguments
from burnish.configs.options import check_values, option
from burnish.configs.types import FiniteFloat, PositiveInt
from burnish.errors import InputError
from burnish.runtime import records
from burnish.runtime.logs import log
from burnish.runtime.redaction import without_secrets
from burnish.runtime.terminal import print_result, printable, say

if TYPE_CHECKING:
    from burnish.data import PromptRow, Rows
    from burnish.data.encoding.prompts import Prompts
    from burnish.rollouts.collector import Collector
    from burnish.rollouts.rollouts import Rollouts
    from burnish.sequence import Episode

_QUIET_SECONDS = 15.0  # between two lines of progress
_MORE = (
    "It also takes grpo's limits on episodes, such as --max_turns. A config file can be a training run's own, "
    "with --model_name_or_path naming the result."
)


@dataclass
class EvalData(ColumnArguments):
    dataset_name: str | None = option(None, "A hub name, a folder, a glob, or a JSON, CSV, TSV, TXT or Parquet file.")
    dataset_config: str | None = option(None, "Which of a dataset's configurations to load.")
    dataset_test_split: str | None = option(None, "The split to score. Unset: test, or all of a file.")
    max_prompts: PositiveInt | None = option(None, "Score only this many, from the start.")
    eval_dataset_name: str | None = None
    dataset_train_split: str = "train"  # of which test_split_size holds rows out
    dataset_streaming: bool = False
    fetch_urls: bool = False
    drop_bad_rows: bool = option(False, "Drop and count the rows that have faults, where they would stop the run.")


@dataclass
class EvalArguments:
    num_generations: PositiveInt = option(8, "Samples of each prompt, and the largest k of pass@k.")
    reward_weights: list[float] | None = option(None, "One weight for each reward. Unset: all 1.")
    pass_threshold: FiniteFloat = option(1.0, "A sample passes with a weighted reward of this or more.")
    json: bool = option(False, "Print one JSON object in place of the table.")
    samples_file: str | None = option(None, "A new file, for a line of JSON on each sample.")
    generation_batch_size: PositiveInt | None = option(256, "Completions sampled, scored and held at a time.")

    def __post_init__(self) -> None:
        check_values(self)
        if self.samples_file and Path(self.samples_file).exists():
            raise InputError(f"--samples_file {self.samples_file} exists already. Remove it, or give another name.")


def run(name: str, summary: str, words: list[str]) -> None:
    sections = {"Data": EvalData, "Reward": RewardArguments, "Scoring": EvalArguments, "Agent": AgentArguments}
    sections |= {"Sampling": Sampling, "Model": FrozenModel}
    if asks_for_help(words):
        say(command_help(name, summary, sections, _MORE))
        return
    settings = read_settings(words)
    for setting in settings:
        if not setting.place and setting.name.startswith(("use_vllm", "vllm_server_", "max_staleness")):
            raise InputError(f"burnish eval samples with the built-in sampler. Leave --{setting.name} out.")
    with redirect_stdout(sys.stderr):  # whatever a reward function prints must not spoil the JSON
        from burnish.cli.scorecard import table
        from burnish.configs.rollouts import RolloutOptions

        classes = [*sections.values(), DatasetMixtureConfig, RolloutOptions]
        data, reward, own, agent, sampling, model, mixture, limits = fill_from_run(name, classes, settings)
        check_values(data)
        _prefer_held_out(data, mixture, settings)
        rollouts = _rollouts(agent, reward, own, limits, model, sampling.seed)
        rows = _rows(data, mixture, rollouts, settings)
        prompts, collector = _prepare(rows, data, model, sampling, rollouts, limits)
        result = {"model": model.model_name_or_path, "sampling": vars(sampling)}
        result = _score(prompts, collector, own, data.max_prompts) | result
    lines = [json.dumps(without_secrets(result), allow_nan=False)] if own.json else map(printable, table(result))
    print_result("\n".join(lines), styled=True)


def _prefer_held_out(data: EvalData, mixture: DatasetMixtureConfig, settings: list[Setting]) -> None:
    """In a run's config file, dataset_name is what it trained on. The flag names what to score."""
    flags = {setting.name for setting in settings if not setting.place}
    if ("dataset_name" in flags or data.eval_dataset_name) and "test_split_size" not in flags:
        mixture.test_split_size = None
    if "dataset_name" in flags:
        return
    if data.eval_dataset_name:
        data.dataset_name, data.dataset_config = data.eval_dataset_name, None
    elif data.dataset_name and mixture.test_split_size is None and Path(data.dataset_name).expanduser().is_file():
        log.info("Scoring %s, the config file's dataset_name. --dataset_name names other rows.", data.dataset_name)


def _rollouts(
    agent: AgentArguments, reward: RewardArguments, own: EvalArguments, limits: Any, model: FrozenModel, seed: int
) -> "Rollouts":
    from transformers import TrainerState

    from burnish.rollouts.rollouts import Rollouts

    check_values(limits)
    rollouts = Rollouts(**agent.trainer_arguments(), environment_timeout=limits.environment_timeout, seed=seed)
    rollouts.trainer_state = TrainerState()  # for a function written for training, which may read the step
    if not ((funcs := reward.trainer_arguments()["reward_funcs"]) or rollouts.environment_rewards):
        raise InputError(NO_REWARDS)
    trusted = model.options()["trust_remote_code"]
    loading = {"use_cpu": model.use_cpu, "bf16": model.bf16, "trust_remote_code": trusted}
    rollouts.set_rewards(funcs, None, own.reward_weights, **loading)
    return rollouts


def _rows(data: EvalData, mixture: DatasetMixtureConfig, rollouts: "Rollouts", settings: list[Setting]) -> "Rows":
    from burnish.data.sources import as_rows, has_no_splits, load_rows

    if name := data.dataset_name:
        if mixture.datasets:
            log.info("--dataset_name chooses the rows, so datasets had no effect.")
        split = data.dataset_test_split or ("train" if has_no_splits(name) else "test")
        split, columns = split if mixture.test_split_size is None else data.dataset_train_split, column_choice(data)
        rows = load_rows(
            name, config=data.dataset_config, split=split, streaming=data.dataset_streaming, columns=columns
        )
        # A run's config file may name columns that only its training rows have.
        if any(setting.name in ("column", "ignore_columns") and not setting.place for setting in settings):
            columns.check(rows, name)
    if name or mixture.datasets:
        rows, held_out = hold_out(rows if name else mixed_rows(mixture, data), mixture)
        return rows if held_out is None else held_out
    if (row := rollouts.empty_row()) is None:
        raise InputError("--dataset_name is missing. Give a hub name, a folder or a data file.")
    if data.max_prompts is None:
        raise InputError("Without --dataset_name the environment sets the tasks. Say how many with --max_prompts.")
    return as_rows([row] * data.max_prompts)


def _prepare(
    rows: "Rows", data: EvalData, model: FrozenModel, sampling: Sampling, rollouts: "Rollouts", limits: Any
) -> tuple["Prompts", "Collector"]:
    """Encode the rows and then load the weights, so that most mistakes show before the wait for them."""
    from burnish.data import EncodeSettings, PromptFormat
    from burnish.rollouts.agent import EpisodeLimits
    from burnish.rollouts.rollouts import RolloutSettings

    chat, format = model.load_chat(), PromptFormat()
    settings = RolloutSettings(params=sampling.params(chat), limits=EpisodeLimits.of(limits), seed=sampling.seed)
    encoding = EncodeSettings(
        stream_rows=data.max_prompts, fetch_urls=data.fetch_urls, drop_bad_rows=data.drop_bad_rows
    )
    prompts = rollouts.prompts(rows, chat, format, encoding)
    prompts.examples.report.show()
    policy = model.load_policy()
    if policy.max_positions is not None:
        row, length = prompts.examples.longest()
        with rows.blame(row):
            format.check_length(length, policy.max_positions)
    return prompts, rollouts.collector(chat, policy, settings)


def _score(prompts: "Prompts", collector: "Collector", own: EvalArguments, most: int | None) -> dict[str, Any]:
    from burnish.cli.scorecard import Scorecard

    n, indices, rewards = own.num_generations, range(len(prompts))[:most], collector.rewards
    assert rewards is not None
    if n > 1 and collector.params.temperature == 0 and collector.source is None:
        log.warning("At temperature 0 the samples of a prompt are all the same. --num_generations 1 is enough.")
    card = Scorecard(rewards.names, rewards.weights, n, own.pass_threshold)
    size, due = max(1, (own.generation_batch_size or 256) // n), time.monotonic() + _QUIET_SECONDS
    with _opened(own.samples_file) as file:
        for start in indices[::size]:
            batch = [prompts[index] for index in indices[start : start + size]]
            collected = collector(batch, n)
            card.add(collected.groups, collected.metrics)
            for index, (row, group) in enumerate(zip(batch, collected.groups, strict=True), start):
                if file:
                    file.writelines(_line(index, row, each, rewards.names, card.total(each)) for each in group)
            if time.monotonic() > due and start + size < len(indices):
                log.info("Scored %d of %d prompts.", start + size, len(indices))
                due = time.monotonic() + _QUIET_SECONDS
    card.check()
    return card.summary()


@contextmanager
def _opened(name: str | None) -> Iterator[TextIO | None]:
    """A file that stayed empty is removed, so that it does not stand in the way of the next try."""
    if not name:
        yield None
        return
    path = Path(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write --samples_file {name}: {error.strerror}. Give another name.") from error
    try:
        with file:
            yield file
    finally:
        if not path.stat().st_size:
            path.unlink()


def _line(index: int, row: "PromptRow", episode: "Episode", names: list[str], total: float) -> str:
    from burnish.cli.scorecard import FORMAT_VERSION

    reward, *each = (None if math.isnan(value) else value for value in (total, *episode.rewards.tolist()))
    line = {"format_version": FORMAT_VERSION, "row": index, "prompt": episode.prompt or row.prompt}
    line |= {"completion": episode.completion, "reward": reward, "rewards": dict(zip(names, each, strict=True))}
    line |= {"ending": episode.ending, "tokens": len(episode.sequence.at), "feedback": episode.feedback}
    return json.dumps(without_secrets(records.strict(line))) + "\n"
