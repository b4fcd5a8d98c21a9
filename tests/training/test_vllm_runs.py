"""Trainers that sample on stand-in vLLM servers."""

import json
import runpy
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import agents
import numpy as np
import pictured
import pytest
import torch
import transformers
from algorithms.test_every_method import ASKED, CASES
from peft import LoraConfig
from resuming import Runs, checkpoint, trained, weights
from tiny import save_lettered
from training.test_staleness import at_step_end, logged, prompts, watched
from transformers import HfArgumentParser
from vllm_stand_in import StandIn, killed_and_replaced, until

import burnish
from burnish import InputError
from burnish.cli import main
from burnish.errors import SamplerLostError
from burnish.sampling.vllm import pool

STEPS = {"max_steps": 3, "logging_steps": 1, "save_steps": 0, "per_device_train_batch_size": 8}
KINDS = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def serve(runs, monkeypatch):
    monkeypatch.setattr(pool, "_POLL_SECONDS", 0.02)
    with ExitStack() as stack:
        yield lambda model=runs.model, **flags: stack.enter_context(StandIn(model, **flags))
    assert not [thread for thread in threading.enumerate() if thread.name == "burnish-vllm"]


def on(*servers):
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": ",".join(s.url for s in servers)}


def grpo(runs, options, *, lora=False, **arguments):
    """A trainer that keeps its weights after each step, under the step's number."""
    adapter = LoraConfig(r=4, init_lora_weights=False) if lora else None
    trainer = watched(runs("grpo", STEPS | options, **{"peft_config": adapter, "train_dataset": ASKED} | arguments))
    trainer.learner.snapshot("0")
    trainer.add_callback(at_step_end(lambda step, _: trainer.learner.snapshot(str(step))))
    return trainer


def wrote(trainer, version, sequences):
    """For each of their targets, whether these weights give it the server's logprob."""
    scores = torch.cat([each.logprobs for each in trainer.learner.forward(sequences, weights=str(version))])
    return np.abs(scores.numpy() - np.concatenate([s.columns["sampler_logprobs"] for s in sequences])) < 1e-3


def assert_on_policy(trainer, first=0):
    for step, sequences in enumerate(trainer.steps, first):
        assert wrote(trainer, step, sequences).all()
        assert step == first or not wrote(trainer, step - 1, sequences).all(), "stale weights would have passed"


def dying(server, after):
    """It dies in the middle of a sample, once it has answered so many requests."""
    server.on_token = lambda _: len(server.answered) >= after and server.kill()
    return server


def test_a_server_is_sent_the_weights_again_once_a_callback_has_edited_them(runs, serve):
    class Flip(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.model.norm.weight.data.neg_()

    options = on(serve()) | {"eval_strategy": "steps", "eval_steps": 1, "learning_rate": 0.0, "max_steps": 2}
    trainer = grpo(runs, options, train_dataset=ASKED[:2], eval_dataset=ASKED[5:6])
    trainer.add_callback(Flip())
    trainer.train()
    gaps = [entry[name] for entry in trainer.state.log_history for name in entry if name.endswith("difference/max")]
    assert gaps and max(gaps) < 1e-3


@KINDS
def test_grpo_trains_on_what_a_server_writes_with_the_weights_of_each_step(runs, serve, lora):
    server = serve()
    options = on(server) | {"eval_strategy": "steps", "eval_steps": 1}
    trainer = trained(lambda: grpo(runs, options, lora=lora, train_dataset=ASKED[:2], eval_dataset=ASKED[5:6]))
    assert_on_policy(trainer)
    assert len(server.answered) == 3 * 2 + 3, "evaluation samples there too"
    sent = server.routes.count("/v1/load_lora_adapter"), server.routes.count("/pause")
    assert sent == ((3 + 4, 0) if lora else (0, 4)), "three trials, and then each version is sent once"
    assert not server.adapters and not list(Path(trainer.args.output_dir).glob("burnish-*"))
    assert trainer.evaluate()["eval_reward"] == trainer.state.log_history[-3]["eval_reward"]
    trainer.train()
    seeds = [body["sampling_params"]["seed"] for body in server.answered]
    assert len(set(seeds)) == 2 * 3 * 2 + 1, "a second run has new random numbers, and evaluation the same"


@pytest.mark.parametrize(
    "case",
    "rloo dppo gfpo grpo_with_replay_buffer online_dpo ppo distillation gkd sdft sdpo".split(),  # noqa: SIM905
)
def test_other_methods_sample_on_servers(runs, serve, case, monkeypatch):
    monkeypatch.delattr(burnish.Sampler, "generate")
    server, own = serve(), {"gkd": {"lmbda": 1.0}, "dppo": {"divergence_type": "binary_tv"}}.get(case, {})
    trained(lambda: runs(case, STEPS | on(server) | {"max_steps": 1} | own))
    assert server.answered


def test_a_rollout_func_is_never_left_to_sample_the_base_of_an_adapter(runs, serve):
    server = serve()

    def rollouts(prompts, trainer):
        asked = [trainer.chat.prompt(prompt).tokens.tolist() for prompt in prompts]
        written = [[3 + index] * 2 for index in range(len(asked))]
        logprobs = [server.logprobs(a + w)[-2:] for a, w in zip(asked, written, strict=True)]
        return {"prompt_ids": asked, "completion_ids": written, "logprobs": logprobs}

    with pytest.raises(InputError, match=r'base model\. Set vllm_weight_transfer="merged"'):
        grpo(runs, on(server), lora=True, rollout_func=rollouts).train()
    merged = on(server) | {"vllm_weight_transfer": "merged", "max_steps": 2}
    assert_on_policy(trained(lambda: grpo(runs, merged, lora=True, rollout_func=rollouts)))


def test_a_configs_sampling_options_reach_the_server(runs, serve):
    server, chosen = serve(), {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.1}
    runs("online_dpo", STEPS | on(server) | chosen | {"max_steps": 1}).train()
    sent = chosen | {"n": 2, "max_tokens": 6, "stop_token_ids": [0], "ignore_eos": True}
    assert server.requests and all(sent.items() <= body["sampling_params"].items() for body in server.requests)


def test_turns_that_were_drawn_under_filters_are_scored_among_the_same_tokens(serve, tmp_path):
    class Nagging:
        def reset(self):
            pass

        @burnish.responder
        def respond(self, messages):
            return "Again."

    tokenizer = agents.agent_tokenizer()
    model = agents.model_for(tokenizer, num_hidden_layers=1)
    model.lm_head.register_forward_hook(lambda *call: call[-1].index_fill(-1, torch.tensor(tokenizer.eos_token_id), 3))
    options = on(serve(model, sampling_mask=True)) | {"top_k": 20, "top_p": 0.8, "max_turns": 3}
    options |= {"max_completion_length": 400}
    given = {"model": model, "environment_factory": Nagging, "peft_config": LoraConfig(r=4, init_lora_weights=False)}
    trainer = agents.build(tmp_path, options=options, **given)
    trainer.train()
    logs = trainer.state.log_history[0]
    assert logs["episodes/mean_turns"] == 3 and logs["sampling/sampling_logp_difference/max"] < 1e-3


def test_weights_other_than_the_policy_are_sampled_here(runs, serve, caplog):
    server = serve()
    trained(lambda: runs("ssd", STEPS | on(server) | {"max_steps": 1}))
    assert not server.routes and "use_vllm has no effect without samples from the model that is trained" in caplog.text


def test_colocate_is_the_built_in_sampler_and_says_so_once(runs, caplog):
    colocated, plain = (trained(lambda v=v: runs("rloo", {"use_vllm": v, "max_steps": 1})) for v in (True, False))
    assert torch.equal(weights(colocated), weights(plain))
    assert caplog.text.count('"colocate" samples with the built-in engine') == 1


def test_every_config_that_samples_has_the_options_and_hides_a_password():
    secret = {
        "use_vllm": True,
        "vllm_mode": "server",
        "vllm_server_base_url": "http://a.invalid,http://me:SECRET@b.invalid",
    }
    for name in {name for name, *_ in CASES.values()} - {"SFT", "DPO", "ORPO", "CPO", "KTO", "Reward"}:
        args = getattr(burnish, f"{name}Config")(**secret)
        assert "SECRET" not in f"{args} {args.to_json_string()} {args.to_sanitized_dict()}"
        with pytest.raises(InputError, match="vllm_structured_outputs_regex is not supported"):
            getattr(burnish, f"{name}Config")(use_vllm=True, vllm_structured_outputs_regex="a+")


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        (None, {}, "logprobs"),
        ({"max_model_len": 200}, {"max_completion_length": 300}, r"--max-model-len 3\d\d or more"),
        ({}, {"temperature": 3.0}, "from 0.01 to 2"),
        ({"is_frozen": True}, {"vllm_server_timeout": 0.2}, "No vLLM server has been usable.*in time"),
    ],
)
def test_a_wrong_model_or_server_is_refused_before_anything_is_written(runs, serve, tmp_path, flags, options, words):
    server = serve(save_lettered(tmp_path, num_hidden_layers=1, seed=7)) if flags is None else serve(**flags)
    trainer = grpo(runs, on(server) | options, lora=True)
    with pytest.raises(InputError, match=words):
        trainer.train()
    assert not server.requests and not server.adapters and not list(Path(trainer.args.output_dir).glob("*"))


def test_images_are_refused_before_training(serve, tmp_path):
    model, server = pictured.save_seeing(tmp_path / "model", pictured.small_processor()), serve()
    with pytest.raises(InputError, match=r"image or a video in .*leave out use_vllm"):
        pictured.build("GRPO", model, [pictured.says(pictured.noise(0), "What?")], tmp_path, options=on(server))


def test_a_server_that_dies_in_a_step_loses_no_episode_and_gets_the_adapter_again(runs, serve, caplog):
    unbroken = trained(lambda: grpo(runs, on(serve()) | {"max_steps": 4}, lora=True))
    lost, other = dying(serve(), after=1), serve()

    def revive(step, _):
        if step == 2:
            lost.on_token = None
            lost.start()
            until(lambda: "has the present weights" in caplog.text)

    broken = grpo(runs, on(lost, other) | {"max_steps": 4}, lora=True, callbacks=[at_step_end(revive)])
    broken.train()
    assert f"{lost.url} is left out" in caplog.text
    assert (len(lost.requests), len(lost.answered), len(other.answered)) == (4, 3, 5)
    assert torch.equal(weights(broken), weights(unbroken))
    assert_on_policy(broken)


def test_a_server_whose_process_is_killed_in_a_step_loses_no_episode_and_is_replaced(runs, serve, caplog):
    with killed_and_replaced(runs.model, after=1) as (url, process, replace):
        unbroken, other = trained(lambda: grpo(runs, on(serve()) | {"max_steps": 4})), serve()

        def swap(step, _):
            if step == 2:
                replace()
                until(lambda: "has the present weights" in caplog.text)
                other.kill()

        options = on(other) | {"vllm_server_base_url": f"{url},{other.url}", "max_steps": 4}
        broken = trained(lambda: grpo(runs, options, callbacks=[at_step_end(swap)]))
        assert process.exitcode == -signal.SIGKILL and len(other.answered) == 3
    assert torch.equal(weights(broken), weights(unbroken))
    assert_on_policy(broken)


@pytest.mark.parametrize("staleness", [0, 2])
def test_tool_episodes_stay_on_one_server_until_it_dies(serve, tmp_path, staleness):
    tokenizer = agents.agent_tokenizer()

    def script(prompt):
        turn = "Done." if tokenizer.decode(prompt).count("<call>") == 2 else agents.call("add", a=1, b=2)
        return tokenizer.encode(turn + agents.END)

    lost, other = (serve(agents.model_for(tokenizer, num_hidden_layers=1), script=script) for _ in range(2))
    options = on(dying(lost, after=2), other) | {"per_device_train_batch_size": 4, "max_staleness": staleness}
    options |= {"max_completion_length": 400}
    given = {"model": agents.model_for(tokenizer, num_hidden_layers=1), "tools": [agents.add]}
    rows = [{"prompt": agents.user(text)} for text in "XY"]
    trainer = agents.build(tmp_path, options=options, train_dataset=rows, **given)
    trainer.train()
    [scored] = trainer.scored
    assert [[message["content"] for message in each[1::2]] for each in scored.completions] == [["3", "3"]] * 4
    assert len(lost.requests) > len(lost.answered) == 2 and len(other.answered) == 4 * 3 - 2
    assert len({"X" in tokenizer.decode(body["token_ids"]) for body in lost.requests}) == 1


@KINDS
def test_no_trained_token_is_older_than_max_staleness(runs, serve, lora):
    servers = serve(token_seconds=0.01), serve()
    trainer = trained(lambda: grpo(runs, on(*servers) | {"max_staleness": 2, "max_steps": 6}, lora=lora))
    for step, sequences in enumerate(trainer.steps):
        assert np.any([wrote(trainer, v, sequences) for v in range(max(step - 2, 0), step + 1)], axis=0).all()
    assert max(logged(trainer, "staleness/max")) == 2


@pytest.mark.parametrize("when", ["training", "evaluation"])
def test_with_no_server_left_the_run_saves_and_goes_on_from_there(runs, serve, when):
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4}
    unbroken = trained(lambda: grpo(runs, on(serve()) | options, eval_dataset=ASKED[:1]))
    lost = dying(serve(), after=4 if when == "evaluation" else 5)
    broken = grpo(runs, on(lost) | options | {"vllm_server_timeout": 2}, eval_dataset=ASKED[:1])
    with pytest.raises(SamplerLostError, match=r"^No vLLM server .* Stopped after step 2, and saved"):
        broken.train()
    resumed = grpo(runs, on(serve()) | options | {"output_dir": broken.args.output_dir}, eval_dataset=ASKED[:1])
    resumed.train(resume_from_checkpoint=checkpoint(broken, 2))
    assert prompts(broken) + prompts(resumed) == prompts(unbroken)
    assert torch.equal(weights(resumed), weights(unbroken))
    rewards = [[entry.get("eval_reward") for entry in t.state.log_history] for t in (resumed, unbroken)]
    assert rewards[0] == rewards[1]


def test_a_request_that_is_refused_later_loses_no_step(runs, serve):
    server = serve()
    server.faults.extend([None] * 4 + [400])
    broken = grpo(runs, on(server) | {"max_steps": 4})
    with pytest.raises(InputError, match=r"refused a request: It went wrong.* Stopped after step 2, and saved"):
        broken.train()
    assert Path(checkpoint(broken, 2)).is_dir()


def test_a_run_that_loses_its_servers_with_batches_in_flight_skips_and_repeats_no_prompt(runs, serve):
    options = {"max_staleness": 2, "max_steps": 6}
    unbroken = trained(lambda: grpo(runs, options))
    lost = dying(serve(), after=8)
    broken = grpo(runs, on(lost) | options | {"vllm_server_timeout": 2})
    with pytest.raises(SamplerLostError, match=r"Stopped after step [2-4], and saved"):
        broken.train()
    assert len(lost.requests) > 2 * broken.state.global_step
    resumed = grpo(runs, on(serve()) | options | {"output_dir": broken.args.output_dir})
    resumed.train(resume_from_checkpoint=True)
    assert prompts(broken) + prompts(resumed) == prompts(unbroken)


def test_the_command_ends_with_status_2_and_shows_no_password(runs, serve, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "SECRET")
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ASKED))
    Path("marks.py").write_text("def reward(completions):\n    return [len(set(str(c))) for c in completions]")
    words = f"""grpo --model_name_or_path {runs.model} --dataset_name rows.jsonl --output_dir out --max_steps 3
        --use_cpu --reward_funcs marks.py:reward --max_completion_length 4 --use_vllm --vllm_mode server --bf16 false
        --vllm_server_timeout 2 --vllm_server_base_url""".split()
    lost, other = (server.url.replace("//", "//me:SECRET@") for server in (dying(serve(), after=1), serve()))
    assert main([*words, lost]) == 2
    said = capsys.readouterr().err
    assert "burnish: error: No vLLM server has been usable for 2 s" in said and "--resume_from_checkpoint" in said
    assert main([*words, f"{lost},{other}", "--resume_from_checkpoint"]) == 0
    assert "after step 1 of 3" in caplog.text and "Changed since" not in caplog.text
    assert "SECRET" not in said + "".join(capsys.readouterr()) + caplog.text
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.parametrize("how", ["flag", "yaml"])
def test_the_command_takes_the_addresses_as_a_list(runs, serve, tmp_path, monkeypatch, how):
    monkeypatch.chdir(tmp_path)
    servers = serve(), serve()
    first, second = (server.url.replace("//", "//me:SECRET@") for server in servers)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ASKED))
    Path("run.yaml").write_text(f"vllm_server_base_url:\n  - {first}\n  - {second}\n")
    words = f"""distillation --model_name_or_path {runs.model} --teacher_model_name_or_path {runs.teacher} --use_cpu
        --dataset_name rows.jsonl --output_dir out --max_steps 1 --max_completion_length 2 --bf16 false --use_vllm
        --vllm_mode server {"--config run.yaml" if how == "yaml" else f"--vllm_server_base_url {first}, {second}"}"""
    assert main(words.split()) == 0
    assert all(server.answered for server in servers)
    assert not [path for path in Path("out").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


def test_transformers_own_parser_reads_the_addresses():
    [args] = HfArgumentParser(burnish.GRPOConfig).parse_args_into_dataclasses(["--vllm_server_base_url", "a.invalid"])
    assert args.vllm_addresses == ["a.invalid"]


def test_a_port_in_the_host_is_refused_by_the_options_name():
    with pytest.raises(InputError, match="vllm_server_host is more than a host"):
        burnish.GRPOConfig(use_vllm=True, vllm_mode="server", vllm_server_host="sampler.invalid:8001")


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [({"max_model_len": 200}, {"max_new_tokens": 300}, "--max-model-len"), ({}, {"temperature": 3.0}, "0.01 to 2")],
)
def test_gkd_checks_the_servers_before_it_trains_on_the_datasets_answers(runs, serve, flags, options, words):
    trainer = runs("gkd", STEPS | on(serve(**flags)) | options | {"lmbda": 1e-6})
    with pytest.raises(InputError, match=words):
        trainer.train()
    assert not trainer.state.global_step


def test_an_evaluation_prompt_that_a_server_has_no_room_for_is_refused_before_training(runs, serve):
    server, long = serve(max_model_len=100), [{"prompt": [{"role": "user", "content": "ab" * 60}]}]
    trainer = grpo(runs, on(server) | {"eval_strategy": "steps", "eval_steps": 2}, eval_dataset={"a": ASKED, "b": long})
    with pytest.raises(InputError, match="--max-model-len"):
        trainer.train()
    assert not server.requests


def test_a_server_needs_no_room_for_text_that_it_is_not_sent(runs, serve):
    options = STEPS | on(serve(max_model_len=100)) | {"max_steps": 1}
    hinted = [row | {"privileged_context": "ab" * 60} for row in ASKED[:4]]
    answered = [row | {"completion": [{"role": "assistant", "content": "ab" * 60}]} for row in ASKED[:4]]
    runs("gkd", options | {"lmbda": 1.0}, train_dataset=answered).train()
    runs("sdft", options, train_dataset=hinted).train()
    server = serve(max_model_len=100)
    with pytest.raises(InputError, match="--max-model-len"):
        runs("sdft", options | on(server) | {"generate_from_teacher": True}, train_dataset=hinted).train()
    assert not server.requests


def test_several_evaluation_sets_get_the_weights_once(runs, serve):
    server, options = serve(), {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2}
    grpo(runs, on(server) | options, eval_dataset={"a": ASKED[:1], "b": ASKED[1:2]}).train()
    assert server.routes.count("/pause") == 3


def test_the_server_pool_needs_no_module_that_windows_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.delattr("os.sysconf")
    assert runpy.run_path(pool.__file__)["ServerPool"]([], None, rank=0, timeout=1, context=0)
