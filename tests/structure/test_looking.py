"""Embeddings, heads and blocks, in models that do not declare them."""

import pytest
import torch
from support.models import IDS, load, logits, relative_error
from support.old_habits import Block, HabitConfig, SequentialModel, WrongPrefixModel
from torch import nn

from hf_quant_plugin import QuantConfig, evaluate, report
from hf_quant_plugin.structure.blocks import candidate_blocks
from hf_quant_plugin.structure.roles import in_block, in_task_head
from hf_quant_plugin.structure.vocabulary import find_input_embeddings, find_output_embeddings, vocabulary_size

VOCABULARY_LAYERS = {
    SequentialModel: ("layers.0.tokens", "layers.3.scores"),
    WrongPrefixModel: ("body.embed.tokens", "head.scores"),
}


@pytest.mark.parametrize("kind", VOCABULARY_LAYERS)
def test_a_padded_table_and_its_head_are_found_packed_and_measured(kind, tmp_path):
    dense = kind(HabitConfig()).eval()
    with pytest.raises(NotImplementedError):
        dense.get_input_embeddings()
    dense.save_pretrained(tmp_path)
    model = kind.from_pretrained(tmp_path, quantization_config=QuantConfig(bits=8, embedding_bits=7))
    for each in (dense, model):
        found = [find_input_embeddings(each), find_output_embeddings(each)]
        assert found == [each.get_submodule(name) for name in VOCABULARY_LAYERS[kind]]
    assert tuple(layer.name for layer in report(model).layers if layer.bits == 7) == VOCABULARY_LAYERS[kind]
    assert 0 < relative_error(logits(model), logits(dense)) < 0.03
    assert 0 < evaluate(model, dense, IDS[0]).kl < 1e-3


def test_a_getter_that_returns_a_wrapper_leads_to_the_table_inside():
    model = SequentialModel(HabitConfig())
    model.get_input_embeddings = lambda: model.layers[0]
    assert find_input_embeddings(model) is model.layers[0].tokens and vocabulary_size(model) == 128


def test_a_table_of_positions_is_not_taken_for_tokens():
    model = SequentialModel(HabitConfig(vocab_size=5000))
    assert find_input_embeddings(model) is None and find_output_embeddings(model) is None
    with pytest.raises(ValueError, match="No token embeddings were found in SequentialModel"):
        vocabulary_size(model)


def test_a_stock_model_with_no_head_is_believed(tiny):
    body = load(tiny()).model
    body.projection = nn.Linear(96, 123)
    assert find_input_embeddings(body) is body.embed_tokens and find_output_embeddings(body) is None


def test_a_task_head_is_told_from_the_base_despite_a_wrong_prefix():
    model = WrongPrefixModel(HabitConfig())
    assert in_task_head(model, "head.mix") and not in_task_head(model, "body.embed.tokens")


@pytest.mark.parametrize("count", [1, 3])
def test_the_blocks_of_a_mixed_sequential_are_found(count):
    with torch.device("meta"):
        model = SequentialModel(HabitConfig(blocks=count))
    linear = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    blocks = [f"layers.{i + 1}" for i in range(count)]
    assert list(candidate_blocks(model, linear.values())) == blocks
    inside = [name for name in linear if in_block(model, f"{name}.weight")]
    assert inside == [f"{block}.{leaf}" for block in blocks for leaf in ("up", "down")]


def test_repeats_are_blocks_without_an_embedding_but_bare_layers_are_not():
    model = nn.Module()
    model.body = nn.Sequential(nn.Linear(32, 32), Block(None), nn.Dropout(), Block(None), nn.LayerNorm(32))
    model.projector = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    assert list(candidate_blocks(model, list(model.modules()))) == ["body.1", "body.3"]
    assert not in_block(model, "projector.0.weight")
