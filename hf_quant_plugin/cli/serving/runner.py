"""Decodes the requests that are in flight as one batch, which reads the weights once for all of them.

transformers' own continuous batching uses paged attention, which would take the model off its fused path.
"""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.cli.serving.utils import GenerateRunner

from ...cache import batching
from ...compat.caches import takes_old_cache
from ...fusion.calls import parameters_of
from .sequence import Sequence, knows_settings

_MOST_SEQUENCES = 16
_logger = logging.getLogger("transformers.cli")


class BatchingRunner(GenerateRunner):
    """A request that cannot join the batch goes through `generate()`, one at a time."""

    def __init__(self, model: PreTrainedModel, processor: Any, send_results: Callable[..., None]) -> None:
        super().__init__(model, processor, send_results)
        self._waiting: queue.Queue[Sequence] = queue.Queue()
        self._running: list[Sequence] = []
        self._cache: Any = None
        self._cache_name = "past_key_values" if takes_old_cache(model) else "cache"
        self._can_batch = self._check_model()
        if not self._can_batch:
            _logger.warning(
                "This model's cache or settings keep requests from being decoded together, so they take turns."
            )
        threading.Thread(target=self._decode_forever, name="batch", daemon=True).start()

    def generate(
        self, request_id: int, inputs: dict[str, Any], generation_kwargs: dict[str, Any], stream: bool
    ) -> None:
        is_text = inputs.keys() <= {"input_ids", "attention_mask"} and len(inputs["input_ids"]) == 1
        if not (self._can_batch and is_text and knows_settings(generation_kwargs)):
            super().generate(request_id, inputs, generation_kwargs, stream)
            return
        settings = self.model.generation_config.to_diff_dict() | {
            k: v for k, v in generation_kwargs.items() if v is not None
        }
        sequence = Sequence(request_id, inputs["input_ids"].to(self.model.device), settings, self.processor, stream)
        self.count_tokens(prompt=sequence.ids.shape[1])
        self.unfinished_request_ids.add(request_id)
        self._waiting.put(sequence)

    def state(self) -> tuple[int, int, str]:
        running, waiting, details = super().state()
        return running + len(self._running), waiting + self._waiting.qsize(), details

    @torch.no_grad()
    def _check_model(self) -> bool:
        model = self.model
        if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder:
            return False
        if not {"position_ids", "logits_to_keep"} <= parameters_of(type(model).forward).keys():
            return False
        # Some rotary tables follow the longest sequence of a batch.
        rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope or not knows_settings(model.generation_config.to_diff_dict()):
            return False
        output = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=True)
        return batching.can_be_joined(output.get(self._cache_name))

    @torch.no_grad()
    def _decode_forever(self) -> None:
        while True:
            if not self._running or (len(self._running) < _MOST_SEQUENCES and not self._waiting.empty()):
                sequence = self._waiting.get()
                try:
                    self._admit(sequence)
                except Exception as error:  # it fails this request, and not the others
                    self._fail([sequence], error)
            try:
                self._step()
            except Exception as error:
                self._fail(self._running, error)
                self._running, self._cache = [], None

    def _admit(self, sequence: Sequence) -> None:
        """Reads the prompt by itself, so that no padding is computed."""
        if sequence.request_id in self.cancelled_request_ids:
            self._finish(sequence, None)
            return
        output = self.model(input_ids=sequence.ids, use_cache=True, logits_to_keep=1)
        if not self._advance([sequence], output.logits):
            return
        if self._running:
            batching.join(self._cache, output[self._cache_name])
        else:
            self._cache = output[self._cache_name]
        self._running.append(sequence)

    def _step(self) -> None:
        if not (running := self._running):
            return
        lengths = torch.tensor([[each.ids.shape[1]] for each in running], device=self.model.device)
        mask = torch.arange(int(lengths.max()), device=lengths.device).flip(0) < lengths
        ids = torch.cat([each.ids[:, -1:] for each in running])
        inputs = {"input_ids": ids, "attention_mask": mask.long(), "position_ids": lengths - 1}
        logits = self.model(**inputs, **{self._cache_name: self._cache}, use_cache=True).logits
        staying = self._advance(running, logits)
        self._running = [running[place] for place in staying]
        if not staying:
            self._cache = None
        elif len(staying) < len(running):
            batching.keep(self._cache, staying, max(each.ids.shape[1] for each in self._running) - 1)

    def _advance(self, sequences: list[Sequence], logits: torch.Tensor) -> list[int]:
        """Gives each sequence its next token, and returns the places of those that go on."""
        tokens = [each.choose(logits[place : place + 1, -1]) for place, each in enumerate(sequences)]
        streamed = [(each.request_id, token) for each, token in zip(sequences, tokens, strict=True) if each.is_streamed]
        if streamed:
            self.send_results(*map(list, zip(*streamed, strict=True)), [])
        self.count_tokens(generated=len(tokens))
        staying = []
        for place, sequence in enumerate(sequences):
            if sequence.is_done or sequence.request_id in self.cancelled_request_ids:
                self._finish(sequence, None if sequence.is_streamed else sequence.answer)
            else:
                staying.append(place)
        return staying

    def _fail(self, sequences: list[Sequence], error: Exception) -> None:
        _logger.exception("A request failed")
        for sequence in sequences:
            self._finish(
                sequence, ValueError(str(error)) if isinstance(error, ValueError) else RuntimeError(repr(error))
            )

    def _finish(self, sequence: Sequence, result: object) -> None:
        with self.lock:
            self.unfinished_request_ids.discard(sequence.request_id)
            self.cancelled_request_ids.discard(sequence.request_id)
        self.send_results([], [], [(sequence.request_id, result)])
