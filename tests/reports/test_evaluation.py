import csv
import json
from types import SimpleNamespace

import pytest
import torch
from support.models import load, quantize

from hf_quant_plugin import evaluate

TEXT = "A line of text.\nAnd a second, with caf\u00e9 in it.\n" * 3


def by_character(text, **_):
    return {"input_ids": [ord(character) % 123 for character in text]}


@pytest.fixture(scope="module")
def models(tiny):
    return quantize(tiny(), bits=2), load(tiny())


def test_the_figures_match_plain_torch(models):
    ids = torch.randint(123, (1000,))
    windows = torch.stack([ids[start : start + 200] for start in (0, 266, 532)])
    with torch.no_grad():
        ours, theirs = (model(windows, labels=windows) for model in models)
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=o.logits) for o in (theirs, ours)))
    found = evaluate(*models, ids, windows=3, window_length=200)
    assert found.tokens == 600 and found.kl == pytest.approx(kl.mean().item(), rel=1e-3)
    assert [found.perplexity, found.reference_perplexity] == pytest.approx(
        [o.loss.exp().item() for o in (ours, theirs)], rel=1e-4
    )
    agreement = (ours.logits.argmax(-1) == theirs.logits.argmax(-1)).float().mean().item()
    assert found.top1_agreement == pytest.approx(agreement, abs=0.004)


def test_a_bf16_reference_gives_its_own_perplexity(tiny):
    model, ids = load(tiny(), dtype=torch.bfloat16), torch.randint(123, (1, 100))
    with torch.no_grad():
        expected = model(ids, labels=ids).loss.exp().item()
    assert evaluate(model, model, ids).reference_perplexity == pytest.approx(expected, rel=1e-4)


def test_training_mode_is_suspended_and_restored(tiny):
    model = load(tiny("gpt2")).train()  # it has dropout, and a context of 64
    found = evaluate(model, model, list(range(100)))
    assert (found.kl, found.top1_agreement, found.tokens) == (0, 1, 64) and model.training


@pytest.mark.parametrize("data", [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()])
def test_a_file_gives_the_same_result_as_its_text(models, tmp_path, data):
    (path := tmp_path / "text.txt").write_bytes(data)
    expected = evaluate(*models, TEXT, tokenizer=by_character)
    assert (
        evaluate(*models, path, tokenizer=by_character)
        == evaluate(*models, str(path), tokenizer=by_character)
        == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ([5], "at least 2"),
        ([5, 123], "outside the vocabulary"),
        (["a", "b"], "one string"),
        ("gone.txt", "no such file"),
        (TEXT, "Pass tokenizer"),
    ],
)
def test_bad_text_is_named(models, text, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        evaluate(*models, text)


def test_another_vocabulary_is_refused(models, tiny):
    with pytest.raises(ValueError, match="same vocabulary"):
        evaluate(load(tiny(vocab_size=200)), models[1], [1, 2, 3])


def test_the_same_sentences_give_one_result_in_every_format(models, tmp_path, monkeypatch, caplog):
    sentences = ['She said "yes", twice.', "Then the caf\u00e9 closed."]
    rows = [{"id": f"a_{i}", "text": text} for i, text in enumerate(sentences)]
    (tmp_path / "a.md").write_text("\n\n".join(sentences), "utf-8")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, separator in (("a.csv", ","), ("a.tsv", "\t")):
        with open(tmp_path / name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=separator).writerows([rows[0], *(row.values() for row in rows)])
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    expected = evaluate(*models, "\n\n".join(sentences), tokenizer=by_character)
    for data in ("~/a.md", "~/a.json", "~/set/a.jsonl", "~/set", "~/a.csv", "~/a.tsv", rows):
        assert evaluate(*models, data, tokenizer=by_character) == expected
    assert "a.tsv, from the column 'text'. The first starts: 'She said" in caplog.text


@pytest.mark.parametrize("text", ["held_out.jsonl", "~/absent.md", "data/held out.csv", "heldout"])
def test_a_mistyped_path_is_never_scored(models, text):
    with pytest.raises(FileNotFoundError, match="no such file"):
        evaluate(*models, text, tokenizer=by_character)


def test_chats_are_scored_as_their_template_renders_them(models):
    def render(turns, **_):
        return by_character("".join(f"<{turn['role']}>{turn['content']}" for turn in turns))

    tokenizer = SimpleNamespace(chat_template="any", apply_chat_template=render)
    rows = [{"id": "a_0", "conversations": [{"from": "human", "value": text}]} for text in ("Hello", "Bye")]
    expected = evaluate(*models, by_character("<user>Hello<user>Bye")["input_ids"])
    assert evaluate(*models, rows, tokenizer=tokenizer) == expected


def test_padding_is_not_scored(models, tmp_path):
    (path := tmp_path / "ids.csv").write_text('input_ids,attention_mask\n"[5, 6, 7, 0]","[1, 1, 1, 0]"\n')
    padded = {"input_ids": torch.tensor([[0, 5, 6, 7]]), "attention_mask": torch.tensor([[0, 1, 1, 1]])}
    assert evaluate(*models, path) == evaluate(*models, padded) == evaluate(*models, [5, 6, 7])


def test_a_text_that_looks_like_a_path_can_be_passed_as_a_record(models):
    expected = evaluate(*models, by_character("a.txt")["input_ids"])
    assert evaluate(*models, [{"text": "a.txt"}], tokenizer=by_character) == expected
