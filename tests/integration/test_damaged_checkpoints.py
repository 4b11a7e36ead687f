"""A checkpoint of our own that has lost a tensor, or has one in another dtype, is refused."""

import json
import re
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.foreign import PEERS
from support.models import IDS, edited_copy, load, quantize, read_config
from transformers import AutoModel, AutoModelForSequenceClassification

from hf_quant_plugin import export
from hf_quant_plugin.integration.inventory import KEY

RTN = {"method": "rtn", "fuse": False}
MIXED = {"layers.0": {"symmetric": True}}
MODELS = {
    "mixed symmetry": lambda tiny: quantize(tiny(), overrides=MIXED, **RTN),
    "tied and packed": lambda tiny: quantize(tiny("gpt2"), embedding_bits=8, fuse=False),
    "experts": lambda tiny: quantize(tiny("gpt_oss"), **RTN),
    "an encoder": lambda tiny: quantize(tiny("bert"), **RTN),
    "calibrated": lambda tiny: quantize(tiny(), calibration=IDS, fuse=False),
    "format 2": lambda tiny: quantize(tiny(), codebook="nvfp4", overrides={"mlp": {"codebook": "uniform"}}, **RTN),
    "format 2, symmetric in part": lambda tiny: quantize(
        tiny(), codebook="nf4", overrides={"mlp": {"codebook": "uniform", "symmetric": True}}, **RTN
    ),
    "imported in activation order": lambda tiny: quantize(PEERS["gptq-4bit-g32-asym-actorder"], fuse=False),
    "imported with float zeros": lambda tiny: quantize(PEERS["hqq-4bit-g64"], fuse=False),
}
BY_DEFAULT = ("mixed symmetry", "format 2", "imported in activation order")
DAMAGES = {
    "lost": lambda tensors, name: tensors.pop(name),
    "retyped": lambda tensors, name: tensors.update(
        {name: tensors[name].to(torch.uint8 if tensors[name].is_floating_point() else torch.float32)}
    ),
}


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    @cache
    def saved(kind, max_shard_size="1GB"):
        folder = tmp_path_factory.mktemp("saved")
        MODELS[kind](tiny).save_pretrained(folder, max_shard_size=max_shard_size)
        return folder

    return saved


def same_logits(first, second):
    with torch.no_grad():
        return torch.equal(*(load(folder)(IDS % 32).logits for folder in (first, second)))


def refusal(folder, loader=load):
    """The message with which a folder is refused, or "" if it loads."""
    try:
        loader(folder)
    except ValueError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("kind", "every_tensor"),
    [*((kind, False) for kind in BY_DEFAULT), *(pytest.param(kind, True, marks=pytest.mark.slow) for kind in MODELS)],
)
def test_each_damaged_tensor_is_named(saved, tmp_path, caplog, kind, every_tensor, damage):
    folder = saved(kind)
    assert not refusal(folder) and "lost" not in caplog.text
    names = [
        name
        for name in load_file(folder / "model.safetensors")
        if every_tensor or "layers.1.mlp.up_proj" in name or "layers" not in name
    ]
    messages = {
        name: refusal(edited_copy(folder, tmp_path, lambda tensors, name=name: DAMAGES[damage](tensors, name)))
        for name in names
    }
    assert {name: text for name, text in messages.items() if name.rpartition(".")[2] not in text} == {}


@pytest.mark.parametrize("loader", [AutoModel, AutoModelForSequenceClassification])
def test_a_lost_tensor_is_noticed_under_another_head(saved, tmp_path, loader):
    folder = edited_copy(saved("mixed symmetry"), tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    assert "norm.weight is missing" in refusal(folder, loader.from_pretrained)


def test_a_new_head_and_its_pooler_may_be_absent(saved):
    model = AutoModelForSequenceClassification.from_pretrained(saved("an encoder"))
    assert model(IDS).logits.isfinite().all()


def test_without_counts_a_lost_order_is_warned_of(saved, tmp_path, caplog):
    """The first release saved no counts."""
    folder, name = saved("imported in activation order"), "model.layers.1.mlp.up_proj.input_order"
    assert same_logits(edited_copy(folder, tmp_path, config=lambda config: config.pop(KEY)), folder)
    assert "lost" not in caplog.text
    load(edited_copy(folder, tmp_path, lambda tensors: tensors.pop(name), lambda config: config.pop(KEY)))
    assert "model.layers.1.mlp.up_proj has no input_order" in caplog.text


@pytest.mark.parametrize("counts", [[], {"version": 2}, {"version": 1, "scale": {"float16": "7"}}])
def test_counts_that_cannot_be_read_are_refused(saved, tmp_path, counts):
    folder = edited_copy(saved("imported in activation order"), tmp_path, config=lambda c: c.update({KEY: counts}))
    assert f"{KEY} in config.json is damaged" in refusal(folder)


def test_counts_are_saved_only_where_they_are_needed(saved, tmp_path):
    assert KEY not in read_config(saved("mixed symmetry"))
    model = load(saved("imported in activation order"))
    model.save_pretrained(tmp_path / "again")
    export(model, tmp_path / "exported", "gptq")
    model.dequantize().save_pretrained(tmp_path / "dense")
    assert [KEY in read_config(tmp_path / name) for name in ("again", "exported", "dense")] == [True, False, False]


@pytest.mark.parametrize("kind", ["imported in activation order", "format 2"])
def test_shards_are_checked_against_their_index(saved, tmp_path, kind):
    folder = saved(kind, "20KB")
    assert same_logits(folder, saved(kind))
    index_file = "model.safetensors.index.json"
    index = json.loads((folder / index_file).read_text())
    name = "model.layers.1.mlp.up_proj.zero_point"
    shard = index["weight_map"][name]

    def damaged(damage=None, index_text=None):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        if damage:
            tensors = load_file(folder / shard)
            DAMAGES[damage](tensors, name)
            save_file(tensors, tmp_path / shard, metadata={"format": "pt"})
        if index_text:
            (tmp_path / index_file).write_text(index_text)
        return refusal(tmp_path)

    assert f"{name} is missing" in damaged("lost")
    assert re.search(f"{name} (is torch.float32|has the wrong dtype)", damaged("retyped"))
    assert "is truncated or damaged" in damaged(index_text=json.dumps(index)[:-20])
    del index["weight_map"][name]
    assert f"{shard} holds {name}" in damaged(index_text=json.dumps(index))
    assert f"{name} is missing" in damaged("lost", json.dumps(index))
