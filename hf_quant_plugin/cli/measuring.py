"""What the command measures a model on: windows of a text for a language model, and samples for any other."""

import math
from dataclasses import asdict, dataclass
from functools import cache

from torch import Tensor
from transformers import PreTrainedModel

from ..data.media import find_media, suffixes_for
from ..data.model_inputs import Inputs
from ..reports.agreement import read_inputs
from ..reports.evaluation import evaluate_samples, evaluate_tokens, token_ids
from ..reports.record import MeasuredAgreement, Measurement
from . import data
from .data import Data
from .source import Source


@dataclass(frozen=True)
class Windows:
    ids: Tensor
    label: str
    count: int
    length: int

    @property
    def tokens(self) -> int:
        return min(self.count * self.length, len(self.ids))

    def measure(self, model: PreTrainedModel, reference: PreTrainedModel) -> Measurement:
        figures = evaluate_tokens(model, reference, self.ids, self.count, self.length)
        if not math.isfinite(figures.kl):
            raise ValueError("The model's or the reference's predictions are not finite. Try --dtype float32.")
        return Measurement(**asdict(figures), text=self.label)


@dataclass(frozen=True)
class Samples:
    inputs: list[Inputs]
    label: str

    @property
    def tokens(self) -> int:
        return sum(each["input_ids"].numel() for each in self.inputs if "input_ids" in each)

    def measure(self, model: PreTrainedModel, reference: PreTrainedModel) -> MeasuredAgreement:
        return MeasuredAgreement(**asdict(evaluate_samples(model, reference, self.inputs)), text=self.label)


def prepare(source: Source, tokenizer_source: Source, given: Data | None, count: int, length: int) -> Windows | Samples:
    """Reads the data before any weight is loaded. With none given, it takes the default text."""
    model, text = source.skeleton, given or data.text(None)
    if source.is_language_model and not find_media(text.value, "test", suffixes_for(model)):
        return Windows(token_ids(text.value, tokenizer_source.load_tokenizer(), model), text.label, count, length)
    if given is None and (model.main_input_name != "input_ids" or (suffixes_for(model) and not model.can_generate())):
        raise ValueError(f"{source.name} takes images or sound. To measure it, name a folder of them.")
    tokenizer, processor = cache(tokenizer_source.load_tokenizer), tokenizer_source.load_processor
    return Samples(read_inputs(text.value, model, tokenizer, processor, count, length), text.label)
