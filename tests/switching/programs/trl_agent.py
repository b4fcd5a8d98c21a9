"""In the style of TRL's examples/scripts/grpo_agent.py."""

import contextlib
import signal
import sqlite3

from datasets import load_dataset
from trl import GRPOConfig, GRPOTrainer, ModelConfig, ScriptArguments, TrlParser


def give_up(*_):
    raise TimeoutError("The query is too slow.")


def ask(sql: str) -> str:
    """
    Read from the table of sums.

    Args:
        sql: The query.

    Returns:
        Its rows.
    """
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(5)
    try:
        with contextlib.closing(sqlite3.connect("file:sums.db?mode=ro", uri=True)) as database:
            return str(database.execute(sql).fetchall())
    finally:
        signal.alarm(0)


def correctness(completions, answer, **kwargs):
    return [float(wanted in turns[-1]["content"].lower()) for turns, wanted in zip(completions, answer, strict=True)]


def structure(completions, **kwargs):
    return [0.1 * sum(turn.get("role") == "tool" for turn in turns) for turns in completions]


def evidence(completions, **kwargs):
    scores = []
    for turns in completions:
        calls = [call for turn in turns for call in turn.get("tool_calls") or []]
        queries = [call["function"]["arguments"].get("sql", "") for call in calls]
        results = [turn["content"] for turn in turns if turn.get("role") == "tool" and turn.get("content")]
        print("tool results:", results)
        scores.append(sum("where" in query.lower() for query in queries) - sum("error" in str(r) for r in results))
    return scores


script, config, network = TrlParser((ScriptArguments, GRPOConfig, ModelConfig)).parse_args_and_config()
rows = load_dataset(script.dataset_name, split="train")
with contextlib.closing(sqlite3.connect("sums.db")) as connection:
    rows.to_pandas().to_sql("sums", connection, if_exists="replace", index=False)
rows = rows.filter(lambda row: row["question"].startswith("What"))
rows = rows.map(lambda row: {"prompt": [{"role": "user", "content": row["question"]}]}, remove_columns=["question"])
config.chat_template_kwargs = {"enable_thinking": False}

trainer = GRPOTrainer(
    model=network.model_name_or_path,
    train_dataset=rows,
    eval_dataset=None,
    tools=[ask],
    reward_funcs=[correctness, structure, evidence],
    args=config,
)
trainer.train()
trainer.save_model(config.output_dir)
if config.push_to_hub:
    trainer.push_to_hub(dataset_name=script.dataset_name)
