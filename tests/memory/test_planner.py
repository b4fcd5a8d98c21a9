"""The planner's arithmetic, on the shapes of published models. tests/cuda_paths compares it with real allocations."""

import math
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tiny import tiny_model

from burnish import InputError, Learner
from burnish.distributed.mesh import Parallel
from burnish.model.layers import ActivationSavings
from burnish.model.memory.footprint import Pass
from burnish.model.memory.host import is_on_host
from burnish.model.memory.machine import Machine
from burnish.model.memory.meta import planner_before_loading, size_before_loading
from burnish.model.memory.report import require_room
from burnish.model.memory.sizes import ModelSize
from burnish.model.memory.workload import MemoryOptions, OtherModel, Workload

GIB = 2**30
SHAPES = {
    "1.7b": {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}


def config_of(name):
    return transformers.Qwen3Config(**SHAPES[name], num_key_value_heads=8, tie_word_embeddings=name == "1.7b")


@cache
def size_of(name):
    with torch.device("meta"):
        return ModelSize.of(transformers.AutoModelForCausalLM.from_config(config_of(name)), torch.bfloat16)


def planner(size, gib, length=2048, *, host=math.inf, ranks=1, options=None, **work):
    machine, workload = Machine("cuda", gib * GIB, host=host * GIB), Workload(length, length, **work)
    return planner_before_loading(size, workload, options, machine, Parallel(), ranks, None if ranks > 1 else False)


def test_the_savings_are_taken_in_order_as_memory_shrinks():
    def first_used(condition):
        return max(gib for gib, plan in plans.items() if condition(plan))

    plans = {gib / 2: planner(size_of("1.7b"), gib / 2, 16384).plan() for gib in range(22, 240)}
    roomy = plans[max(plans)]
    assert (roomy.savings, roomy.planner.offloaded) == (ActivationSavings(), False)
    thresholds = [
        first_used(lambda plan: plan.splitting.head_rows < roomy.splitting.head_rows),
        first_used(lambda plan: plan.savings.recomputed),
        first_used(lambda plan: plan.planner.offloaded),
        first_used(lambda plan: plan.savings.offloaded),
        first_used(lambda plan: plan.savings.mlp_tile),
        first_used(lambda plan: not plan.fits),
    ]
    assert thresholds == sorted(set(thresholds), reverse=True)


def test_layers_are_recomputed_before_a_micro_batch_falls_below_2048_tokens():
    plans = [planner(size_of("8b").with_lora(), gib, 128).plan() for gib in range(19, 80)]
    assert {plan.splitting.tokens for plan in plans} == {2048, 4096, 8192}
    assert {plan.splitting.tokens for plan in plans if plan.savings.recomputed} == {2048}


@given(
    name=st.sampled_from(list(SHAPES)),
    adapter=st.booleans(),
    gib=st.floats(4, 160),
    host=st.floats(0, 200),
    length=st.integers(2, 100_000),
)
def test_a_plan_that_fits_stays_within_the_card_and_the_host_and_is_never_refused(name, adapter, gib, host, length):
    chosen = planner(size_of(name).with_lora() if adapter else size_of(name), gib, length, host=host)
    plan = chosen.plan()
    assert plan.host <= host * GIB
    assert chosen.least_peak() <= plan.peak
    if plan.fits:
        assert plan.peak <= gib * GIB
        require_room(chosen, name)


def test_running_out_gives_up_one_thing_after_another_and_then_stops():
    seen = [plan := planner(size_of("1.7b"), 120, 16384).plan()]
    for _ in range(40):
        plan = plan.planner.after_failure(plan.splitting, Pass(16384, is_first=False), divisible=False)
        seen.append(plan)
    assert [each.peak for each in seen] == sorted((each.peak for each in seen), reverse=True)
    assert (plan.savings, plan.planner.offloaded) == (ActivationSavings(28, True, 4096), True)


@pytest.mark.parametrize(
    ("name", "gib", "ranks", "sharded", "offloaded"),
    [
        ("1.7b", 79, 8, False, False),
        ("8b", 79, 8, True, False),
        ("8b", 79, 1, False, True),
        ("8b", 64, 2, False, True),  # where half of the optimizer is still too much
    ],
)
def test_a_model_is_sharded_where_that_spares_it_from_offloading(name, gib, ranks, sharded, offloaded):
    plan = planner(size_of(name), gib, ranks=ranks).plan()
    assert (plan.planner.size.is_sharded, plan.planner.offloaded, plan.fits) == (sharded, offloaded, True)


@pytest.mark.parametrize(
    ("work", "bytes_each"),
    [
        ({"optimizer": "sgd"}, -8),
        ({"optimizer": "adamw_8bit"}, -6 * (1 - 311 / 1721)),  # the embeddings keep theirs in fp32
        ({"others": (OtherModel(),)}, 2),
        ({"others": (OtherModel(is_average=True),)}, 6),
    ],
)
def test_the_optimizer_and_a_reference_are_counted(work, bytes_each):
    size = size_of("1.7b")
    change = planner(size, 200, **work).plan().peak - planner(size, 200).plan().peak
    assert change == pytest.approx(bytes_each * size.trained, rel=1e-3)


def test_a_sampler_takes_what_its_rows_can_fill_or_else_what_is_free():
    size = size_of("8b").with_lora()
    few, many = (planner(size, 79, 64, sampled_rows=256, cached_tokens=tokens).plan() for tokens in (1400, 16000))
    assert few.peak == pytest.approx(size.weight_bytes + 256 * 1400 * 144 * 1024, rel=0.03)
    assert few.peak < many.peak < 79 * GIB


def test_what_the_user_chose_is_kept():
    options = MemoryOptions(512, activation_checkpointing=False, optimizer_offloading=False)
    plan = planner(size_of("1.7b"), 24, options=options).plan()
    assert (plan.splitting.tokens, plan.savings.recomputed, plan.planner.offloaded, plan.fits) == (
        512,
        0,
        False,
        False,
    )
    plan = planner(size_of("1.7b"), 200, options=MemoryOptions(None, None, True, True)).plan()
    assert (plan.savings, plan.planner.offloaded) == (ActivationSavings(28, True), True)


def test_a_refusal_gives_the_size_under_each_remedy():
    with pytest.raises(InputError) as refusal:
        require_room(planner(size_of("8b"), 24, host=32), "8b")
    assert refusal.match(r"8b does not fit.* 2,048 tokens takes at least 1\d\d\.\d GiB, and the GPU has 24.0 GiB")
    assert refusal.match(r"4\d\.\d GiB with 102.3 GiB free on the host, which has 32.0 GiB")
    assert refusal.match(r"1[56]\.\d GiB with LoRA .*; [67]\.\d GiB with LoRA in 4 bits .*; 9\d\.\d GiB with an 8-bit")
    with pytest.raises(InputError, match="GiB with optimizer_offloading unset"):
        require_room(planner(size_of("1.7b"), 24, options=MemoryOptions(optimizer_offloading=False)), "1.7b")


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("kind", ["full", "new adapter", "saved adapter", "one score"])
def test_the_size_from_a_config_is_that_of_the_loaded_model(architecture, kind, tmp_path):
    tiny_model(architecture).save_pretrained(folder := tmp_path / "model")
    auto = transformers.AutoModelForSequenceClassification if kind == "one score" else transformers.AutoModelForCausalLM
    model, loading = auto.from_pretrained(folder, num_labels=1), {"scalar_head": kind == "one score"}
    (folder / "model.safetensors").unlink()
    if "adapter" in kind:
        model = get_peft_model(model, LoraConfig(r=3, target_modules=r".*\.(q_proj|c_attn)", lora_dropout=0.1))
        loading["peft_config"] = LoraConfig(
            r=3, target_modules=r".*\.(q_proj|c_attn)", lora_dropout=0.1, init_lora_weights="pissa"
        )
    if kind == "saved adapter":
        model.save_pretrained(folder := tmp_path / "adapter")
        del loading["peft_config"]
    size = size_before_loading(folder, torch.float32, **loading)
    assert size == ModelSize.of(model, torch.float32)
    assert (size.trained, size.weight_bytes) == (model.num_parameters(only_trainable=True), 4 * model.num_parameters())


def test_loading_options_change_the_size(tmp_path):
    config_of("8b").save_pretrained(tmp_path)
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    options = {"quantization_config": bits, "vocab_size": 1000}
    size = size_before_loading(tmp_path, torch.bfloat16, peft_config=LoraConfig(), init_kwargs=options)
    assert size.frozen_bytes == pytest.approx(4.127 / 8 * 6.946e9 + 2 * 2 * 1000 * 4096, rel=1e-3)
    teacher = size_before_loading(tmp_path, torch.bfloat16, init_kwargs=options)
    assert (teacher.weight_bytes, teacher.trained) == (size.frozen_bytes, 0)


def test_a_model_whose_layers_differ_is_sized_by_the_widest():
    kinds = ["sliding_attention", "full_attention"]
    model = tiny_model("gemma4_text", layer_types=kinds, global_head_dim=16, vocab_size_per_layer_input=64)
    assert Learner(model).memory.planner.size.widths.queries == 16 * model.config.num_attention_heads


def test_weights_that_are_frozen_beside_trained_ones_are_counted_as_they_are_held():
    model = tiny_model().bfloat16()
    model.model.requires_grad_(False)
    size, learner = ModelSize.of(model, torch.bfloat16), Learner(model, bf16=True, optimizer_offloading=True)
    assert size.weight_bytes == 6 * model.num_parameters()
    assert size.master_bytes == sum(each.nbytes for each in learner.model.parameters() if is_on_host(each))
