"""Secrets are planted by every route in a real run. None may be in a file, a tracker, a prompt or the output."""

import base64
import gzip
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from agents import OPTIONS, agent_tokenizer, call, model_for, scripted, tool, user
from resuming import Runs
from transformers import TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState

import burnish
from burnish.cli import main
from burnish.training.checkpoint.trainer_state import restore_callbacks, write_trainer_state

MARK = "Zq81vLm0"  # within every secret. None has a shape that gives it away


def secret(route):
    return f"{route}{MARK}Tt7x"


@dataclass
class JudgedConfig(burnish.GRPOConfig):
    openai_key: str = ""
    judge: dict = field(default_factory=dict)
    judge_url: str = ""
    answer_key: str = "solution"


class Notifier(TrainerCallback, ExportableState):
    def __init__(self, api_key, sent=0):
        self.api_key, self.sent = api_key, sent

    def state(self):
        return {"args": {"api_key": self.api_key}, "attributes": {"sent": self.sent}}

    def on_log(self, args, state, control, **_):
        state.log_history[-1]["note"] = f"sent with {self.api_key}"
        Path("out/argv.txt").write_text(" ".join(sys.argv))  # which W&B records

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2:
            raise ConnectionError(f"https://example.invalid/hook?k={secret('callback')} refused {self.api_key}")


def run():
    """The program under test."""
    [args] = burnish.TrlParser(JudgedConfig).parse_args_and_config()
    given = [args.openai_key, args.judge["headers"]["X-Api-Key"], args.hub_token, secret("address")]
    given += [os.environ[name] for name in ("SEARCH_TOKEN", "JUDGE_PASSWORD", "FROM_FILE_API_KEY")]
    leak = " ".join(given)

    def act():
        raise OSError(f"401 for url: https://example.invalid/find?api_key={secret('tool')}, tried {leak}")

    def fetch():
        return f"Could not log in with {leak}"

    def reward(completions, log_metric, log_extra, **_):
        log_metric(f"judge/{given[0]}", 1)
        log_extra("request", [leak] * len(completions))
        return [{"reward": float(index), "feedback": leak} for index in range(len(completions))]

    tokenizer = agent_tokenizer()
    model_for(tokenizer).save_pretrained("model")
    tokenizer.save_pretrained("model")
    trainer = burnish.GRPOTrainer(
        "model",
        reward,
        args,
        [{"prompt": user("The key is under the mat."), "key": "1"}],
        tools=[tool(act), tool(fetch, "fetch")],
        callbacks=[Notifier(args.openai_key)],
    )
    print(args)
    with scripted(trainer.chat, call("act") + call("fetch"), "So") as asked:
        try:
            trainer.train()
        finally:
            Path("out/prompts.txt").write_text("".join(trainer.chat.decode(prompt.tokens) for prompt in asked))
            trainer.save_model()


def unpacked(page):
    packed = re.findall(rb"H4sI[\w+/=]{20,}", page)
    return b"".join(gzip.decompress(base64.b64decode(each)) for each in packed)


def test_no_secret_leaves_a_run(tmp_path):
    options = OPTIONS | {
        "output_dir": "out",
        "max_steps": 3,
        "max_completion_length": 600,
        "num_generations": 2,
        "log_completions": True,
    }
    options |= {"save_strategy": "steps", "save_steps": 1, "report_to": "tensorboard", "env_file": "secrets.env"}
    options |= {"judge": {"headers": {"X-Api-Key": secret("nested")}}, "env": {"JUDGE_PASSWORD": secret("config")}}
    options |= {"judge_url": f"https://me:{secret('address')}@example.invalid/v1?sig={secret('query')}"}
    options |= {"model_init_kwargs": {"token": secret("model")}, "chat_template_kwargs": {"api_key": secret("chat")}}
    (tmp_path / "run.yaml").write_text(json.dumps(options))
    (tmp_path / "secrets.env").write_text(f"FROM_FILE_API_KEY={secret('file')}")
    flags = ["--config", "run.yaml", "--openai_key", secret("flag"), f"--hub_token={secret('hub')}"]
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"SEARCH_TOKEN": secret("environment"), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, __file__, *flags], cwd=tmp_path, env=variables, capture_output=True)
    assert done.returncode == 1
    assert b"ConnectionError: https://example.invalid/hook?<hidden> refused <hidden>" in done.stderr, done.stderr

    out = tmp_path / "out"
    assert main(["report", str(out), "--output", str(out / "report.html")]) == 0
    found = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    [events] = [name for name in found if "tfevents" in name]
    found |= {"page": unpacked(found["report.html"]), "stdout": done.stdout, "stderr": done.stderr}
    assert [name for name, content in found.items() if MARK.encode() in content] == []
    hiding = "record/run.json record/samples.jsonl record/warnings.jsonl completions.jsonl prompts.txt argv.txt stdout"
    for name in [*hiding.split(), "checkpoint-2/trainer_state.json", "checkpoint-2/run.safetensors", events, "page"]:
        assert b"<hidden>" in found[name], name
    assert b"The key is under the mat." in found["completions.jsonl"]
    assert json.loads(found["record/run.json"])["config"]["answer_key"] == "solution"


REWARDS = """
import os

def judge(completions):
    return [{"reward": 1.0, "feedback": os.environ["JUDGE_TOKEN"]}] * len(completions)

def broken(completions):
    raise ValueError("x" * 180 + os.environ["JUDGE_TOKEN"])

class Task:
    def reset(self):
        raise ValueError(f"{os.environ['JUDGE_TOKEN']} has expired")
"""


def test_no_secret_leaves_burnish_eval(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("JUDGE_TOKEN", secret("early") + "-and-much-longer")
    model_for(tokenizer := agent_tokenizer()).save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("judging.py").write_text(REWARDS)
    Path("rows.jsonl").write_text(json.dumps({"prompt": user("Go")}))
    common = "eval --model_name_or_path model --dataset_name rows.jsonl --max_completion_length 2 --no_bf16"
    for flags, status in {
        "--reward_funcs judging.py:judge --samples_file samples.jsonl": 0,
        "--reward_funcs judging.py:broken": 2,
        "--reward_funcs judging.py:judge --environment_factory judging.py:Task": 2,
    }.items():
        assert main([*common.split(), *flags.split()]) == status
        said = "".join(capsys.readouterr()) + ("" if status else Path("samples.jsonl").read_text())
        assert (MARK in said, "<hidden>" in said) == (False, True)


def test_a_restored_callback_keeps_the_secret_that_its_checkpoint_lacks(tmp_path):
    state = TrainerState()
    write_trainer_state(state, [Notifier(secret("old"), sent=3)], tmp_path)
    restore_callbacks(state, [resumed := Notifier(secret("new"))], wanted=True)
    assert (resumed.api_key, resumed.sent) == (secret("new"), 3)


if __name__ == "__main__":
    run()


def test_log_metrics_prints_no_secret_and_no_escape(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret("metric"))
    Runs(tmp_path)("sft", {}).log_metrics("eval\x1b[2J", {"judge": secret("metric"), "loss": 0.5})
    printed = capsys.readouterr().out
    assert "eval\\x1b[2J metrics" in printed
    assert re.findall(r"(\w+) += +(\S+)", printed) == [("judge", "<hidden>"), ("loss", "0.5")]
