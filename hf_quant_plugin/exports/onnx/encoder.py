"""Wraps an encoder of text or images as a function of tensors, under the names that Optimum expects."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...structure.roles import context_length, transformers_part
from ...structure.vocabulary import vocabulary_size

INPUTS = ("input_ids", "pixel_values")
_LONGEST_CHECK = 512


class Encoder(nn.Module):
    """Takes `input_names` and gives `output_names`. The batch is free, and so is the length of a text."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.reads_text = model.main_input_name == "input_ids"
        self.input_names = [model.main_input_name, *["attention_mask"] * self.reads_text]
        unwrapped = transformers_part(model) or model
        self._token_types = getattr(model.config, "type_vocab_size", 0)
        if self._token_types > 1 and "token_type_ids" in inspect.signature(unwrapped.forward).parameters:
            self.input_names.append("token_type_ids")
        self.context_length = context_length(model.config) if self.reads_text else 2
        output = self._call(self.make_inputs(1, 4))
        self.output_names = [name for name, value in output.items() if isinstance(value, Tensor)]

    def make_inputs(self, batch: int, length: int) -> list[Tensor]:
        """Makes up inputs. Each text has one more token of padding than the one before."""
        seeded = torch.Generator().manual_seed(length)
        if not self.reads_text:
            side = getattr(self.model.config, "image_size", 224)
            sides = (side, side) if isinstance(side, int) else side
            return [torch.randn(batch, getattr(self.model.config, "num_channels", 3), *sides, generator=seeded)]
        ids = torch.randint(vocabulary_size(self.model), (batch, length), generator=seeded)
        mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
        return [ids, mask, ids % max(1, self._token_types)][: len(self.input_names)]

    def make_cases(self) -> Iterator[list[Tensor]]:
        # Some models count positions from a little past their table's start, so this stops short of the end.
        longest = max(4, min(self.context_length, _LONGEST_CHECK) - 4)
        return (self.make_inputs(*sizes) for sizes in ((3, 9), (1, 1), (1, longest)))

    def _call(self, inputs: list[Tensor]) -> dict[str, object]:
        return self.model(**dict(zip(self.input_names, inputs, strict=True)), return_dict=True)

    def forward(self, inputs: list[Tensor]) -> tuple[object, ...]:
        output = self._call(inputs)
        return tuple(output[name] for name in self.output_names)
