"""Where the tokenizer, the template and the pad, eos and stop ids come from, and what is saved."""

import json

import pytest
from chat.corpus import byte_tokenizer
from peft import LoraConfig, get_peft_model
from tiny import BASE, GPT2, INST, VLM, tiny_model
from transformers import AutoModelForCausalLM, AutoProcessor, GenerationConfig

from burnish.chat import Chat
from burnish.errors import InputError

CHAT = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]


@pytest.fixture(scope="module")
def gpt2():
    return Chat.load(GPT2)


@pytest.fixture
def folder(tmp_path):
    tiny_model(vocab_size=300, eos_token_id=[7, 9]).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_missing_pad_is_eos_and_the_tokenizer_is_left_alone(gpt2):
    assert gpt2.pad_token_id == gpt2.eos_token_id == 50256
    assert gpt2.stop_tokens == {50256}
    assert gpt2.vocab_size == 50257
    assert gpt2.processing_class.pad_token is None


def test_plain_text_ends_with_one_eos(gpt2):
    for ending in ("", "<|endoftext|>"):
        assert gpt2.continuation("2+2=", "4" + ending).targets.tolist() == [19, 50256]
        assert gpt2.text("2+2=4" + ending).targets.tolist() == [10, 17, 28, 19, 50256]


def test_a_token_that_straddles_the_boundary_is_trained(gpt2):
    sequence = gpt2.continuation("Answer: ", "yes")
    assert sequence.tokens.tolist() == gpt2.processing_class.encode("Answer: yes<|endoftext|>")
    assert gpt2.processing_class.decode(sequence.targets) == " yes<|endoftext|>"


def test_eos_comes_from_the_model_when_the_tokenizer_has_none(folder):
    tokenizer = byte_tokenizer(eos_token=None)
    for model in (folder, tiny_model(eos_token_id=[7, 9])):
        chat = Chat(tokenizer, model=model)
        assert (chat.eos_token_id, chat.pad_token_id, chat.stop_tokens) == (7, 7, {7, 9})
    assert tokenizer.eos_token is None


def test_no_eos_anywhere_names_the_model_and_the_remedy(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    byte_tokenizer(eos_token=None).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{tmp_path.name}.*eos_token"):
        Chat.load(tmp_path)
    assert Chat.load(tmp_path, eos_token="<bos>").stop_tokens == {byte_tokenizer().bos_token_id}
    with pytest.raises(InputError, match="not in the vocabulary"):
        Chat.load(tmp_path, eos_token="<nope>")


def test_the_templates_stop_is_trained_and_saved_when_eos_is_another_token(tmp_path):
    chat = Chat(Chat.load(INST).processing_class, eos_token="<|endoftext|>")
    assert (chat.eos_token_id, chat.stop_tokens) == (0, {0, 2})
    assert chat.sequences(CHAT)[0].targets.tolist() == [36, 2]
    GenerationConfig(eos_token_id=0, max_new_tokens=7).save_pretrained(tmp_path)
    chat.save(tmp_path)
    saved = GenerationConfig.from_pretrained(tmp_path)
    assert (saved.eos_token_id, saved.pad_token_id, saved.max_new_tokens) == ([0, 2], 2, 7)


def test_a_base_model_needs_a_template_and_can_borrow_one(tmp_path):
    base = Chat.load(BASE)
    assert not base.has_template
    with pytest.raises(InputError, match="chat_template_path"):
        base.sequences(CHAT)
    chat = Chat.load(BASE, processing_class=base.processing_class, chat_template_path=INST)
    assert chat.sequences(CHAT)[0].targets.tolist() == [36, 2]
    assert (chat.stop_tokens, chat.vocab_size) == ({0, 2}, base.vocab_size)
    with pytest.raises(InputError, match="Cannot read chat_template_path"):
        Chat.load(BASE, processing_class=base.processing_class, chat_template_path=tmp_path / "missing.jinja")


def test_a_template_whose_markers_are_not_in_the_vocabulary_is_refused(folder):
    chat = Chat.load(folder, chat_template_path=INST)
    for encode in (chat.sequences, chat.transcript):
        with pytest.raises(InputError, match=r"no token of this vocabulary.*im_end"):
            encode(CHAT)


def test_a_processors_own_template_is_used_and_an_override_sets_both(tmp_path):
    processor = Chat.load(VLM).processing_class
    processor.tokenizer.chat_template = "{{ raise_exception('the wrong one') }}"
    chat = Chat(processor)
    parts = [{"role": "user", "content": [{"type": "text", "text": "2+2?"}]}]
    served = processor.apply_chat_template(parts, add_generation_prompt=True, tokenize=True)
    assert chat.prompt(CHAT[:1]).tokens.tolist() == list(served[0])
    assert processor.decode(chat.sequences(CHAT)[0].targets) == " 4<end_of_utterance>"
    bridge = chat.bridge(CHAT, CHAT[:1]).tokens
    assert chat.decode(bridge, verbatim=True) == "\nUser: 2+2?<end_of_utterance>\nAssistant:"

    override = processor.chat_template.replace("<|im_start|>", "<|im_start|>Welcome. ")
    (tmp_path / "other.jinja").write_text(override)
    Chat.load(VLM, processing_class=processor, chat_template_path=tmp_path / "other.jinja").save(tmp_path / "out")
    saved = AutoProcessor.from_pretrained(tmp_path / "out")
    assert saved.chat_template == saved.tokenizer.chat_template == processor.tokenizer.chat_template == override


def test_a_custom_tokenizer_class_is_refused_unless_trusted(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    code = "from transformers import PreTrainedTokenizerFast\n\nclass Own(PreTrainedTokenizerFast):\n    pass\n"
    (folder / "own.py").write_text(code)
    file = folder / "tokenizer_config.json"
    custom = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    file.write_text(json.dumps(json.loads(file.read_text()) | custom))
    with pytest.raises(InputError, match="trust_remote_code=True"):
        Chat.load(folder)
    assert type(Chat.load(folder, trust_remote_code=True).processing_class).__name__ == "Own"
    assert caplog.text.count("trust_remote_code is on") == 1


def test_an_adapter_finds_its_bases_tokenizer_and_config(folder, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=2))
    model.save_pretrained(tmp_path / "adapter")
    expected = {7, 9, byte_tokenizer().eos_token_id}
    assert Chat.load(model).stop_tokens == expected
    chat = Chat.load(tmp_path / "adapter", hub_options={"dtype": "float32", "local_files_only": True})
    assert chat.stop_tokens == expected
    chat.save(tmp_path / "adapter")
    assert Chat.load(tmp_path / "adapter").stop_tokens == expected


def test_a_model_without_a_tokenizer_is_one_short_error(tmp_path):
    with pytest.raises(InputError, match="processing_class"):
        Chat.load(tiny_model())
    with pytest.raises(InputError, match="Cannot load"):
        Chat.load(tmp_path / "nowhere")
    tiny_model("gpt2", eos_token_id=1).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        Chat.load(tmp_path)
