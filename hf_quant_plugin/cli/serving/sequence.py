"""One request's tokens, and how it chooses the next one."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

# The settings that a sequence follows. In this order, as in `generate()`, each but those of sampling makes a processor.
_PROCESSORS = {"sequence_bias": "SequenceBiasLogitsProcessor", "repetition_penalty": "RepetitionPenaltyLogitsProcessor"}
_WARPERS = {"temperature": "TemperatureLogitsWarper", "top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper"}
_OTHERS = ("max_new_tokens", "eos_token_id", "do_sample", "seed", "stop_strings")
_WITHOUT_EFFECT = (
    "bos_token_id",
    "pad_token_id",
    "max_length",
    "transformers_version",
    "_from_model_config",
    "use_cache",
)
_KNOWN = {*_PROCESSORS, *_WARPERS, *_OTHERS, *_WITHOUT_EFFECT}
_DEFAULT_TOP_K = 50  # as in `generate()`


def knows_settings(settings: Mapping[str, object]) -> bool:
    return all(name in _KNOWN or value is None or value is False for name, value in settings.items())


class Sequence:
    """The constructor raises `ValueError` for a setting that is out of range."""

    def __init__(
        self, request_id: int, prompt: Tensor, settings: Mapping[str, Any], processor: Any, is_streamed: bool
    ) -> None:
        self.request_id, self.ids, self.is_streamed = request_id, prompt, is_streamed
        self.answer: list[int] = []
        self.is_done = False
        self._most_tokens, self._samples = settings["max_new_tokens"], bool(settings.get("do_sample"))
        if self._most_tokens < 1 or not prompt.numel():
            raise ValueError("A request needs a prompt, and room for at least one new token.")
        settings = {"top_k": _DEFAULT_TOP_K, **settings}
        kinds = _PROCESSORS | _WARPERS if self._samples else _PROCESSORS
        chosen = {name: kind for name, kind in kinds.items() if settings.get(name) not in (None, {})}
        if not settings["top_k"]:
            chosen.pop("top_k", None)
        values = {
            name: float(settings[name]) if name in ("temperature", "repetition_penalty") else settings[name]
            for name in chosen
        }
        self._processors = [getattr(transformers, kind)(values[name]) for name, kind in chosen.items()]
        ends = settings.get("eos_token_id")
        self._end_tokens = ends if isinstance(ends, list | tuple) else [ends]
        stops, tokenizer = settings.get("stop_strings"), getattr(processor, "tokenizer", processor)
        self._stop = transformers.StopStringCriteria(tokenizer, stops) if stops else None
        self._generator = torch.Generator(prompt.device)
        if settings.get("seed") is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(settings["seed"])

    def choose(self, logits: Tensor) -> int:
        """Takes `[1, vocabulary]`, and adds a token."""
        scores = logits.float()
        for processor in self._processors:
            scores = processor(self.ids, scores)
        if self._samples:
            token = torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        else:
            token = scores.argmax(-1, keepdim=True)
        self.ids = torch.cat([self.ids, token], 1)
        self.answer.append(int(token))
        is_stopped = self._stop is not None and bool(self._stop(self.ids, scores))
        self.is_done = is_stopped or self.answer[-1] in self._end_tokens or len(self.answer) >= self._most_tokens
        return self.answer[-1]
