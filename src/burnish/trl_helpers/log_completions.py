"""A callback that samples the held-out prompts now and then, and gives the completions to the trackers."""

from dataclasses import replace
from importlib import import_module
from itertools import islice
from typing import Any

from burnish.chat import Chat
from burnish.chat.loading import as_ids
from burnish.data import EncodeSettings, Rows, as_rows, encode_prompts
from burnish.data.readers.selection import select
from burnish.errors import InputError
from burnish.learner import Learner
from burnish.model.load import has_scalar_head
from burnish.runtime.logs import log
from burnish.runtime.randomness import preserve_rng
from burnish.sampling import Sampler, SamplingParams
from burnish.sampling.params import StopStrings
from burnish.training.run_callback import Export, RunCallback
from burnish.training.split import naming_errors

_COLUMNS = ["step", "prompt", "completion"]
_TRACKERS = {"wandb", "comet_ml"}
# What a `GenerationConfig` may set, with the values that transformers' `generate` takes where it does not.
_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": 20,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "stop_strings": None,
}
_WITHOUT_EFFECT = {"bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version"}


class LogCompletionsCallback(RunCallback):
    """Completes the first `num_prompts` rows of `trainer.eval_dataset` every `freq` steps, by default `eval_steps`.

    `table` gains a (step, prompt, completion) for each, and is logged to W&B and Comet if `report_to` names them.
    """

    def __init__(
        self, trainer: Any, generation_config: Any = None, num_prompts: int | None = None, freq: int | None = None
    ) -> None:
        for name, value in (("num_prompts", num_prompts), ("freq", freq)):
            if value is not None and value < 1:
                raise InputError(f"{name}={value} is out of range: make it 1 or more.")
        self.trainer, self.generation_config = trainer, generation_config
        self.num_prompts, self.freq = num_prompts, freq
        self.table: list[tuple[str, str, str]] = []

    def prepare(self, args: Any, learner: Learner, export: Export) -> None:
        super().prepare(args, learner, export)
        if has_scalar_head(learner.model):
            raise InputError("A reward model writes no completions. Leave LogCompletionsCallback out.")
        self._params = _sampling_params(self.generation_config, self.trainer.chat)
        # A dataset's transform may draw random numbers.
        with preserve_rng(learner.policy.device), naming_errors("LogCompletionsCallback needs prompts in eval_dataset"):
            rows = _first_rows(self.trainer.eval_dataset, self.num_prompts)
            settings = EncodeSettings(show_bar=False, fetch_urls=args.fetch_urls, held_out=True)
            self._prompts = list(encode_prompts(rows, self.trainer.chat, settings))
        if _TRACKERS.isdisjoint(args.report_to):
            log.info("report_to names neither wandb nor comet_ml, so LogCompletionsCallback only fills its `table`.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % (self.freq or state.eval_steps):
            return
        policy, chat = self._learner.policy, self.trainer.chat
        with preserve_rng(policy.device):
            groups = Sampler(policy, seed=args.seed).generate([row.served for row in self._prompts], self._params)
            for row, [completion] in zip(self._prompts, groups, strict=True):
                prompt = row.prompt if isinstance(row.prompt, str) else chat.decode(row.tokens, verbatim=True)
                self.table.append((str(state.global_step), prompt, chat.decode(completion.tokens)))
            if state.is_world_process_zero:
                self._report(args.report_to)

    def _report(self, trackers: list[str]) -> None:
        rows = list(map(list, self.table))
        if "wandb" in trackers:
            wandb = import_module("wandb")
            wandb.log({"completions": wandb.Table(columns=_COLUMNS, data=rows)})
        if "comet_ml" in trackers and (experiment := import_module("comet_ml").get_running_experiment()):
            experiment.log_table("completions.csv", tabular_data=rows, headers=_COLUMNS)


def _first_rows(dataset: Any, count: int | None) -> Rows:
    if dataset is None or isinstance(dataset, dict):
        raise InputError("give the trainer a single dataset with a `prompt` column.")
    rows = as_rows(dataset)
    if count is None:
        return rows
    return as_rows(list(islice(rows, count))) if rows.is_stream else select(rows, range(min(count, len(rows))))


def _sampling_params(generation_config: Any, chat: Chat) -> SamplingParams:
    given = {} if generation_config is None else generation_config.to_diff_dict()
    if "max_new_tokens" in given:
        given.pop("max_length", None)  # which then has no effect in transformers either
    for name, value in given.items():
        is_neutral = name in ("num_beams", "num_return_sequences") and value == 1
        if not (name in _DEFAULTS or name in _WITHOUT_EFFECT or name.startswith("_") or is_neutral):
            raise InputError(f"generation_config's {name} is not supported. Use {', '.join(_DEFAULTS)}.")
    chosen = _DEFAULTS | given
    greedy = SamplingParams(
        max_tokens=chosen["max_new_tokens"],
        temperature=0,
        repetition_penalty=chosen["repetition_penalty"],
        stop_tokens=chat.stop_tokens.union(as_ids(chosen["eos_token_id"])),
        stop_strings=StopStrings(chosen["stop_strings"], chat) if chosen["stop_strings"] else None,
    )
    drawing = {name: chosen[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    return replace(greedy, **drawing) if chosen["do_sample"] else greedy
