"""What reaches the learner from a dataset, under the options that every trainer has."""

import itertools
import json

import datasets
import pytest
import transformers
from tiny import INST, tiny_model

import burnish
from burnish import InputError

ASK = [{"role": "user", "content": "2+2?"}]
SAY = [{"role": "assistant", "content": "4"}]
ROW = {
    "SFT": {"prompt": ASK, "completion": SAY},
    "DPO": {"prompt": ASK, "chosen": SAY, "rejected": [{"role": "assistant", "content": "5"}]},
    "GRPO": {"prompt": ASK},
}
TEXT_ROW = {"SFT": {"completion": " b"}, "DPO": {"chosen": " b", "rejected": " c"}, "GRPO": {}}
TEMPLATE = (
    "{{ mood | default('plain') }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(params=ROW)
def method(request):
    return request.param


@pytest.fixture(scope="module")
def shared_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(INST)


@pytest.fixture
def tokenizer(shared_tokenizer):
    template, eos = shared_tokenizer.chat_template, shared_tokenizer.eos_token
    yield shared_tokenizer
    shared_tokenizer.chat_template, shared_tokenizer.eos_token = template, eos


@pytest.fixture
def build(method, tokenizer, quiet):
    def build(rows, **options):
        given = {"model": tiny_model(vocab_size=len(tokenizer)), "train_dataset": rows, "processing_class": tokenizer}
        if method == "GRPO":
            given["reward_funcs"] = lambda completions: [float(n % 2) for n in range(len(completions))]
            options |= {"num_generations": 2, "max_completion_length": 1, "shuffle_dataset": False}
            options |= {"per_device_train_batch_size": 4}
        config = getattr(burnish, f"{method}Config")(**quiet | {"max_steps": 1, "layout": "rows"} | options)
        return getattr(burnish, f"{method}Trainer")(args=config, **given)

    return build


def trained_texts(trainer):
    """The text of every sequence that the learner is given in a run."""
    texts, step = [], trainer.learner.forward_backward

    def record(units, loss):
        texts.extend(trainer.processing_class.decode(sequence.tokens) for unit in units for sequence in unit)
        return step(units, loss)

    trainer.learner.forward_backward = record
    trainer.train()
    return texts


def test_a_template_and_its_variables_apply_and_a_row_s_own_win(build, method, tokenizer, tmp_path, caplog):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    rows = [ROW[method], ROW[method] | {"chat_template_kwargs": json.dumps({"mood": "cross"})}]
    trainer = build(rows, chat_template_path=str(tmp_path / "own.jinja"), chat_template_kwargs='{"mood": "calm"}')
    assert "Kept 2 of 2 rows" in caplog.text
    starts = {text.partition("assistant\n")[0] for text in trained_texts(trainer)}
    assert starts == {f"{mood}<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>" for mood in ("calm", "cross")}
    assert trainer.processing_class is tokenizer
    assert tokenizer.chat_template == TEMPLATE
    with pytest.raises(AttributeError):
        trainer.processing_class = None


def test_eos_token_ends_texts_and_stops_samples(build, method):
    trainer = build([{"prompt": "a"} | TEXT_ROW[method]] * 2, eos_token="<repo_name>")
    assert trainer.processing_class.eos_token_id in trainer.chat.stop_tokens
    assert method == "GRPO" or all(text.endswith("<repo_name>") for text in trained_texts(trainer))
    with pytest.raises(InputError, match="eos_token '<nothing>' is not in the vocabulary"):
        build([ROW[method]], eos_token="<nothing>")


def test_chat_data_without_a_template_names_the_option(build, method, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=r"row 0: .*chat_template_path"):
        build([ROW[method]])


def test_an_endless_stream_gives_each_step_new_rows_in_order(build, method):
    read = []

    def endless():
        for number in itertools.count():
            read.append(number)
            yield {"prompt": f"{number}:"} | TEXT_ROW[method]

    def visited():
        return list(dict.fromkeys(int(text.partition(":")[0]) for text in trained_texts(trainer)))

    trainer = build(datasets.IterableDataset.from_generator(endless), max_steps=2)
    assert visited() == read == [0, 1, 2, 3]
    trainer.args.max_steps = 3
    assert visited() == [0, 1, 2, 3, 4, 5]


def test_a_finite_stream_trains_for_its_epochs(build, method):
    rows = datasets.Dataset.from_list([ROW[method]] * 4).to_iterable_dataset()
    assert build(rows, max_steps=-1, num_train_epochs=1).train().global_step == 2


def test_formatting_func_makes_the_text_in_workers(sft):
    rows = [{"number": number} for number in range(600)]
    given = {"train_dataset": rows, "formatting_func": lambda row: f"Row {row['number']}"}
    trainer = sft(given, dataset_num_proc=2, max_steps=1, train_sampling_strategy="sequential")
    assert trained_texts(trainer) == ["Row 0<|im_end|>", "Row 1<|im_end|>"]
    assert trainer.chat.decode(trainer._splits.train.examples[300][0].tokens) == "Row 300"


def test_fewer_prompts_than_a_generation_batch_are_trained_on(grpo, caplog):
    trainer = grpo(
        {"train_dataset": [{"prompt": "a"}]}, per_device_train_batch_size=8, max_steps=-1, num_train_epochs=2
    )
    assert len(trained_texts(trainer)) == 4  # two samples in each epoch
    assert "takes 4 prompts, but there are 1" in caplog.text
