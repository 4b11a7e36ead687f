import json

import pytest
import torch
import transformers
from support.models import load, quantize
from tokenizers import Tokenizer, models, pre_tokenizers

from hf_quant_plugin import QuantConfig, report
from hf_quant_plugin.data.samples import into_batches, read_samples

WORDS = ["<pad>", "<unk>", "<eos>", "one,", "two", "three", "caf\u00e9", "user", "assistant"]
TEXTS, ROWS = ["one, two three", "caf\u00e9 two"], [[3, 4, 5], [6, 4]]
CHAT = [{"role": "user", "content": "one,"}, {"role": "assistant", "content": "two"}]


@pytest.fixture(scope="module")
def tokenizer():
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for turn in messages %}{{ turn.role }} {{ turn.content }} {% endfor %}"
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", chat_template=template, model_input_names=names
    )


@pytest.fixture(scope="module")
def read(tiny, tokenizer):
    model = load(tiny())

    def rows(data, count=128, length=512):
        return [
            sample["input_ids"][0].tolist() for sample in read_samples(data, model, lambda: tokenizer, count, length, 0)
        ]

    return rows


@pytest.mark.parametrize(
    "form",
    [
        lambda tok: TEXTS,
        lambda tok: ["", TEXTS[0], "  \n", None, TEXTS[1]],
        lambda tok: iter(TEXTS),
        lambda tok: [{"id": "1", "Text": text} for text in TEXTS],
        lambda tok: [{"id": i, "body": text} for i, text in enumerate(TEXTS)],
        lambda tok: {"text": TEXTS},
        lambda tok: ROWS,
        lambda tok: [torch.tensor([row]) for row in ROWS],
        lambda tok: torch.tensor([[3, 4, 5, 0, 0], [0, 0, 0, 6, 4]]),
        lambda tok: tok(TEXTS),
        lambda tok: tok(TEXTS, padding=True),
        lambda tok: tok(TEXTS, padding=True, padding_side="left", return_tensors="pt"),
        lambda tok: [{**tok(text), "labels": [-100], "text": "unused"} for text in TEXTS],
        lambda tok: pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS, "label": [0, 1]}),
        lambda tok: pytest.importorskip("datasets").Dataset.from_dict({"input_ids": ROWS}).to_iterable_dataset(),
    ],
)
def test_every_form_gives_the_same_tokens_and_no_padding(read, tokenizer, form):
    assert read(form(tokenizer)) == ROWS


@pytest.mark.parametrize("data", [CHAT, [CHAT], [{"messages": CHAT, "source": "x"}]])
def test_a_chat_goes_through_the_template(read, data):
    assert read(data) == [[7, 3, 8, 4]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "".join(json.dumps({"text": text}) + "\n\n" for text in TEXTS)),
        ("a.JSONL", "\n".join(json.dumps(text, ensure_ascii=False) for text in TEXTS)),
        ("a.csv", 'text\n"one, two three"\ncaf\u00e9 two\n'),
        ("a.csv", '\nID;TEXT\n1;one, two three\n;\n\n2;"caf\u00e9\ntwo"\n'),
        ("a.csv", "id\tbody\n1\tone, two three\n2\tcaf\u00e9 two"),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_as_people_save_them(read, tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read(tmp_path / name) == ROWS


def test_txt_and_parquet_files(read, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8-sig")
    assert read(str(tmp_path / "a.txt")) == [ROWS[0] + ROWS[1]]
    pytest.importorskip("datasets").Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS


def test_short_and_long_samples_are_all_used(read):
    assert read([[9], list(range(10, 20))], length=4) == [[9], [10, 11, 12, 13], [14, 15, 16, 17], [18, 19]]
    assert read(list(range(1, 101)), count=3, length=4) == [[1, 2, 3, 4], [33, 34, 35, 36], [65, 66, 67, 68]]
    assert len(read([[5, 6]] * 50, count=7)) == 7


def test_batches_hold_every_sample_once(tiny):
    samples = [{"input_ids": torch.full((1, length), i)} for i, length in enumerate([4, 4, 2, 4, 4, 2, 9])]
    batches = into_batches(samples, load(tiny()), tokens=8)
    assert [batch["input_ids"][:, 0].tolist() for batch in batches] == [[0], [1, 3], [4], [2, 5], [6]]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no text"),
        (["", " "], "holds no text"),
        ([[5, 123]], "token id 123, outside the vocabulary"),
        ([[5, -1]], "token id -1"),
        ([[0.5, 1.5]], "whole numbers"),
        ([{"question": "one", "answer": "two"}], "not clear which"),
        ("some words", "neither a file nor 'self'"),
        (7, "calibration is int"),
        (["one"], "Pass tokenizer="),
    ],
)
def test_bad_data_is_named_before_any_weight_loads(tiny, monkeypatch, data, message):
    monkeypatch.setattr(transformers.PreTrainedModel, "_load_pretrained_model", None)
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        quantize(tiny(), calibration=data)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'{"text": "one"}\n{"text":', "line 2"),
        ("a.jsonl", b"[" * 100_000, "line 1"),
        ("a.csv", b"text\none, two\n", "line 2, has 2 fields"),
        ("a.csv", b"one two three\ntwo two\n", "not a header"),
        ("a.docx", b"", "not a kind of file"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(read, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_model_with_no_tokens_calibrates_on_its_own_inputs(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    dense = transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=4, **sizes), add_pooling_layer=False)
    dense.save_pretrained(tmp_path)
    images = torch.randn(6, 3, 16, 16)
    config = QuantConfig(method="tuned", tuning_steps=4, bits=8, calibration=[{"pixel_values": images}])
    model = transformers.ViTModel.from_pretrained(tmp_path, add_pooling_layer=False, quantization_config=config)
    assert [layer.reason for layer in report(model).layers if layer.bits] == [None] * 12
    torch.testing.assert_close(model(images)[0], dense.eval()(images)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a_0", "conversations": [{"from": "human", "value": "one,"}, {"from": "gpt", "value": "two"}]},
        {"instruction": "one,", "input": "", "output": "two"},
    ],
    ids=["sharegpt", "alpaca"],
)
def test_chats_in_other_forms_go_through_the_template_and_are_announced(read, tmp_path, caplog, record):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(record)}\n" * 3)
    assert read(tmp_path / "a.jsonl", count=2) == [[7, 3, 8, 4]] * 2
    column = "column 'conversations'" if "id" in record else "columns 'instruction', 'output'"
    assert f"2 of 3 records in {tmp_path / 'a.jsonl'}, from the {column}. The first starts: 'one," in caplog.text


def test_without_a_template_instructions_are_plain_text_and_chats_are_refused(read, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", None)
    assert read([{"instruction": "one,", "input": "two", "output": "three"}]) == ROWS[:1]
    with pytest.raises(ValueError, match="no chat template"):
        read([CHAT])
    monkeypatch.setattr(tokenizer, "chat_template", "{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(ValueError, match=r"sample 0 has the roles .* Roles must alternate"):
        read([CHAT])


def test_a_pair_gets_its_token_types(tiny, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    (sample,) = read_samples([("one, two", "three")], load(tiny("bert")), lambda: tokenizer, 8, 16, 0)
    assert sample["input_ids"].tolist() == [[3, 4, 5]] and sample["token_type_ids"].tolist() == [[0, 0, 1]]


def test_a_csv_file_with_text_and_ids_gives_its_text(read, tmp_path):
    (tmp_path / "a.csv").write_text('text,input_ids,attention_mask\ntwo three,"[9, 9]","[1, 1]"\n')
    assert read(tmp_path / "a.csv") == [[4, 5]]
