"""Plain transformers and peft, given a saved folder and no option, have the trained prompt, logits and stop."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from hub_stand_in import TOKEN, standing_in
from reloaded import (
    ASKED,
    LONG_ENOUGH,
    ROWS,
    SIZE,
    STOP,
    assert_as_trained,
    assert_logits,
    logits,
    lora,
    merged,
    save_base,
    trained,
)
from tiny import letter_tokenizer, save_lettered, tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish.distributed.mesh import Parallel
from burnish.learner.megatron.support import require_supported
from burnish.model.load import load_model

TEMPLATE = letter_tokenizer().chat_template
SWITCHED = TEMPLATE.replace("assistant\n", "assistant\n{% if enable_thinking is false %}[]{% endif %}").replace(
    "{{ m.content }}", "{% if m.role == 'assistant' and enable_thinking is false %}[]{% endif %}{{ m.content }}"
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_lettered(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.mark.parametrize("adapted", [False, True], ids=["full", "LoRA"])
@pytest.mark.parametrize("change", ["nothing", "template", "new tokens"])
def test_each_kind_of_export_is_the_trained_model(sft, folder, adapted, change, tmp_path):
    given, options = {"model": folder, "train_dataset": ROWS, "peft_config": lora() if adapted else None}, {}
    if change == "template":
        (file := tmp_path / "chat.jinja").write_text("Be brief." + SWITCHED)
        options = {"chat_template_path": str(file), "chat_template_kwargs": {"enable_thinking": False}}
    if change == "new tokens":
        tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        tokenizer.add_tokens(["hi"])
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64, mean_resizing=False)
        given |= {"model": model, "processing_class": tokenizer}
    trainer = sft(given, save_strategy="steps", save_steps=25, **options | LONG_ENOUGH)
    saved = trained(trainer)
    assert_as_trained(trainer, saved, saved / "checkpoint-25", *([merged(saved)] if adapted else []))
    assert len(list(saved.glob("base-*"))) == (adapted and change != "nothing")
    assert trainer.chat.decode(trainer.chat.prompt(ASKED).tokens).endswith("[]") == (change == "template")


@pytest.mark.parametrize("way", ["tied", "untied", "wrapped by the user", "with rows of its own"])
def test_lora_on_a_base_that_is_given_a_template_learns_to_stop_and_reloads_so(sft, way, tmp_path, caplog):
    given, options = save_base(tmp_path / "base", tied=way != "untied")
    if way == "wrapped by the user":
        given["model"] = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(given["model"]), lora())
    else:
        given["peft_config"] = lora(trainable_token_indices=[9] if way == "with rows of its own" else None)
    trainer = sft(given, **options | LONG_ENOUGH)
    assert "its row is trained" in caplog.text
    saved = trained(trainer)
    answered = torch.tensor([[*trainer.chat.prompt(ASKED).tokens, *trainer.processing_class.encode("k")]])
    assert logits(trainer.model, answered)[0, -1].softmax(-1)[STOP] > 0.8  # it cannot pass 0.2 with five equal rows
    assert_as_trained(trainer, saved, merged(saved))
    [base] = saved.glob("base-*")
    assert (base / "model.safetensors").is_symlink()
    shutil.rmtree(base)
    assert torch.equal(logits(burnish.Learner(saved, bf16=False).model), logits(trainer.model))


def test_a_learner_that_has_only_lora_adapts_the_head_for_the_stop(sft, tmp_path):
    given, options = save_base(tmp_path / "base", tied=True)
    model = load_model(
        given["model"],
        torch.device("cpu"),
        torch.float32,
        peft_config=lora(),
        trained=True,
        stops=[STOP],
        lora_only=True,
    )
    trainer = sft(given | {"model": model}, **options | LONG_ENOUGH)
    require_supported(trainer.model, Parallel())
    assert_as_trained(trainer, trained(trainer))


def test_plain_text_leaves_an_adapter_on_its_own_base_and_without_rows(sft, tmp_path, monkeypatch):
    given, _ = save_base(tmp_path / "base", tied=True)
    tokenizer = AutoTokenizer.from_pretrained(given["model"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(given["model"])
    monkeypatch.chdir(tmp_path)
    config = json.loads(
        (trained(sft({"model": "base", "peft_config": lora()}, max_steps=1)) / "adapter_config.json").read_text()
    )
    assert (config["base_model_name_or_path"], config["trainable_token_indices"]) == (given["model"], None)


def test_an_adapter_whose_options_change_nothing_can_be_moved(sft, folder, tmp_path):
    options = {"tie_word_embeddings": True, "use_cache": False, "attn_implementation": "sdpa"}
    trainer = sft({"peft_config": lora()}, max_steps=1, model_init_kwargs=options)
    assert_logits(trainer, trained(trainer).rename(tmp_path / "moved"))


def test_a_base_that_was_saved_again_in_shards_is_linked_anew(sft, tmp_path):
    given, options = save_base(tmp_path / "base", tied=True)
    sft(given | {"peft_config": lora()}, **options).save_model()
    base = AutoModelForCausalLM.from_pretrained(given["model"])
    (tmp_path / "base/model.safetensors").unlink()
    base.save_pretrained(given["model"], max_shard_size="30KB")
    trainer = sft(given | {"peft_config": lora()}, max_steps=1, **options)
    assert_logits(trainer, trained(trainer))


def test_an_adapter_that_was_unloaded_does_not_replace_its_own_save(sft):
    trainer = sft({"peft_config": lora()}, max_steps=1, learning_rate=0.02)
    saved = trained(trainer)
    trainer.model.merge_and_unload()
    with pytest.raises(burnish.InputError, match="Save before merge_and_unload"):
        trainer.save_model()
    assert_logits(trainer, saved)


def test_an_adapter_that_lies_in_its_bases_folder_is_merged_once_and_into_no_other(sft, folder, tmp_path):
    base = shutil.copytree(folder, tmp_path / "base")
    beside = sft({"model": str(base), "peft_config": lora(init_lora_weights=False)})
    apart = sft({"model": str(base), "peft_config": lora(init_lora_weights=False, target_modules=["v_proj"])})
    apart.save_model()
    beside.save_model(base)
    assert_logits(beside, merged(base))
    assert_logits(apart, merged(apart.args.output_dir))


def test_a_model_from_another_cache_is_copied_with_a_warning_and_one_given_by_name_is_not(
    sft, folder, tmp_path, caplog
):
    cached = tmp_path / "cache/models--org--model"
    shutil.copytree(folder, cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("a" * 40)
    options = {"cache_dir": str(cached.parent), "local_files_only": True}
    sft({"model": "org/model", "peft_config": lora()}, model_init_kwargs=options).save_model(tmp_path / "named")
    assert json.loads((tmp_path / "named/adapter_config.json").read_text())["base_model_name_or_path"] == "org/model"
    assert "copy of its whole base" not in caplog.text
    model, tokenizer = (auto.from_pretrained("org/model", **options) for auto in (AutoModelForCausalLM, AutoTokenizer))
    trainer = sft({"model": model, "processing_class": tokenizer, "peft_config": lora()}, max_steps=1)
    assert "copy of its whole base" in caplog.text
    assert_logits(trainer, trained(trainer))


def test_a_checkpoint_without_the_stops_row_resumes(sft, tmp_path, monkeypatch):
    given, options = save_base(tmp_path / "base", tied=True)
    with monkeypatch.context() as patch:
        patch.setattr("burnish.model.load.train_indistinct_stops", lambda *_, **__: None)
        first = sft(given | {"peft_config": lora()}, max_steps=2, save_strategy="steps", **options)
        first.train()
    again = sft(given | {"peft_config": lora()}, max_steps=2, **options)
    again.train(resume_from_checkpoint=True)
    torch.testing.assert_close(logits(again.model), logits(first.model))
    again.args.max_steps = 4
    again.train(resume_from_checkpoint=True)
    assert not torch.equal(again.model.get_output_embeddings().weight[STOP], first.model.lm_head.weight[STOP])


def test_an_adapter_is_saved_although_its_base_has_gone(sft, tmp_path, caplog):
    given, options = save_base(tmp_path / "base", tied=True)
    trainer = sft(given | {"peft_config": lora()}, max_steps=1, **options)
    (tmp_path / "base").rename(tmp_path / "away")
    saved = trained(trainer)
    assert "no longer at" in caplog.text
    (tmp_path / "away").rename(tmp_path / "base")
    assert_logits(trainer, merged(saved))


def test_a_pushed_adapter_names_the_published_base(sft, tmp_path, monkeypatch):
    given, options = save_base(tmp_path / "base", tied=True)
    with standing_in(monkeypatch) as hub:
        sft(given | {"peft_config": lora()}, hub_token=TOKEN, **options).push_to_hub()
    pushed = hub.files["me/out", "main"]
    assert json.loads(pushed["adapter_config.json"])["base_model_name_or_path"] == given["model"]
    assert not any(name.startswith(("base-", ".")) for name in pushed)
    assert "base-" in (tmp_path / "out/adapter_config.json").read_text()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_second_adapter_keeps_the_first_that_was_merged(sft, folder, wrapped, tmp_path):
    first = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora(init_lora_weights=False))
    base = first.merge_and_unload()
    given = (
        {"model": peft.get_peft_model(base, lora(), "second")} if wrapped else {"model": base, "peft_config": lora()}
    )
    trainer = sft(given, max_steps=2)
    saved = trained(trainer)
    assert_logits(trainer, saved, merged(saved))
    assert_logits(trainer, merged(saved.rename(tmp_path / "moved")))


def _unfrozen(folder):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora())
    model.get_base_model().model.norm.requires_grad_(True)
    return {"model": model}, {}


def _held_by_transformers(folder):
    (model := AutoModelForCausalLM.from_pretrained(folder)).add_adapter(lora(target_modules=["v_proj"]))
    return {"model": model}, {}


def _with_a_row_set_by_hand(folder):
    (model := AutoModelForCausalLM.from_pretrained(folder)).get_input_embeddings().weight.data[9] += 1
    return {"model": model, "peft_config": lora()}, {}


def _never_saved(_):
    model = tiny_model(vocab_size=SIZE, eos_token_id=STOP)
    return {"model": model, "peft_config": lora(), "processing_class": letter_tokenizer()}, {}


def _with_another_config(_):
    return {"peft_config": lora()}, {"model_init_kwargs": {"rms_norm_eps": 0.5}}


def _with_a_random_start(_):
    return {"peft_config": lora(init_lora_weights="pissa_niter_1", r=2)}, {}


def _with_dora(_):
    return {"peft_config": lora(use_dora=True)}, {}


def _with_an_idle_temperature(folder):
    (model := AutoModelForCausalLM.from_pretrained(folder)).generation_config.temperature = 0.6
    return {"model": model}, {}


@pytest.mark.parametrize(
    "make",
    [
        _unfrozen,
        _held_by_transformers,
        _with_a_row_set_by_hand,
        _never_saved,
        _with_another_config,
        _with_a_random_start,
        _with_dora,
        _with_an_idle_temperature,
    ],
)
def test_whatever_was_done_to_a_model_is_saved_with_it(sft, folder, make, tmp_path):
    given, options = make(folder)
    trainer = sft(given, max_steps=2, learning_rate=0.02, **options)
    assert_logits(trainer, saved := trained(trainer))
    again = sft({"model": str(saved)}, max_steps=1, output_dir=str(tmp_path / "again"))
    assert torch.equal(logits(again.model), logits(trainer.model))
    assert_logits(again, trained(again))


def test_a_reward_models_adapter_scores_padded_texts_as_trained(folder, quiet):
    rows = [{"prompt": "a", "chosen": "bc", "rejected": "d"}] * 2
    config = burnish.RewardConfig(**quiet | {"max_steps": 2})
    trainer = burnish.RewardTrainer(folder, config, train_dataset=rows, peft_config=peft.LoraConfig())
    saved = trained(trainer)
    batch = AutoTokenizer.from_pretrained(saved)(["abc", "a"], padding=True, return_tensors="pt")
    for auto in (peft.AutoPeftModelForSequenceClassification, transformers.AutoModelForSequenceClassification):
        torch.testing.assert_close(auto.from_pretrained(saved)(**batch).logits, trainer.model.eval()(**batch).logits)


@pytest.mark.parametrize(
    "variables",
    [
        {"note": 'a "quote", a \\, {{ 1 }}, %} and é😀\n'},
        {"note": {"a": [1, 2.5, None, True]}},
        {"documents": [{"title": "x"}]},
        {"eos_token": "!"},
    ],
)
def test_a_saved_template_has_its_variables_as_defaults(variables, tmp_path):
    tokenizer = letter_tokenizer()
    tokenizer.chat_template = "\n  {% if true %}{{ note }} {{ documents }} {{ eos_token }}{% endif %}" + TEMPLATE
    burnish.Chat(tokenizer, chat_template_kwargs=variables).save(tmp_path)
    render = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template
    assert render(ASKED, tokenize=False) == tokenizer.apply_chat_template(ASKED, tokenize=False, **variables)
    assert render(ASKED, tokenize=False, note="other").startswith("\nother ")


@pytest.mark.parametrize("asked_by", ["every row", "reasoning"])
def test_a_mode_that_the_rows_ask_for_becomes_the_default(sft, asked_by):
    tokenizer = letter_tokenizer()
    if asked_by == "every row":
        tokenizer.chat_template, mode = SWITCHED, {"enable_thinking": False}
        rows = [ROWS[0] | {"chat_template_kwargs": mode}]
    else:
        thought = "{% if thinking and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        template = TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}")
        tokenizer.chat_template, mode = "{% if thinking %}Think.{% endif %}" + template, {"thinking": True}
        rows = [{"messages": [*ASKED, {"role": "assistant", "content": "k", "reasoning_content": "so"}]}]
    trainer = sft({"processing_class": tokenizer, "train_dataset": rows})
    trainer.save_model()
    options = {"add_generation_prompt": True, "tokenize": False}
    found = AutoTokenizer.from_pretrained(trainer.args.output_dir).apply_chat_template(ASKED, **options)
    assert found == tokenizer.apply_chat_template(ASKED, **options, **mode)
    assert found != tokenizer.apply_chat_template(ASKED, **options)
