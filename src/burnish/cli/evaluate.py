"""`burnish eval`: scores a frozen model and its base, by GRPO's sampling and rewards or by SFT's loss."""

import gc
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from burnish.cli.arguments import ColumnArguments
from burnish.cli.base_model import BaseArguments
from burnish.cli.frozen import FrozenModel, Sampling, fill_from_run
from burnish.cli.held_out_loss import HeldOutLoss, LossArguments
from burnish.cli.help import asks_for_help, command_help
from burnish.cli.mixture import DatasetMixtureConfig, column_choice, hold_out, mixed_rows
from burnish.cli.parser import Setting, fill, read_settings, split_known
from burnish.cli.user_code import NO_REWARDS, AgentArguments, RewardArguments
from burnish.configs.options import check_values, option
from burnish.configs.types import FiniteFloat, PositiveInt
from burnish.errors import InputError
from burnish.runtime import records
from burnish.runtime.logs import log
from burnish.runtime.progress import Progress, counted, moving_weights
from burnish.runtime.redaction import without_secrets
from burnish.runtime.terminal import print_result, printable, say

if TYPE_CHECKING:
    import numpy as np

    from burnish.chat import Chat
    from burnish.data import EncodeSettings, PromptRow, Rows
    from burnish.data.encoding.prompts import Prompts
    from burnish.model.policy import Policy
    from burnish.rollouts.collector import Collector
    from burnish.rollouts.rollouts import Rollouts
    from burnish.sequence import Episode

_Load = Callable[[dict[str, Any] | None], "Rows"]  # given the row that stands in for a dataset, if there is one
# From a policy, and whether it is the base, to a summary and a value for each row whose mean is the main figure.
_Score = Callable[["Policy", bool], tuple[dict[str, Any], "np.ndarray"]]

_MORE = (
    "Without a reward, it measures SFT's loss on the rows. It also takes grpo's limits on episodes, such as "
    "--max_turns. A config file can be a training run's own, with --model_name_or_path naming the result."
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

    def encoding(self) -> "EncodeSettings":
        from burnish.data import EncodeSettings

        return EncodeSettings(
            stream_rows=self.max_prompts, fetch_urls=self.fetch_urls, drop_bad_rows=self.drop_bad_rows
        )


@dataclass
class OutputArguments:
    json: bool = option(False, "Print one JSON object in place of the table.")


@dataclass
class EvalArguments:
    num_generations: PositiveInt = option(8, "Samples of each prompt, and the largest k of pass@k.")
    reward_weights: list[float] | None = option(None, "One weight for each reward. Unset: all 1.")
    pass_threshold: FiniteFloat = option(1.0, "A sample passes with a weighted reward of this or more.")
    samples_file: str | None = option(None, "A new file, for a line of JSON on each sample.")
    generation_batch_size: PositiveInt | None = option(256, "Completions sampled, scored and held at a time.")

    def __post_init__(self) -> None:
        check_values(self)
        if self.samples_file and Path(self.samples_file).exists():
            raise InputError(f"--samples_file {self.samples_file} exists already. Remove it, or give another name.")


def run(name: str, summary: str, words: list[str]) -> None:
    common = {"Data": EvalData, "Model": FrozenModel, "Comparison": BaseArguments, "Output": OutputArguments}
    of_loss = {"Loss": LossArguments}
    of_rewards = {"Reward": RewardArguments, "Scoring": EvalArguments, "Agent": AgentArguments, "Sampling": Sampling}
    if asks_for_help(words):
        say(command_help(name, summary, common | of_loss | of_rewards, _MORE))
        return
    settings = read_settings(words)
    for setting in settings:
        if not setting.place and setting.name.startswith(("use_vllm", "vllm_server_", "max_staleness")):
            raise InputError(f"burnish eval samples with the built-in sampler. Leave --{setting.name} out.")
    with redirect_stdout(sys.stderr):  # whatever a reward function prints must not spoil the JSON
        from burnish.cli.scorecard import table
        from burnish.configs.rollouts import RolloutOptions

        sampled = [*of_rewards.values(), RolloutOptions]
        has_rewards = _has_rewards(settings, sampled)
        classes = [*common.values(), DatasetMixtureConfig, *(sampled if has_rewards else of_loss.values())]
        data, model, base, output, mixture, *own = fill_from_run(name, classes, settings)
        check_values(data)
        _prefer_held_out(data, mixture, settings)
        rows = partial(_rows, data, mixture, settings)
        chat, score = (_by_rewards if has_rewards else _by_loss)(rows, data, model, *own)
        result = _compared(score, model, base.choose(model, chat))
    lines = [json.dumps(without_secrets(result), allow_nan=False)] if output.json else map(printable, table(result))
    print_result("\n".join(lines), styled=True)


def _has_rewards(settings: list[Setting], sampled: list[type]) -> bool:
    """Whether samples are to be scored. A flag of the other kind of score is refused."""
    sources = (RewardArguments, AgentArguments)
    reward, agent = fill(sources, split_known(sources, settings)[0])
    has_rewards = bool(reward.reward_funcs or reward.reward_model_name_or_path or agent.environment_factory)
    flags = [setting for setting in settings if not setting.place]
    if misplaced := split_known([LossArguments] if has_rewards else sampled, flags)[0]:
        if has_rewards:
            raise InputError(f"{misplaced[0].where} is for the loss, which is measured without rewards. Leave it out.")
        raise InputError(f"{misplaced[0].where} is for scoring samples, but {NO_REWARDS}")
    return has_rewards


def _compared(score: _Score, model: FrozenModel, base: FrozenModel | None) -> dict[str, Any]:
    from burnish.cli.scorecard import change

    def scored(each: FrozenModel, is_base: bool) -> tuple[dict[str, Any], "np.ndarray"]:
        with moving_weights("loading", show_bar=True):
            policy = each.load_policy()
        with Progress(show_bar=True):
            found, values = score(policy, is_base)
        return found | {"model": each.model_name_or_path}, values

    result, values = scored(model, False)
    if base is None:
        return result
    gc.collect()  # so that the two models are never in memory together
    log.info("Scoring the base, %s.", base.model_name_or_path)
    of_base, base_values = scored(base, True)
    return result | {"base": of_base, "change": change(values, base_values)}


def _by_loss(load: _Load, data: EvalData, model: FrozenModel, own: LossArguments) -> tuple["Chat", _Score]:
    from burnish.data.schema.recognition import by_first_row, natural_use
    from burnish.data.schema.row_schemas import Use

    rows, chat = load(None), model.load_chat()
    try:
        loss = HeldOutLoss(rows, chat, model, own, data.encoding())
    except InputError as error:
        if by_first_row(rows, natural_use)[0] is Use.PROMPTS:
            raise InputError(f"The rows have no answers to measure a loss on, and {NO_REWARDS}") from error
        raise
    return chat, lambda policy, _: loss.score(policy)


def _by_rewards(
    load: _Load,
    data: EvalData,
    model: FrozenModel,
    reward: RewardArguments,
    own: EvalArguments,
    agent: AgentArguments,
    sampling: Sampling,
    limits: Any,
) -> tuple["Chat", _Score]:
    """Encode the rows before any weights load, so that most mistakes show before the wait for them."""
    from burnish.data import PromptFormat
    from burnish.rollouts.agent import EpisodeLimits
    from burnish.rollouts.rollouts import RolloutSettings

    rollouts = _rollouts(agent, reward, own, limits, model, sampling.seed)
    rows, chat, format = load(rollouts.empty_row()), model.load_chat(), PromptFormat()
    settings = RolloutSettings(params=sampling.params(chat), limits=EpisodeLimits.of(limits), seed=sampling.seed)
    prompts = rollouts.prompts(rows, chat, format, data.encoding())
    prompts.examples.report.show()
    if own.num_generations > 1 and settings.params.temperature == 0 and not rollouts.has_episodes:
        log.warning("At temperature 0 the samples of a prompt are all the same. --num_generations 1 is enough.")

    def score(policy: "Policy", is_base: bool) -> tuple[dict[str, Any], "np.ndarray"]:
        if policy.max_positions is not None:
            row, length = prompts.examples.longest()
            with rows.blame(row):
                format.check_length(length, policy.max_positions)
        collector = rollouts.afresh().collector(chat, policy, settings)
        found, values = _score(prompts, collector, own, data.max_prompts, None if is_base else own.samples_file)
        return found | {"sampling": vars(sampling)}, values

    return chat, score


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
    loading = {"use_cpu": model.use_cpu, "bf16": model.bf16, "fp16": model.fp16, "trust_remote_code": trusted}
    rollouts.set_rewards(funcs, None, own.reward_weights, **loading)
    return rollouts


def _rows(data: EvalData, mixture: DatasetMixtureConfig, settings: list[Setting], row: dict[str, Any] | None) -> "Rows":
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
    if row is None:
        raise InputError("--dataset_name is missing. Give a hub name, a folder or a data file.")
    if data.max_prompts is None:
        raise InputError("Without --dataset_name the environment sets the tasks. Say how many with --max_prompts.")
    return as_rows([row] * data.max_prompts)


def _score(
    prompts: "Prompts", collector: "Collector", own: EvalArguments, most: int | None, samples_file: str | None
) -> tuple[dict[str, Any], "np.ndarray"]:
    import numpy as np

    from burnish.cli.scorecard import Scorecard

    n, indices, rewards = own.num_generations, range(len(prompts))[:most], collector.rewards
    assert rewards is not None
    card = Scorecard(rewards.names, rewards.weights, n, own.pass_threshold)
    size = max(1, (own.generation_batch_size or 256) // n)
    with _opened(samples_file) as file:
        for start in counted("evaluation", indices[::size]):
            batch = [prompts[index] for index in indices[start : start + size]]
            collected = collector(batch, n)
            card.add(collected.groups, collected.metrics)
            for index, (row, group) in enumerate(zip(batch, collected.groups, strict=True), start):
                if file:
                    file.writelines(_line(index, row, each, rewards.names, card.total(each)) for each in group)
    card.check()
    return card.summary(), np.array(card.prompt_rewards)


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
