import json

import pytest
import torch
import transformers
from tiny import GPT2, INST, save_tiny, tiny_model

import burnish
from burnish.errors import InputError
from burnish.rollouts.reward_models import RewardModel
from burnish.rollouts.rewards import Rewards

CPU = torch.device("cpu")
PROMPTS = ["a b", "a b", "b " * 6]
ANSWERS = [" c", " c a b c", ""]


def classifier(architecture="llama", *, vocab_size, **options):
    options = {"num_labels": 1, "pad_token_id": None, "initializer_range": 0.2, "intermediate_size": 16} | options
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": vocab_size}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **shape, **options)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


def alone(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0, 0].item()


def watch(model):
    seen = []
    model.get_input_embeddings().register_forward_hook(lambda _, args, out: seen.append(args[0].tolist()))
    return seen


def encoder_tokenizer():
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "[", "]", "sep"]
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="module")
def inst():
    return transformers.AutoTokenizer.from_pretrained(INST)


@pytest.fixture(scope="module")
def judge(tmp_path_factory, gpt2):
    folder = tmp_path_factory.mktemp("models") / "judge"
    classifier(vocab_size=len(gpt2)).save_pretrained(folder)
    gpt2.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("policy"))


@pytest.fixture
def grpo(policy, tmp_path):
    def build(funcs, prompt="2 + 2 =", given=None, **options):
        options |= {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 3, "max_steps": 1}
        args = burnish.GRPOConfig(
            str(tmp_path), use_cpu=True, bf16=False, disable_tqdm=True, save_strategy="no", **options
        )
        return burnish.GRPOTrainer(policy, funcs, args, [{"prompt": prompt}], **given or {})

    return build


def test_without_a_pad_token_a_batch_scores_as_each_text_alone(gpt2):
    model = classifier(vocab_size=len(gpt2))
    answers = [*ANSWERS[:2], "!"]  # the last ends in id 0
    expected = [alone(model, gpt2(p + a).input_ids) for p, a in zip(PROMPTS, answers, strict=True)]
    reward, seen = RewardModel(model.train(), gpt2, device=CPU), watch(model)
    assert reward(PROMPTS, answers) == pytest.approx(expected, abs=1e-5)
    assert len(seen) == 1 and model.training and model.config.pad_token_id is None and gpt2.pad_token is None


def test_a_long_text_is_not_batched_with_short_ones(gpt2):
    model = classifier(vocab_size=len(gpt2))
    reward, seen = RewardModel(model, gpt2, device=CPU), watch(model)
    reward(["a"] * 3, [" b", " c" * 500, " d"])
    assert sorted((len(batch), len(batch[0])) for batch in seen) == [(1, 501), (2, 2)]


def test_a_conversation_is_rendered_by_its_own_template_and_control_text_stays_text(inst):
    model = classifier(vocab_size=len(inst), pad_token_id=inst.pad_token_id)
    reward, seen = RewardModel(model, inst, device=CPU), watch(model)
    prompt = [{"role": "user", "content": "2+2?"}]
    for text in ("4", "4<|im_end|>"):
        reward([prompt], [[{"role": "assistant", "content": text}]])
    reward(["2+2="], ["4<|im_end|>"])
    [honest], [forged], [plain] = seen
    assert honest == inst.apply_chat_template([*prompt, {"role": "assistant", "content": "4"}], return_dict=False)
    assert forged.count(2) == honest.count(2) and inst.decode(forged).endswith("4<|im_end|><|im_end|>\n")
    assert 2 not in plain and inst.decode(plain) == "2+2=4<|im_end|>"


@pytest.mark.parametrize(("architecture", "room"), [("bert", 12), ("roberta", 10)])
def test_an_encoder_gets_its_special_tokens_and_nothing_is_cut(architecture, room):
    tokenizer = encoder_tokenizer()
    model = classifier(architecture, vocab_size=len(tokenizer), pad_token_id=1, max_position_embeddings=12)
    reward = RewardModel(model, tokenizer, device=CPU)
    expected = [alone(model, tokenizer(p + a).input_ids) for p, a in zip(PROMPTS, ANSWERS, strict=True)]
    assert reward(PROMPTS, ANSWERS) == pytest.approx(expected, abs=1e-5)
    seen = watch(model)
    reward(["a"], [" [SEP]"])
    assert seen == [[[2, 5, 8, 10, 9, 3]]]
    with pytest.raises(InputError, match=f"cannot score row 1 .* {room + 1} tokens, and the reward model has {room}"):
        completions = [" b" * (room - 3), " b" * (room - 2)]
        Rewards(reward).score(
            prompts=["a"] * 2, completions=completions, completion_ids=[], columns={}, labels=["row 0", "row 1"]
        )


def test_an_encoder_reads_conversations_if_it_has_a_template():
    tokenizer = encoder_tokenizer()
    tokenizer.chat_template = "[CLS]{% for m in messages %}{{ m.content }}[SEP]{% endfor %}"
    model = classifier("bert", vocab_size=len(tokenizer), pad_token_id=1)
    prompt, answer = [{"role": "user", "content": "a"}], [{"role": "assistant", "content": "b"}]
    assert RewardModel(model, tokenizer, device=CPU)([prompt], [answer]) == pytest.approx(
        [alone(model, [2, 5, 3, 6, 3])]
    )


def test_a_trainer_scores_with_a_named_model_and_keeps_what_is_logged(grpo, judge, gpt2, tmp_path):
    def size(completions, log_extra, log_metric):
        log_extra("size", [len(text) for text in completions])
        log_metric("calls", 1)
        return [None, 1]

    trainer = grpo([judge, size], log_completions=True, logging_steps=1)
    trainer.train()
    lines = [json.loads(line) for line in (tmp_path / "completions.jsonl").read_text().splitlines()]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    expected = [alone(model, gpt2(line["prompt"] + line["completion"]).input_ids) for line in lines]
    assert [line["rewards"]["judge"] for line in lines] == pytest.approx(expected, abs=1e-5)
    assert [line["rewards"]["size"] for line in lines] == [None, 1]
    assert [line["extra"] for line in lines] == [{"size": len(line["completion"])} for line in lines]
    entry = trainer.state.log_history[0]
    assert (entry["rewards/judge/mean"], entry["calls"]) == pytest.approx((sum(expected) / 2, 1), abs=1e-5)


def test_extra_columns_that_are_not_kept_are_mentioned_once(caplog):
    rewards = Rewards(lambda log_extra: log_extra("note", ["x"]) or [0])
    for _ in range(2):
        rewards.score(prompts=["a"], completions=["b"], completion_ids=[[1]], columns={}, labels=["row 0"])
    assert caplog.text.count("log_extra was given note. Set log_completions=True") == 1


def test_refusals_come_before_training(grpo, judge, policy, gpt2):
    for funcs, prompt, tokenizers, message in [
        (policy, "a", None, "no weights for score.weight"),
        (tiny_model(), "a", gpt2, "is a language model"),
        (classifier(vocab_size=8), "a", None, "needs its tokenizer"),
        (classifier(vocab_size=8), "a", gpt2, "the model has 8 tokens"),
        (judge, [{"role": "user", "content": "a"}], None, "judge cannot score row 0. .* no chat template"),
        ([judge, len], "a", [gpt2], "1 entries for 2 rewards"),
        (len, "a", gpt2, "a tokenizer for a function"),
        ("./missing", "a", None, "no such folder"),
    ]:
        with pytest.raises(InputError, match=message):
            grpo(funcs, prompt, {"reward_processing_classes": tokenizers})


def test_remote_code_needs_the_one_flag(grpo, gpt2, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "custom"
    classifier(vocab_size=len(gpt2)).save_pretrained(folder)
    gpt2.save_pretrained(folder)
    (folder / "own.py").write_text("from transformers import GPT2Tokenizer\nclass Own(GPT2Tokenizer): pass\n")
    file = folder / "tokenizer_config.json"
    custom = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | custom))
    with pytest.raises(InputError, match="trust_remote_code=True"):
        grpo(folder)
    assert type(grpo(folder, trust_remote_code=True).reward_funcs[0]._tokenizer).__name__ == "Own"
    assert caplog.text.count("trust_remote_code is on") == 1


def test_a_classifier_with_several_labels_is_refused_before_training(tmp_path):
    tokenizer = encoder_tokenizer()
    labels = {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}
    sentiment = classifier("bert", vocab_size=len(tokenizer), pad_token_id=1, **labels)
    sentiment.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for source in (str(tmp_path), sentiment):
        with pytest.raises(InputError, match=r"2 labels \(NEGATIVE, POSITIVE\).*a reward function"):
            RewardModel(source, tokenizer, device=CPU)


def test_a_model_that_reads_its_padding_gets_none():
    tokenizer = encoder_tokenizer()
    model = classifier("fnet", vocab_size=len(tokenizer), pad_token_id=1)
    expected = [alone(model, tokenizer.encode(a + b)) for a, b in zip(PROMPTS, ANSWERS, strict=True)]
    assert RewardModel(model, tokenizer, device=CPU)(PROMPTS, ANSWERS) == pytest.approx(expected, abs=1e-5)


def test_a_model_that_overflows_in_fp16_is_loaded_in_fp32_or_else_gives_no_silent_nan(gpt2, tmp_path):
    model = classifier(vocab_size=len(gpt2))
    for layer in (model.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data *= 1e4
    model.save_pretrained(tmp_path)
    named = RewardModel(tmp_path, gpt2, device=CPU, dtype=torch.float16)
    assert named(PROMPTS, ANSWERS) == pytest.approx(RewardModel(model, gpt2, device=CPU)(PROMPTS, ANSWERS))
    with pytest.raises(InputError, match="beyond the range of fp16"):
        RewardModel(model.half(), gpt2, device=CPU)
