"""Further layouts, architectures and settings of one learner on several ranks. `make test-parallel` runs these."""

import os
from types import SimpleNamespace

import pytest
import torch
from learner_steps import assert_same, failing_compiler, next_norm, save, sequences, train
from ranks import on_ranks
from tiny import tiny_model

from burnish import Learner, Parallel
from burnish.errors import InputError
from burnish.learner import compiling, placement
from burnish.model.memory import footprint
from burnish.model.memory.machine import Machine
from burnish.objectives import CrossEntropy

FSDP, TENSOR = Parallel(shard=True), Parallel(tensor=2)
CASES = {
    "offloaded, kept gathered": (2, Parallel(shard=True, reshard_after_forward=False, cpu_offload=True), "qwen3", {}),
    "hybrid": (4, Parallel(shard=True, replicas=2), "qwen3", {}),
    "fsdp and tensor": (4, Parallel(shard=True, tensor=2), "qwen3", {}),
    "three ranks": (3, FSDP, "llama", {}),
    "recomputed": (2, FSDP, "gemma2", {"activation_checkpointing": True}),
    "recomputed, tensor": (2, TENSOR, "gemma2", {"activation_checkpointing": True}),
    "rows": (2, FSDP, "lfm2", {}),
    "experts": (2, FSDP, "qwen3_moe", {"router_aux_loss_coef": 0.0}),
    "experts, tensor": (2, TENSOR, "qwen3_moe", {"router_aux_loss_coef": 0.0}),
    "a table of positions": (2, FSDP, "gpt2", {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_update_of_one_process(tmp_path, case):
    size, parallel, architecture, options = CASES[case]
    folder, adapters = save(tmp_path, architecture), (False,) if "moe" in architecture else (False, True)
    expected = [train(folder, lora, None, **options) for lora in adapters]
    for found in on_ranks(size, lambda: [train(folder, lora, parallel, **options) for lora in adapters]):
        for ours, plain in zip(found, expected, strict=True):
            assert_same(ours, plain)


def test_bf16_agrees_to_its_precision(tmp_path):
    folder = save(tmp_path)
    for found in on_ranks(2, lambda: train(folder, False, FSDP, bf16=True)):
        assert_same(found, train(folder, False, None, bf16=True), tolerance=0.1)


def test_compiled_layers_are_used_under_fsdp(tmp_path):
    folder = save(tmp_path)

    def work():
        learner = Learner(folder, bf16=False, compile=True, parallel=FSDP)
        learner.forward_backward(sequences([3, 9]), CrossEntropy())
        return len(learner.policy.kernels.forwards), learner.optim_step()["grad_norm"]

    plain = Learner(folder, bf16=False)
    plain.forward_backward(sequences([3, 9]), CrossEntropy())
    assert on_ranks(2, work, seconds=500) == [(2, pytest.approx(plain.optim_step()["grad_norm"], rel=1e-4))] * 2


@pytest.mark.parametrize("fits", [True, False])
def test_gradients_are_reduced_once_if_they_fit_whole(tmp_path, monkeypatch, fits):
    folder = save(tmp_path)
    monkeypatch.setattr(footprint, "_DEFERRED_SHARE", 0.25 * fits)

    def work():
        learner = Learner(folder, bf16=False, micro_batch_tokens=8, parallel=FSDP)
        with torch.profiler.profile() as profile:
            learner.forward_backward(sequences([9] * 6), CrossEntropy())
        reductions = sum(event.name.startswith("FSDP::post_backward_reduce") for event in profile.events())
        return reductions, train(folder, False, FSDP)

    for reductions, found in on_ranks(2, work):
        assert reductions == 3 * (1 if fits else 3)  # two layers and the root, in three micro-batches
        assert_same(found, train(folder, False, None))


def test_a_model_is_sharded_only_if_it_does_not_fit(tmp_path, monkeypatch):
    folder = save(tmp_path)

    def work():
        fitting = Learner(folder, parallel=Parallel()).policy.sharded
        monkeypatch.setattr(Machine, "present", lambda *_: Machine("cpu", 1000, reclaimable=2**40))
        return fitting, Learner(folder, parallel=Parallel()).policy.sharded

    assert on_ranks(2, work) == [(False, True)] * 2


@pytest.mark.parametrize("parallel", [Parallel(), FSDP, TENSOR])
def test_ranks_start_from_the_first_ones_model_and_agree_under_dropout(parallel):
    def work():
        model = tiny_model("qwen3", seed=int(os.environ["RANK"]), attention_dropout=0.5)
        learner = Learner(model, bf16=False, parallel=parallel)
        start = torch.cat([tensor.flatten() for _, tensor in learner.policy.export()])
        learner.forward_backward(sequences([3, 9]), CrossEntropy())
        learner.optim_step()
        return start, torch.cat([tensor.flatten() for _, tensor in learner.policy.export()])

    (start, end), (_, other) = on_ranks(2, work)
    assert torch.equal(start, torch.cat([p.flatten() for p in tiny_model("qwen3").parameters()]))
    assert torch.equal(end, other)
    assert not torch.equal(start, end)


def test_a_model_without_a_tensor_plan_is_refused():
    def work():
        with pytest.raises(InputError, match="no tensor-parallel plan"):
            Learner(tiny_model("gpt2"), parallel=TENSOR)

    on_ranks(2, work)


@pytest.mark.parametrize("stage", ["forward", "backward", None])
@pytest.mark.parametrize("defers", [True, False])
@pytest.mark.parametrize(("size", "parallel"), [(3, FSDP), (4, Parallel(shard=True, replicas=2))], ids=["3", "hybrid"])
def test_sharded_ranks_go_on_whichever_of_them_cannot_compile(tmp_path, monkeypatch, stage, defers, size, parallel):
    def work():
        learner = Learner(folder, bf16=False, compile=True, parallel=parallel)
        return len(learner.policy.kernels.forwards), next_norm(learner)

    folder = save(tmp_path)
    monkeypatch.setattr(footprint, "_DEFERRED_SHARE", 0.25 * defers)
    monkeypatch.setattr(compiling, "compiled_kernels", failing_compiler(stage, ranks=(0, 2)))
    expected = int(stage is None), pytest.approx(next_norm(Learner(folder, bf16=False)), rel=1e-4)
    assert on_ranks(size, work) == [expected] * size


def test_sharded_ranks_forget_what_an_interrupted_step_left_behind(tmp_path):
    class Interrupted(CrossEntropy):
        def __call__(self, scores, batch):
            if calls:
                raise KeyboardInterrupt
            calls.append(batch)
            return super().__call__(scores, batch)

    def work():
        learner = Learner(folder, bf16=False, micro_batch_tokens=8, parallel=FSDP)
        with pytest.raises(KeyboardInterrupt):
            learner.forward_backward(sequences([9] * 6), Interrupted())
        learner.zero_grad()
        return next_norm(learner)

    folder, calls = save(tmp_path), []
    assert on_ranks(2, work) == [pytest.approx(next_norm(Learner(folder, bf16=False)), rel=1e-4)] * 2


def test_a_learner_takes_the_gpu_of_its_rank_and_refuses_to_share_one(monkeypatch):
    def work(gpus):
        torch.distributed.init_process_group("gloo")
        selected = [0]
        with monkeypatch.context() as patch:
            for name, stand_in in {
                "is_available": lambda: True,
                "is_bf16_supported": lambda **_: True,
                "device_count": lambda: gpus,
                "set_device": selected.append,
                "current_device": lambda: selected[-1],
                "get_device_properties": lambda device: SimpleNamespace(uuid=device.index),
            }.items():
                patch.setattr(torch.cuda, name, stand_in)
            try:
                return str(placement.Placement.choose(None, None, Parallel()).device)
            except InputError as error:
                return str(error)

    assert on_ranks(2, lambda: work(2)) == ["cuda:0", "cuda:1"]
    assert all("Ranks 0 and 1 are on the same GPU" in said for said in on_ranks(2, lambda: work(1)))
