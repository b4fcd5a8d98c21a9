"""On a GPU, transformers fetches kernels from the hub by several routes. The hub is offline here, so a fetch raises."""

import gc
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from cuda_paths.shapes import CUDA, lora
from tiny import letter_tokenizer, save_lettered, tiny_model
from transformers.utils import is_kernels_available

from burnish import InputError, Learner, Sequence
from burnish.cli.frozen import FrozenModel
from burnish.model.load import load_model
from burnish.objectives import CrossEntropy
from burnish.rollouts.reward_models import RewardModel

needs_kernels = pytest.mark.skipif(not is_kernels_available(), reason="nothing can be fetched without `kernels`")


@pytest.fixture
def folder(tmp_path):
    return save_lettered(tmp_path / "model", hidden_size=64, head_dim=16, intermediate_size=64)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def trained(source, **options):
    """With dropout, the model is switched to training mode and back."""
    learner = Learner(source, dropout=True, **options)
    learner.forward_backward([Sequence.from_completion([1, 2, 3], [4, 5]).with_columns(weights=1)], CrossEntropy())
    assert not any(getattr(module, "use_kernels", False) for module in learner.model.modules())
    return learner


@pytest.mark.parametrize("given", ["name", "object"])
@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
def test_a_model_and_its_teacher_fetch_nothing(folder, given, adapter):
    load = str if given == "name" else transformers.AutoModelForCausalLM.from_pretrained
    learner = trained(load(folder), peft_config=adapter)
    learner.attach("teacher", load(folder))


@needs_kernels
def test_a_model_that_fetches_as_it_is_built_does_without(tmp_path, monkeypatch):
    config = transformers.RwkvConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    transformers.RwkvForCausalLM(config).save_pretrained(tmp_path)
    fetched = []
    monkeypatch.setattr("transformers.models.rwkv.modeling_rwkv.is_ninja_available", lambda: True)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda name, **_: fetched.append(name))
    load_model(tmp_path, CUDA, torch.float32)
    assert not fetched
    transformers.RwkvForCausalLM(config)
    assert fetched


def test_a_saved_adapter_fetches_nothing(folder, tmp_path):
    Learner(folder, peft_config=lora()).model.save_pretrained(tmp_path / "adapter")
    trained(str(tmp_path / "adapter"))


@pytest.mark.parametrize("given", ["name", "object in training mode"])
def test_a_reward_model_fetches_nothing(folder, given):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).train()
    model.save_pretrained(folder)
    reward = RewardModel(folder if given == "name" else model, device=CUDA)
    assert reward(["1+1="], ["2"]) == [0.0]
    assert not reward.model.train().use_kernels


@pytest.mark.warns("attn_implementation='flash_attention_2' is not used")
def test_a_flash_attention_that_is_not_installed_is_not_fetched(folder):
    learner = trained(folder, model_init_kwargs={"attn_implementation": "flash_attention_2"})
    assert learner.model.config._attn_implementation == "sdpa"


def test_a_models_files_cannot_choose_a_hub_kernel(folder):
    edit_config(folder, attn_implementation="kernels-community/flash-attn2")
    assert trained(folder).model.config._attn_implementation == "sdpa"


@pytest.mark.warns("The fp8 weights are unpacked")
def test_quantized_weights_that_need_hub_kernels_are_unpacked_or_refused(folder):
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    assert type(trained(folder).model.model.layers[0].mlp.up_proj) is torch.nn.Linear
    edit_config(folder, quantization_config={"quant_method": "eetq"})
    with pytest.raises(InputError, match="use_kernels=True"):
        Learner(folder)


@needs_kernels
def test_kernels_that_are_asked_for_are_chosen_on_the_gpu_for_training_and_then_kept(folder, monkeypatch):
    from kernels import Mode

    chosen = []

    def kernelize(model, *, device, mode, **_):
        chosen.append((device, mode))

    monkeypatch.setattr(transformers.integrations.hub_kernels, "_kernels_kernelize", kernelize)
    trained(folder, model_init_kwargs={"use_kernels": True})
    assert [choice for choice in chosen if choice[0] == "cuda"] == [("cuda", Mode.TRAINING)]


@needs_kernels
def test_bitsandbytes_is_imported_out_of_reach_of_the_hub(folder, monkeypatch):
    """Its import fetches a kernel only on some CPUs, so this watches whether it could."""
    reachable = []

    class Watcher:
        def find_spec(self, name, *_):
            if name == "bitsandbytes.backends.cpu.ops":
                reachable.append(sys.modules.get("kernels", "not imported") is not None)

    monkeypatch.setattr(sys, "meta_path", [Watcher(), *sys.meta_path])
    trained(folder, peft_config=lora())
    assert reachable == [False]


@pytest.mark.card("T4", "4090")
def test_load_in_4bit_multiplies_in_the_precision_of_the_run(folder, card):
    policy = FrozenModel(model_name_or_path=folder, load_in_4bit=True).load_policy()
    assert policy.dtype == (torch.float16 if card == "T4" else torch.bfloat16)
    assert policy.layers[0].mlp.up_proj.compute_dtype == policy.dtype


@pytest.mark.warns("4-bit weights are multiplied in fp32")
def test_a_script_is_told_of_transformers_slow_default_for_4_bits(folder):
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True)
    trained(folder, peft_config=lora(), model_init_kwargs={"quantization_config": quantization})


@pytest.mark.parametrize("adapter", [None, lora()], ids=["full", "lora"])
def test_a_model_that_device_map_has_spread_is_gathered_on_the_gpu(folder, adapter):
    places = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": "cpu", "model.norm": "cpu"}
    places |= {"model.rotary_emb": 0, "lm_head": 0}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=places, use_kernels=False)
    assert model.model.norm.weight.is_meta
    assert all(parameter.is_cuda for parameter in trained(model, peft_config=adapter).model.parameters())


def test_a_name_with_a_device_map_is_loaded_on_the_gpu_or_told_how_to_shard(folder):
    options = {"model_init_kwargs": {"device_map": "auto"}}
    assert all(parameter.is_cuda for parameter in trained(folder, **options).model.parameters())
    torch.cuda.set_per_process_memory_fraction(1e-6)
    with pytest.raises(InputError, match=r"does not fit in memory.*Several GPUs.*torchrun"):
        Learner(folder, **options)


def test_4_bit_weights_that_are_stored_as_bf16_train(folder):
    settings = {"bnb_4bit_compute_dtype": "bfloat16", "bnb_4bit_quant_storage": "bfloat16"}
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)}
    learner = trained(folder, peft_config=lora(), model_init_kwargs=options | {"device_map": "auto"})
    assert learner.policy.layers[0].mlp.up_proj.weight.dtype == torch.uint8


@pytest.fixture
def wide_folder(tmp_path):
    """Its 34 million weights are stored in bf16."""
    with torch.device("meta"):
        model = tiny_model(hidden_size=1024, intermediate_size=5120).bfloat16()
    model.to_empty(device="cpu").save_pretrained(tmp_path / "wide")
    return str(tmp_path / "wide")


def test_named_weights_go_straight_to_the_gpu_in_the_dtype_that_is_needed(wide_folder, monkeypatch):
    on_cpu, to = [], transformers.PreTrainedModel.to

    def move(model, *arguments):
        on_cpu.extend(name for name, p in model.named_parameters() if p.is_cpu and "lora" not in name)
        return to(model, *arguments)

    monkeypatch.setattr(transformers.PreTrainedModel, "to", move)
    for options, size in [({"trained": True}, 4), ({"trained": True, "peft_config": lora()}, 2), ({}, 2)]:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model = load_model(wide_folder, CUDA, torch.bfloat16, **options)
        assert torch.cuda.max_memory_allocated() - before == pytest.approx(size * model.num_parameters(), rel=0.1)
        assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
        assert not any({"hf_device_map", "_hf_hook"} & vars(module).keys() for module in model.modules())
        model = None
        gc.collect()
    assert not on_cpu


def test_offloaded_masters_leave_no_block_behind(wide_folder):
    learner = Learner(wide_folder, compile=False)
    learner.offload_optimizer()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < torch.cuda.memory_allocated() + 2 * learner.model.num_parameters()


@pytest.mark.parametrize("given", ["name", "object"])
def test_a_model_that_runs_out_of_memory_as_it_loads_is_refused_and_freed(wide_folder, given):
    source = wide_folder if given == "name" else transformers.AutoModelForCausalLM.from_pretrained(wide_folder)
    torch.cuda.set_per_process_memory_fraction(2**25 / torch.cuda.mem_get_info()[1])
    with pytest.raises(InputError, match=r"wide does not fit on cuda:0.*4 bits") as kept:
        load_model(source, CUDA, torch.bfloat16)
    gc.collect()
    assert isinstance(kept.value.__cause__, torch.OutOfMemoryError)
    assert given == "object" or torch.cuda.memory_allocated() == 0


@pytest.mark.interpreted
@pytest.mark.parametrize("architecture", ["llama", "qwen3_next"])
def test_a_new_head_is_drawn_as_it_is_on_a_cpu(architecture, tmp_path):
    def head(device):
        torch.manual_seed(0)
        return load_model(tmp_path, device, torch.float32, scalar_head=True).score.weight.cpu()

    tiny_model(architecture).save_pretrained(tmp_path)
    assert torch.equal(head(CUDA), head(torch.device("cpu")))


def test_no_room_for_the_working_copies_or_for_a_reward_model_is_refused_too(wide_folder, monkeypatch):
    monkeypatch.setattr("burnish.learner.placement.require_room", lambda *_, **__: None)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(2**25 / total)
    with pytest.raises(InputError, match=r"does not fit on cuda:0.*smaller reward model"):
        RewardModel(wide_folder, letter_tokenizer(), device=CUDA)
    torch.cuda.set_per_process_memory_fraction(1.0)
    model = load_model(wide_folder, CUDA, torch.float32)
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    with pytest.raises(InputError, match="does not fit on cuda:0"):
        Learner(model)
