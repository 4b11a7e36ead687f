"""Describes a tokenizer in GGUF's metadata. Its kind is found by running it, and not from its name."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerBase

from ...formats.gguf.block_types import import_gguf
from .table import TEMPLATE_ADVICE

# Texts with all that the ways of splitting differ on: case, digits, apostrophes and runs of spaces.
PROBES = (
    "The quick brown fox doesn't jump over 12345678 lazy dogs, and WE'VE seen it in 2024.",
    "def camelCase(x):\n\n    return x  + 3.14159  # a/b\t(done)...\n/root\r\n\r\nend   7",
    "Größe naïve café, привет 世界 🙂!",
)
# This tells ways of splitting apart too. It is not among the probes, as older releases of llama.cpp get it wrong.
_WITH_MARKS = "नमस्ते"
_SPACE = "▁"  # SentencePiece's
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LOWEST_SCORE = -1e9
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before it left
    takes_whole_words: bool = False  # a word that is in the vocabulary is not built up from merges


# By llama.cpp's `tokenizer.ggml.pre`.
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT_2,)),
    "smollm": _Splitting((r"\p{N}", _GPT_2)),
    "qwen2": _Splitting((_by_letters(r"\p{N}"),)),
    "dbrx": _Splitting((_by_letters(r"\p{N}{1,3}"),)),
    "llama-bpe": _Splitting((_by_letters(r"\p{N}{1,3}"),), takes_whole_words=True),
    "tekken": _Splitting((_by_case(r"\p{N}"),), takes_whole_words=True),
    "gpt-4o": _Splitting((_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"),)),
}


def _refuse(fault: str) -> NoReturn:
    raise ValueError(f"This tokenizer cannot be written to GGUF, as it {fault}. {TEMPLATE_ADVICE}")


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: Sequence[int]) -> dict[str, Any]:
    """`size` is the number of the model's embeddings, and `stop_ids` are the tokens that end its answers."""
    backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        _refuse("is not backed by the tokenizers library")
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE" or model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        _refuse(f"is of the kind {model['type']}, and not byte-level or SentencePiece BPE")
    if max(model["vocab"].values()) >= size:
        raise ValueError(f"The tokenizer has more tokens than the model's {size:,} embeddings. Is it this model's?")
    normalized = [backend.normalizer.normalize_str(text) if backend.normalizer else text for text in PROBES]
    if any(new.replace(_SPACE, " ").strip() != old for new, old in zip(normalized, PROBES, strict=True)):
        _refuse("changes text before it splits it")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    ranks = {first + second: rank for rank, (first, second) in reversed(list(enumerate(merges)))}
    tokens, types = _list_tokens(tokenizer, model, size, ranks)
    if model.get("byte_fallback"):
        own = _describe_sentencepiece(tokenizer, tokens, ranks)
    else:
        own = {"model": "gpt2", "pre": _name_splitting(backend, model), "merges": [" ".join(each) for each in merges]}
    found = {**own, "tokens": tokens, "token_type": types, **_special_tokens(tokenizer, size, stop_ids)}
    return {f"tokenizer.ggml.{key}": value for key, value in found.items()} | _chat_templates(tokenizer)


def _list_tokens(
    tokenizer: PreTrainedTokenizerBase, model: Mapping[str, Any], size: int, ranks: Mapping[str, int]
) -> tuple[list[str], list[int]]:
    kinds = import_gguf().TokenType
    tokens, types = [f"[PAD{number}]" for number in range(size)], [kinds.UNUSED] * size
    for text, number in model["vocab"].items():
        is_byte = model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text)
        tokens[number], types[number] = text, kinds.BYTE if is_byte else kinds.NORMAL
    for number, added in tokenizer.added_tokens_decoder.items():
        text = added.content
        # A token past the embeddings, such as an image's, never reaches the language model.
        # Merges build SentencePiece's runs of spaces, whether or not those are listed as added.
        if number >= size or types[number] == kinds.BYTE or (_SPACE in text and text in ranks):
            continue
        if text == model.get("unk_token") and model.get("byte_fallback"):
            types[number] = kinds.UNKNOWN
        else:
            types[number] = kinds.CONTROL if added.special else kinds.USER_DEFINED
        tokens[number] = text if added.special else text.replace(_SPACE, " ")
    return tokens, [int(kind) for kind in types]


def _describe_sentencepiece(
    tokenizer: PreTrainedTokenizerBase, tokens: list[str], ranks: Mapping[str, int]
) -> dict[str, Any]:
    """llama.cpp joins the neighbours whose token has the highest score, which is what the earliest merge does."""
    if len({token for token in tokens if _BYTE_TOKEN.fullmatch(token)} | {"<0x09>"}) < 256:  # Gemma has a plain tab
        _refuse("lacks a token for each byte")
    return {
        "model": "llama",
        "pre": "default",
        "scores": [-float(ranks[token]) if token in ranks else _LOWEST_SCORE for token in tokens],
        "add_space_prefix": tokenizer.tokenize("a")[0].startswith(_SPACE),
    }


def _name_splitting(backend: Tokenizer, model: Mapping[str, Any]) -> str:
    def split(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
        return [word for text in (*PROBES, _WITH_MARKS) for word, _ in splitter.pre_tokenize_str(text)]

    def build(splitting: _Splitting) -> pre_tokenizers.PreTokenizer:
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    words = split(backend.pre_tokenizer) if backend.pre_tokenizer else None
    names = [name for name, splitting in _SPLITTINGS.items() if split(build(splitting)) == words]
    if not names:
        _refuse(f"splits text unlike any of {', '.join(_SPLITTINGS)}")
    return max(names, key=lambda name: _SPLITTINGS[name].takes_whole_words == bool(model.get("ignore_merges")))


def _special_tokens(tokenizer: PreTrainedTokenizerBase, size: int, stop_ids: Sequence[int]) -> dict[str, int | bool]:
    stops = list(dict.fromkeys(each for each in (tokenizer.eos_token_id, *stop_ids) if each is not None))
    ids = {
        "bos": tokenizer.bos_token_id,
        "unknown": tokenizer.unk_token_id,
        "padding": tokenizer.pad_token_id,
        **dict(zip(("eos", "eot", "eom"), stops, strict=False)),
    }
    plain, full = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    adds_bos, adds_eos = full[:1] == [tokenizer.bos_token_id], full[-1:] == [tokenizer.eos_token_id]
    if full[adds_bos : len(full) - adds_eos] != plain:
        _refuse("adds other tokens to a text than those for its start and its end")
    found = {f"{role}_token_id": number for role, number in ids.items() if number is not None and 0 <= number < size}
    return {**found, "add_bos_token": adds_bos, "add_eos_token": adds_eos}


def _chat_templates(tokenizer: PreTrainedTokenizerBase) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else dict(templates)
    found = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    if named:
        found["tokenizer.chat_templates"] = list(named)
    return found | {f"tokenizer.chat_template.{name}": text for name, text in named.items()}


def name_for_tokenizer(name: str, tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns a `general.name`. If that says "phi3", llama.cpp drops the spaces after special tokens, as Phi-3 does,
    and fails unless the vocabulary has Phi-3's."""
    added = {token.content: token for token in tokenizer.added_tokens_decoder.values()}
    has_tokens = added.keys() >= {"<unk>", "<s>", "</s>", "<|endoftext|>"}
    if not has_tokens or not any(token.rstrip for token in added.values()):
        return re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    return name if re.search(r"(?i)phi-?3", name) else f"{name} (phi3)"
