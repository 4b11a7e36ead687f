"""Small random language models with real kinds of tokenizer, which other runtimes can open."""

import json
from importlib.util import find_spec

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_quant_plugin import export
from hf_quant_plugin.exports.gguf.vocabulary import PROBES

VOCABULARY = 448
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
TOKENS = torch.randint(4, 400, (1, 48), generator=torch.Generator().manual_seed(0))
_SPECIAL = ["<unk>", "<s>", "</s>", "<|end|>"]
_CORPUS = [*PROBES, "the library opened on the corner of the old market, and held 4000 books"] * 2

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "pad_token_id": 0,
}
_DECODER = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 1, "rope_theta": 500.0}
_EXPERTS = {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}
_GEMMA = {**_DECODER, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8}
_ORIGINAL = "original_max_position_embeddings"
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 32}
_LONGROPE = {"type": "longrope", "short_factor": [1.0 + i for i in range(12)], "long_factor": [9.0] * 12}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
# Each has its `model_type` first. Between them they have every kind of rotary scaling.
MODELS = {
    "llama": ("llama", {**_DECODER, "rope_scaling": _LLAMA_3, "attention_bias": True}),
    "mistral": ("mistral", {**_DECODER, "head_dim": 64, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "mixtral": ("mixtral", _EXPERTS),
    "qwen2": ("qwen2", {**_DECODER, "rope_scaling": {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 256}}),
    "qwen3": ("qwen3", {**_DECODER, "head_dim": 64, "tie_word_embeddings": True}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            **_DECODER,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
            "head_dim": 32,
            "norm_topk_prob": True,
        },
    ),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        {
            **_GEMMA,
            "num_hidden_layers": 6,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
        },
    ),
    "phi3": ("phi3", {**_DECODER, "partial_rotary_factor": 0.75, "rope_scaling": _LONGROPE, _ORIGINAL: 256}),
    "granite": ("granite", {**_DECODER, **_GRANITE}),
    "granitemoe": ("granitemoe", {**_EXPERTS, **_GRANITE, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", _SIZES),
    "olmo": ("olmo", _DECODER),  # not in the table
}
IN_TABLE = [name for name in MODELS if name != "olmo"]

needs_llama_cpp = pytest.mark.skipif(not find_spec("llama_cpp"), reason="needs llama-cpp-python")


def byte_level_tokenizer(pattern=None, **options):
    tokens = Tokenizer(models.BPE(**options))
    steps = [] if pattern is None else [pre_tokenizers.Split(Regex(pattern), "isolated")]
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokens.pre_tokenizer, tokens.decoder = pre_tokenizers.Sequence([*steps, bytes_step]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokens.train_from_iterator(_CORPUS, trainer)
    return _wrap(tokens)


def sentencepiece_tokenizer():
    """As Llama 2's: it starts a text with a space and `<s>`, and spells out in bytes what it does not know."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator([PROBES[0], _CORPUS[-1]], trainers.BpeTrainer(vocab_size=140, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    pieces = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(model["vocab"], key=model["vocab"].get)]
    # SentencePiece joins any two pieces that make a third, and a converted one lists all those merges.
    splits = [(piece[:i], piece[i:]) for piece in pieces[260:] for i in range(1, len(piece))]
    merges = [pair for pair in splits if set(pair) <= set(pieces[260:])]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokens = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokens.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokens.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokens.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokens.add_special_tokens(_SPECIAL)
    return _wrap(tokens)


def _wrap(tokens):
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokens, chat_template=CHAT_TEMPLATE, **special)


def save_runnable(name, folder, **changes):
    """Its weights are large enough for attention to be sharp, so that a wrong order or setting shows in the logits."""
    model_type, settings = MODELS[name]
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps({**settings, **changes})))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=config.hidden_size**-0.5)
            else:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (sentencepiece_tokenizer() if name in ("llama", "phi3") else byte_level_tokenizer()).save_pretrained(folder)
    return folder


def export_gguf(model, folder, **options):
    """Returns the path of the file."""
    export(model, folder, "gguf", **options)
    (path,) = folder.glob("*.gguf")
    return path


@torch.no_grad()
def run(model):
    return model(input_ids=TOKENS).logits[0]
