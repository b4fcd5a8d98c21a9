"""Shows that a refactoring changes no bit: `make test-baseline BASE=<commit>`.

Every method is trained on a tiny model, once by the source of that commit and once by the working tree's. The logs,
the weights and the stored state must be equal, and the earlier checkpoints must resume to the same end.
"""

import argparse
import hashlib
import json
import logging
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import agents
from algorithms.test_every_method import ANSWERED, ASKED, CASES, GROUPS, PAIRED, REWARDED, TAUGHT
from peft import LoraConfig
from safetensors import safe_open
from tiny import save_lettered

import burnish

OPTIONS = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "learning_rate": 1e-2, "warmup_steps": 1}
OPTIONS |= {"max_steps": 4, "logging_steps": 1, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
OPTIONS |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 1}
ACTING = {"model": "agent", "tools": [agents.add]}
FURTHER = {
    "sft, packed": ("SFT", ANSWERED * 4, {"packing": True, "max_length": 80, "load_best_model_at_end": True}, {}),
    "sft, bf16": ("SFT", ANSWERED, {"bf16": True}, {}),
    "dpo, precomputed": ("DPO", PAIRED, {"precompute_ref_log_probs": True}, {}),
    "dpo, synced": ("DPO", PAIRED, SYNCED, {}),
    "grpo, critic": ("GRPO", ASKED, GROUPS | SYNCED | {"advantage_estimator": "gae", "beta": 0.1}, REWARDED),
    "grpo, tools": ("GRPO", ASKED, GROUPS | {"full_determinism": True}, REWARDED | ACTING),
    "gkd, teacher's samples": ("GKD", ANSWERED, {"max_new_tokens": 6, "seq_kd": True}, TAUGHT),
}
FURTHER["sft, packed"][2]["save_steps"] = 2
RUNS = {case: (*given, None) for case, given in (CASES | FURTHER).items()}
RUNS |= {f"{case}, lora": (*CASES[case], LoraConfig(r=4)) for case in ("sft", "dpo", "reward", "grpo", "ppo", "sdft")}
TIMINGS = ("time", "per_second")
VARYING = {"loop", "plans", "id", "started", "ended", "resumed_at", "summary", "versions"}  # times and free memory


def build(case):
    name, rows, options, arguments, peft_config = RUNS[case]
    return getattr(burnish, f"{name}Trainer")(
        args=getattr(burnish, f"{name}Config")(f"runs/{case}", **OPTIONS | options),
        **{"model": "model", "train_dataset": rows, "eval_dataset": rows[:4], "peft_config": peft_config} | arguments,
    )


def digest(content):
    return hashlib.sha256(content).hexdigest()


def outcome(trainer):
    """The logs as text, since NaN is not equal to itself, and hashes of what is stored."""
    trainer.save_model()
    log = [{k: v for k, v in e.items() if not any(t in k for t in TIMINGS)} for e in trainer.state.log_history]
    files = {}
    for path in sorted(Path(trainer.args.output_dir).rglob("*.safetensors")):
        if path.parts[2].startswith("earlier-run"):
            continue
        with safe_open(path, "numpy") as stored:
            tensors = b"".join(name.encode() + stored.get_tensor(name).tobytes() for name in sorted(stored.keys()))
            if path.name == "run.safetensors":
                parts = json.loads(stored.metadata()["tree"])["dict"]
                files |= {f"{path}: {key}": digest(repr(part).encode()) for key, part in parts if key not in VARYING}
        files[str(path)] = digest(tensors)
    facts = json.loads(Path(trainer.args.output_dir, "record", "run.json").read_text())
    files |= {f"run.json: {key}": digest(repr(facts[key]).encode()) for key in facts.keys() - VARYING}
    return {"log": list(map(repr, log)), "files": files}


def trained(case):
    """A run, and then a second one by the same trainer."""
    trainer = build(case)
    trainer.train()
    first = outcome(trainer)
    shutil.copytree(trainer.args.output_dir, f"saved/{case}", dirs_exist_ok=True)
    shutil.rmtree(trainer.args.output_dir)
    trainer.args.max_steps = 2
    trainer.train()
    return {"first": first, "second": outcome(trainer)}


def resumed(case):
    shutil.rmtree(f"runs/{case}")
    trainer = build(case)
    shutil.copytree(f"baseline/{case}", trainer.args.output_dir, dirs_exist_ok=True)
    shutil.rmtree(f"runs/{case}/checkpoint-4")
    warnings, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("burnish").addHandler(handler)
    trainer.train(resume_from_checkpoint=f"runs/{case}/checkpoint-{int(trainer.args.save_steps)}")
    return outcome(trainer), [warning for warning in warnings if "Changed since" in warning]


def record():
    save_lettered(Path("model"))
    save_lettered(Path("teacher"), hidden_size=16, seed=1)
    tokenizer = agents.agent_tokenizer()
    tokenizer.save_pretrained("agent")
    agents.model_for(tokenizer).save_pretrained("agent")
    known = [case for case, (name, *_) in RUNS.items() if hasattr(burnish, f"{name}Trainer")]
    Path("baseline.json").write_text(json.dumps({case: trained(case) for case in known}, indent=1))
    Path("saved").rename("baseline")


def differences(baseline, cases):
    for case in cases:
        found, (again, changes) = trained(case), resumed(case)
        yield from (f"{case}: {change}" for change in changes)
        for run, now in (*found.items(), ("resumed", again)):
            then = baseline[case].get(run, baseline[case]["first"])
            if now["log"] != then["log"]:
                yield f"{case}: the {run} run has other logs."
            for path in sorted({path for path, _ in now["files"].items() ^ then["files"].items()}):
                yield f"{case}: the {run} run has another {path}."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", help="Compare only these runs.")
    asked = parser.parse_args()
    asked.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(asked.folder)
    shutil.rmtree("runs", ignore_errors=True)
    if asked.action == "record":
        record()
    else:
        baseline = json.loads(Path("baseline.json").read_text())  # of the methods that the earlier source has
        cases = asked.cases or list(baseline)
        sys.exit("\n".join(differences(baseline, cases)) or print(f"{len(cases)} runs are unchanged."))
