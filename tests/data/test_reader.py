"""The one reader of users' data, without a model."""

import bz2
import gzip
import json
import lzma
import sys

import pytest
import torch

from hf_quant_plugin.data import files
from hf_quant_plugin.data.contents import Chat, Pair, TokenIds
from hf_quant_plugin.data.paths import looks_like_path
from hf_quant_plugin.data.reader import read_data

TEXTS = ['One, "two"; three', "caf\u00e9 au lait"]
ROWS = [{"id": f"a_{i}", "text": text} for i, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
QUOTED = '"One, ""two""; three"'
TURNS = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
SHAREGPT = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}]
SYSTEM = {"role": "system", "content": "Be brief"}


def contents(data, split="train"):
    records = read_data(data, "calibration", split, 100)
    return [item.content for i in range(len(records)) if (item := records.read(i))]


@pytest.fixture
def write(tmp_path):
    def written(name, data):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return written


@pytest.fixture
def plain_install(monkeypatch):
    for name in ("pyarrow", "pandas", "datasets"):
        monkeypatch.setitem(sys.modules, name, None)


FILES = [
    ("a.jsonl", JSONL),
    ("a.ndjson", JSONL),
    ("a.json", JSONL),
    ("a.tsv", f"Our report\t\n\t\nid\treview\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n"),
    ("a.json", json.dumps(ROWS, indent=2)),
    ("a.json", json.dumps(TEXTS)),
    ("a.json", json.dumps({"version": "1.0", "data": ROWS})),
    ("a.json", json.dumps({"id": [1, 2], "text": TEXTS})),
    ("a.json", json.dumps({"text": dict(enumerate(TEXTS))})),
    ("a.tsv", f"text\n{TEXTS[0]}\n{TEXTS[1]}\n"),
    ("a.tsv", f"id\ttext\tnote\n1\t{QUOTED}\t\n2\t{TEXTS[1]}\n"),
    ("a.tsv", f'text\tnote\n{TEXTS[0]}\t"an open quote\n{TEXTS[1]}\tx\n'),
    ("a.csv", f"sep=,\ntext\n{QUOTED}\n{TEXTS[1]}\n"),
    ("a.csv", f"sep=;\nid;body\n1;{QUOTED}\n2;{TEXTS[1]}\n"),
    ("a.csv", f"Export\ntext\n{QUOTED}\n{TEXTS[1]}\n"),
    ("a.csv", f"Sentences, as of March\n\nid;Text\n1;{QUOTED}\n2;{TEXTS[1]}\n"),
    ("a.csv", f"All our product reviews,\nstars,review\n1,{QUOTED}\n2,{TEXTS[1]}\n"),
    ("a.csv", f"stars,review,weight\nN/A,{QUOTED},1e-3\n2,{TEXTS[1]},2.5E+4\n3,,\n"),
    ("a.csv", f"key,review\ntext,{QUOTED}\ntext,{TEXTS[1]}\n"),
    ("a.csv", f"text\n{QUOTED}\ntext\n{TEXTS[1]}\n"),
    ("a.csv", f',,review\n0,,{QUOTED}\n1,,""\n2,,{TEXTS[1]}\n'),
    ("a.csv", f'text,input_ids\n{QUOTED},"[1, 2]"\n{TEXTS[1]},[3 4]\n'),
]


@pytest.mark.parametrize(("name", "text"), FILES, ids=[f"{i}{name}" for i, (name, _) in enumerate(FILES)])
def test_every_file_gives_the_same_texts_on_a_plain_install(write, plain_install, name, text):
    assert contents(write(name, text)) == TEXTS
    assert contents(write(name.upper(), text.replace("\n", "\r\n").encode("utf-8-sig"))) == TEXTS
    for suffix, module in {".gz": gzip, ".bz2": bz2, ".xz": lzma}.items():
        assert contents(write(name + suffix, module.compress(text.encode()))) == TEXTS


def test_a_line_within_a_quoted_text_is_not_taken_for_the_header(write):
    text = "It printed\ntext\nand stopped"
    assert contents(write("a.csv", f'id,review\n1,"{text}"\n')) == [text]


def test_parquet_and_zstd_are_read_by_pyarrow(write, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {"id": "blank"}]), tmp_path / "a.parquet")
    assert contents(tmp_path / "a.parquet") == TEXTS
    packed = pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)
    assert contents(write("a.jsonl.zst", packed)) == TEXTS
    for name in ("cut.jsonl.zst", "cut.parquet"):
        with pytest.raises(ValueError, match=name):
            contents(write(name, packed[:-9]))


@pytest.mark.parametrize("name", ["a.parquet", "a.txt.zst"])
def test_a_plain_install_names_the_missing_package(write, plain_install, name):
    with pytest.raises(ImportError, match="pip install pyarrow"):
        contents(write(name, b""))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"id": "a_0", "conversations": SHAREGPT}, Chat(TURNS)),
        ({"id": "a_0", "dialogue": SHAREGPT}, Chat(TURNS)),
        ({"system": "Be brief", "conversations": SHAREGPT}, Chat([SYSTEM, *TURNS])),
        ({"messages": [{"role": " User", "content": "Hello"}, TURNS[1]]}, Chat(TURNS)),
        ({"messages": json.dumps(TURNS)}, Chat(TURNS)),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}, TURNS[1]]}, Chat(TURNS)),
        ({"messages": [{"role": "assistant", "content": None}]}, Chat([{"role": "assistant", "content": ""}])),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, Chat(TURNS)),
        ({"prompt": "The sky is", "completion": " blue"}, "The sky is blue"),
        ({"prompt": "The sky is", "completion": "blue"}, "The sky is blue"),
        ({"instruction": "Hello", "input": "", "output": "Hi"}, Chat(TURNS, needs_template=False)),
        (
            {"Instruction": "Add", "Input": "1 and 2", "Output": 3},
            Chat([{"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "3"}], False),
        ),
        (("Where?", "Here"), Pair("Where?", "Here")),
        ({"query": "Where?", "passage": "Here", "score": 1}, Pair("Where?", "Here")),
        ({"input_ids": "[1, 2]"}, TokenIds([1, 2])),
        ({"text": 42}, "42"),
        ({"url": "x.org/a", "review": "A long enough text", "meta": {"source": "web"}}, "A long enough text"),
    ],
)
def test_each_kind_of_record_is_understood(record, expected):
    assert contents([record]) == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"id": "a_0", "turns": [{"speaker": "A", "says": "Hi"}]},
        {"source": "web_crawl_2024", "turns": ["Hi"]},
        {"title": "On cats", "sections": {"first": "Cats are small animals."}},
        {"doc_id": "a_0", "stars": 5},
        {"title": "On cats", "review": "Cats are small."},
    ],
)
def test_an_unclear_record_is_refused_with_its_columns(record):
    with pytest.raises(ValueError, match="not clear which") as refusal:
        contents([record])
    assert str(list(record)) in str(refusal.value)


def test_an_unusual_role_is_kept_and_named(caplog):
    assert contents([[{"from": "Narrator", "value": "Hi"}]]) == [Chat([{"role": "narrator", "content": "Hi"}])]
    assert "unusual role 'narrator'" in caplog.text


def test_a_record_without_its_text_does_not_give_another_column():
    assert contents([{"source": "web"}, {"source": "web", "text": "Some words"}]) == ["Some words"]
    with pytest.raises(ValueError, match="not clear which"):
        contents([{"source": "web", "review": ""}, {"source": "web", "review": "Some words"}])


def test_a_frame_may_have_empty_cells_and_hold_chats_as_arrays():
    pandas, numpy = pytest.importorskip("pandas"), pytest.importorskip("numpy")
    for dtype in (object, "string"):
        frame = pandas.DataFrame({"id": ["a", "b", "c"], "text": [TEXTS[0], float("nan"), TEXTS[1]]}, dtype=dtype)
        assert contents(frame) == contents(frame["text"]) == TEXTS
    assert contents(pandas.DataFrame({"messages": [numpy.array(TURNS)]})) == [Chat(TURNS)]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", '{"text": "fine"}\n{"text": "cut \\ud83d"}', r"a\.jsonl, record 2, holds half of a surrogate"),
        ("a.jsonl", json.dumps([{"role": "user", "content": "\ud83d"}]), "record 1, holds half"),
        ("a.json", '[{"text": "one"},\n{"text"', "not JSON .*line 2"),
        ("a.jsonl", json.dumps(ROWS, indent=2), r"line 1, is not JSON .* named \.json"),
        ("a.json", "[" * 100_000, "not JSON"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "has the splits"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot be decompressed"),
        ("a.jsonl.gz", JSONL, "cannot be decompressed"),
        ("a.csv", "text,Text\none,two\n", "several columns called 'text'"),
        ("a.csv", 'Our export\n\ntext\none\n"two\n', "line 5, is not CSV"),
        ("a.csv", f'messages\n"{TURNS}"\n', "record 1, has .* in 'messages', which is not JSON"),
        ("a.csv", "input_ids\n1 2 3\n", "record 1, has '1 2 3' in 'input_ids'"),
        ("a.csv", "```csv\ntext\none\n```\n", "code fence"),
        ("a.zip", b"PK", "Unpack it"),
    ],
    ids=range(14),
)
def test_a_fault_is_named_with_its_place(write, name, data, message):
    with pytest.raises(ValueError, match=message):
        contents(write(name, data))


def test_a_folder_gives_its_data_files_in_order(write, tmp_path, caplog):
    write("b/2.jsonl.gz", gzip.compress(JSONL.encode()))
    first = write("a-test-plan.md", "First")
    for name in ("README.md", ".git/x.txt", "logo.png"):
        write(name, "Not data")
    assert contents(tmp_path) == contents([first, str(tmp_path / "b/2.jsonl.gz")]) == ["First", *TEXTS]
    assert "left out, such as logo.png" in caplog.text


def test_a_folder_with_splits_gives_one_of_them(write, tmp_path):
    write("train-0.txt", "To learn")
    write("test/0.txt", "To score")
    assert (contents(tmp_path, "train"), contents(tmp_path, "test")) == (["To learn"], ["To score"])
    with pytest.raises(ValueError, match=r"has the splits \['test', 'train'\]"):
        contents(tmp_path, "validation")


def test_a_list_of_paths_is_not_used_as_texts(write, tmp_path):
    for missing in (["a.txt", "b.txt"], ["~/no/such", "./nor-this"], [write("one/a.txt", "First"), "missing"]):
        with pytest.raises(FileNotFoundError, match="no such file"):
            contents(missing)
    assert contents([str(tmp_path / "one"), str(write("two/a.txt", "Second").parent)]) == ["First", "Second"]
    for texts in (["https://example.org/a.pdf"], ["a.txt", "A sentence"], ["yes", "no"]):
        assert contents(texts) == texts


def test_a_table_by_columns_may_hold_arrays():
    assert contents({"text": TEXTS, "label": torch.tensor([0, 1]), "id": (5, 6)}) == TEXTS


def test_a_tsv_file_whose_quotes_are_text_says_so(write, caplog):
    assert contents(write("a.tsv", 'id\ttext\n1\t"Go," she said\n')) == ['"Go," she said']
    assert "read as part of the text" in caplog.text


def test_the_limit_is_on_the_decompressed_size_of_all_files(write, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10_000)
    for name in ("a.txt.gz", "b.txt.gz"):
        assert contents(write(f"two/{name}", gzip.compress(b"a" * 6_000))) == ["a" * 6_000]
    for path in (tmp_path / "two", write("big.txt.xz", lzma.compress(b"a" * 10_001))):
        with pytest.raises(ValueError, match="over the limit"):
            contents(path)
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for column in (["a" * 1_000] * 50, [None] * 1_000):  # both take little room in the file
        parquet.write_table(pyarrow.table({"text": column}), tmp_path / "a.parquet")
        with pytest.raises(ValueError, match="over the limit"):
            contents(tmp_path / "a.parquet")
    parquet.write_table(pyarrow.table({"text": ["a" * 1_000] * 30}), tmp_path / "a.parquet")
    assert len(contents(tmp_path / "a.parquet")) == 30  # Parquet's rows may take four times the limit


def test_paths_are_told_from_texts():
    paths = [
        "held_out.jsonl",
        "~/a.md",
        "my data.CSV",
        "data/held",
        "heldout",
        "C:\\My data\\a",
        "/no/such one",
        "a.py",
    ]
    texts = ["Two words", "Either/or, she said.", "ACGT" * 20, "See a.txt\nand more", "\u662f/\u5426", "Hello."]
    assert [each for each in paths + texts if looks_like_path(each)] == paths
