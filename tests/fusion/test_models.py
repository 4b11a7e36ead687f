"""Stock architectures: what gets fused, and that nothing else changes."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from support.fusing import EXACT, PADDED, assert_close, generate, native_calls
from support.models import KINDS, logits, quantize, relative_error, save_tiny
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from hf_quant_plugin import QuantConfig, fusion

_WINDOW = {"head_dim": 24, "sliding_window": 4}
_LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 12, "long_factor": [3.0] * 12}
WHOLE = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _WINDOW,
    "qwen2": {},
    "qwen3": {"head_dim": 40},
    "gemma2": {**_WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gemma3_text": {**_WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"original_max_position_embeddings": 9, "max_position_embeddings": 64, "rope_scaling": _LONG_ROPE},
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.4},
    "olmo2": {},  # norms after each half, and over all heads at once
    "glm4": {"head_dim": 24},  # turns pairs, in half of each head
    "starcoder2": {},  # LayerNorm, and no gate
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    @torch.no_grad()
    def save(kind):
        sizes = {**KINDS["gpt2" if kind == "gpt2" else "olmo"], "initializer_range": 0.1}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes, **WHOLE.get(kind, {})))
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide a lost one
                parameter.add_(torch.randn_like(parameter) * 0.2)
        model.save_pretrained(path := tmp_path_factory.mktemp(kind))
        return path

    return save


@pytest.fixture
def pair(folder):
    def load(kind="llama", dtype=torch.float32, attention=None, **options):
        return [
            AutoModelForCausalLM.from_pretrained(
                folder(kind),
                dtype=dtype,
                attn_implementation=attention,
                quantization_config=QuantConfig(**EXACT | options, fuse=fuse),
            )
            for fuse in (True, False)
        ]

    return load


@pytest.mark.parametrize(
    ("kind", "attention"),
    [(kind, None) for kind in WHOLE] + [(kind, "eager") for kind in ("llama", "gemma2", "gemma3_text", "granite")],
)
def test_whole_blocks_are_fused_and_agree_past_windows_and_rope_switches(pair, kind, attention):
    fused, plain = pair(kind, attention=attention)
    assert set(fusion.notes(fused).values()) == {"block"}
    for ids in (PADDED, PADDED[:1]):
        with native_calls() as calls:
            assert_close(generate(fused, ids), generate(plain, ids))
        # At its rope switch, Phi-3 on transformers 4 passes a mask of one row for the whole text.
        assert calls["residual"] >= 2 * 2 * (5 if kind == "phi3" else 6)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "ids": PADDED[:1]},
        {"use_cache": False},
        {"ids": torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]]), "prompt_lookup_num_tokens": 3},
    ],
    ids=str,
)
def test_each_way_of_generating_agrees(pair, kind, options):
    fused, plain = pair(kind)
    with native_calls() as calls:
        assert_close(generate(fused, **options), generate(plain, **options))
    assert calls["residual"]


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "relu2"])
def test_a_gated_mlp_gets_its_own_activation(tmp_path, activation):
    folder = save_tiny("llama", tmp_path, hidden_act=activation, initializer_range=0.1)
    fused, plain = (quantize(folder, **EXACT, fuse=fuse) for fuse in (True, False))
    assert set(fusion.notes(fused).values()) == {"block"}
    assert_close(logits(fused), logits(plain))


@pytest.mark.parametrize("skipped", ["k_proj", "down_proj"])
def test_a_layer_that_is_left_dense_stays_in_its_block(pair, skipped):
    fused, plain = pair(skip=skipped)
    with native_calls() as calls:
        assert_close(generate(fused), generate(plain))
    assert calls["residual"] == 2 * 2 * 6


def test_an_assistant_and_embeddings_agree(pair):
    fused, plain = pair()
    assert torch.equal(generate(fused, PADDED[:1], assistant_model=pair(bits=3)[0])[0], generate(plain, PADDED[:1])[0])
    embeddings = plain.get_input_embeddings()(PADDED)
    assert_close(generate(fused, inputs_embeds=embeddings), generate(plain, inputs_embeds=embeddings))


@torch.no_grad()
def test_the_cache_is_the_callers_own(pair):
    fused, plain = pair()
    ids, cache = PADDED[:1], DynamicCache()
    expected = plain(ids).logits
    fused(ids[:, :3], past_key_values=cache)
    plain(ids[:, 3:5], past_key_values=cache)
    fused(ids.flip(1))  # a plain forward pass in between leaves nothing behind
    assert_close(fused(ids[:, 5:], past_key_values=cache).logits, expected[:, 5:])
    cache.crop(-3)
    assert_close(fused(ids[:, 4:5], past_key_values=cache).logits, expected[:, 4:5])


@torch.no_grad()
def test_a_mask_of_the_callers_own_agrees(pair):
    fused, plain = pair()
    for mask in (torch.randn(2, 4, 3, 3), torch.randn(1, 1, 1, 3), torch.rand(2, 1, 3, 3) > 0.5):
        assert_close(*(model(PADDED[:, :3], attention_mask=mask).logits for model in (fused, plain)))


@torch.no_grad()
def test_attentions_and_hidden_states_agree(pair):
    models = pair(attention="eager")
    for _ in range(2):
        found, expected = (each(PADDED, output_attentions=True, output_hidden_states=True) for each in models)
        assert len(found.attentions) == 2
        assert_close((found.attentions, found.hidden_states), (expected.attentions, expected.hidden_states))
        assert_close(*map(generate, models))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("int8", [False, True])
def test_in_16_bits_it_is_no_further_from_fp32_than_the_unfused_model(pair, dtype, int8):
    exact = nn.Module.float(pair(dtype=dtype)[1])
    ids = torch.randint(1, 123, (1, 40))

    @torch.no_grad()
    def run(model):
        cache = DynamicCache()
        return torch.cat([model(part, past_key_values=cache).logits for part in ids.split([30, 3, *[1] * 7], 1)], 1)

    fused, plain = (relative_error(run(model), run(exact)) for model in pair(dtype=dtype, int8_activations=int8))
    assert fused < 1.15 * plain


def test_a_parallel_block_keeps_its_attention_and_mlp(pair):
    fused, plain = pair("cohere")
    assert {note.split(";")[0] for note in fusion.notes(fused).values()} == {"attention", "MLP"}
    assert all("block not fused" in note for note in fusion.notes(fused).values())
    with native_calls() as calls:
        assert_close(generate(fused), generate(plain))
    assert (calls["heads"], calls["mlp"], calls["residual"]) == (12, 12, 0)


def _wrap(layer):
    stock = layer.forward
    layer.forward = lambda x: stock(x) * 2


def _scale_norm(block):
    block.input_layernorm.weight = nn.Parameter(block.input_layernorm.weight * 2)


CHANGES = {
    "a hook": lambda block: block.self_attn.v_proj.register_forward_hook(lambda *call: call[2] * 2),
    "a pre-hook": lambda block: block.mlp.act_fn.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "a wrapped forward": lambda block: _wrap(block.mlp.up_proj),
    "a replaced layer": lambda block: setattr(block.mlp, "up_proj", nn.Sequential(block.mlp.up_proj, nn.Tanh())),
    "another activation": lambda block: setattr(block.mlp, "act_fn", nn.ReLU()),
    "a weight write": lambda block: block.self_attn.o_proj.weight[:9].fill_(0.1),
    "a rescale": lambda block: block.mlp.down_proj.weight.mul_(3),
    "a removed bias": lambda block: setattr(block.self_attn.o_proj, "bias", None),
    "a norm write": lambda block: block.input_layernorm.weight.mul_(2),
    "a new norm weight": _scale_norm,
    "another eps": lambda block: setattr(block.input_layernorm, "variance_epsilon", 0.1),
    "another scale": lambda block: setattr(block.self_attn, "scaling", 2.0),
    "training": lambda block: setattr(block.self_attn.train(), "attention_dropout", 0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_loading_is_honoured(pair, change):
    results = []
    for model in pair(attention="eager"):
        before = logits(model)
        with torch.no_grad():
            CHANGES[change](model.model.layers[1])
        torch.manual_seed(0)
        results.append(logits(model))
        assert relative_error(results[-1], before) > 0.01
    assert_close(*results)


def test_a_patched_class_and_a_global_hook_are_honoured(pair, monkeypatch):
    models = pair()
    before = logits(models[0])
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: y * 2 if isinstance(m, nn.Linear) else None):
        assert_close(*map(logits, models), 1e-3)
    monkeypatch.setattr(type(models[1].model.norm), "forward", lambda self, x: x * self.weight)
    assert relative_error(logits(models[0]), before) > 0.01
    assert_close(*map(logits, models))


def test_fusion_returns_when_a_hook_is_removed(pair):
    model = pair()[0]
    layer = model.model.layers[0].mlp.up_proj
    with layer.register_forward_hook(lambda *_: None), native_calls() as calls:
        logits(model)
        assert "up_proj has a hook" in fusion.notes(model)[layer]
    assert (calls["heads"], calls["mlp"]) == (2, 1)
    with native_calls() as calls:
        logits(model)
    assert calls["residual"] == 4


def test_gradients_reach_the_input(pair):
    gradients = []
    for model in pair():
        embeddings = torch.linspace(-1, 1, 3 * 96).view(1, 3, 96).requires_grad_()
        model(inputs_embeds=embeddings).logits.square().sum().backward()
        gradients.append(embeddings.grad)
    assert torch.equal(*gradients)


def test_names_and_saved_files_are_the_same(pair, tmp_path):
    names = []
    for folder, model in zip("ab", pair(), strict=True):
        generate(model)
        model.save_pretrained(tmp_path / folder)
        names.append([(name, type(module).__name__) for name, module in model.named_modules()])
    assert names[0] == names[1]
    assert load_file(tmp_path / "a" / "model.safetensors")
    assert {f.name: f.read_bytes() for f in (tmp_path / "a").iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "b").iterdir()
    }


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_fused_on_its_own_weights(pair, duplicate):
    model = pair()[0]
    expected, copied = logits(model), duplicate(model)
    with torch.no_grad():
        model.model.layers[0].mlp.down_proj.weight.mul_(5)
    with native_calls() as calls:
        assert torch.equal(logits(copied), expected)
    assert calls["residual"] == 4


def test_dequantizing_restores_the_classes(pair):
    fused, plain = (model.dequantize() for model in pair())
    assert list(map(type, fused.modules())) == list(map(type, plain.modules()))


def test_a_deleted_block_is_freed_without_a_collection(pair):
    model = pair()[0]
    generate(model)
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(model.model.layers[1].mlp.up_proj)
        del model.model.layers[1]
        assert layer() is None
    finally:
        gc.enable()


def test_two_threads_generate_on_one_model(pair):
    fused, plain = pair("mistral")
    prompts = [PADDED, PADDED[:1], PADDED.flip(0), PADDED[:1, :2]] * 2
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda ids: generate(fused, ids), prompts))
    for ids, found in zip(prompts, results, strict=True):
        assert_close(found, generate(plain, ids))


@pytest.mark.parametrize("kind", ["llama", "rwkv", "mamba", "t5", "bert", "mixtral"])
def test_probing_leaves_no_trace(tiny, kind):
    def state(model):
        attributes = [{k: repr(v) for k, v in vars(m).items() if k[0] != "_"} for m in model.modules()]
        return attributes, {name: each.tolist() for name, each in model.state_dict().items()}

    model = quantize(tiny(kind), **EXACT, fuse=False)
    before, random_state = state(model), torch.get_rng_state()
    fusion.probe.plans._outcomes.clear()
    fusion.fuse(model)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert state(model) == before
    assert_close(logits(model), logits(quantize(tiny(kind), **EXACT, fuse=False)))


def test_a_model_that_cannot_be_probed_loads_and_says_why(tiny, monkeypatch):
    monkeypatch.setattr(fusion.install, "survey_model", lambda *_: 1 / 0)
    model = quantize(tiny(), **EXACT)
    assert fusion.notes(model)[model.model.layers[0].self_attn.q_proj] == (
        "attention not fused: the model's code cannot run without its weights, which fusion's check needs"
    )
    assert_close(logits(model), logits(quantize(tiny(), **EXACT, fuse=False)))


def test_layers_that_share_an_input_are_merged_where_launches_cost(tiny, monkeypatch):
    model, merged = quantize(tiny("bert"), **EXACT), []
    for block in model.bert.encoder.layer:  # a hook keeps the block from running whole
        block.output.register_forward_hook(lambda *_: None)
    stock = fusion.runtime.shared_input.ops.linear_many
    monkeypatch.setattr(fusion.runtime.shared_input, "launches_are_costly", lambda _: True)
    monkeypatch.setattr(
        fusion.runtime.shared_input.ops, "linear_many", lambda *a: merged.append(len(a[1])) or stock(*a)
    )
    assert torch.equal(logits(model), logits(quantize(tiny("bert"), **EXACT, fuse=False)))
    assert merged == [3, 3]
