"""Runs an exported graph in ONNX Runtime beside the model in torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor

from ...compat.tracing import rope_reach
from .decoder import Decoder
from .tracing import first_line

TOLERANCE = 2e-3  # of a token's logits; both sides are fp32 with exact activations
_PAST_WINDOW = 8
_MAX_CACHE_ELEMENTS = 1 << 27


def _session(path: Path) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised too
    # With these off, the weights stay mapped from the file and are not copied.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = False
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(path, options, providers, disabled_optimizers=["ConstantFolding"])


def _cases(decoder: Decoder) -> Iterator[tuple[str, list[Tensor], list[list[Tensor]]]]:
    """A name, a cache to start from, and the tokens of each step."""
    padded = (torch.arange(9) >= torch.tensor([[0], [3], [1]])).long()
    steps = [decoder.tokens(padded[:, :end], new) for end, new in ((5, 5), (6, 1), (8, 2), (9, 1))]
    yield "on a padded batch", decoder.past(3, 0), steps

    ones = torch.ones((1, 4), dtype=torch.int64)
    yield "on a single token", decoder.past(1, 0), [decoder.tokens(ones[:, :1], 1)]
    if "position_ids" in decoder.token_names:
        # Some models count positions from a little past their table's start.
        far = max(0, rope_reach(decoder.model, decoder.context) - 8)
        yield f"at position {far}", decoder.past(1, 0), [decoder.tokens(ones, 4, far)]

    for window in decoder.windows:
        length = window + _PAST_WINDOW
        elements = length * sum(heads * size for heads, size in decoder.head_shapes)
        if length + 2 <= decoder.context and elements <= _MAX_CACHE_ELEMENTS:
            seeded = torch.Generator().manual_seed(0)
            made = {
                shape: torch.randn(1, shape[0], length, shape[1], generator=seeded) for shape in decoder.head_shapes
            }
            # Values outside the window are large, so that attending to one shows.
            weights = torch.where(torch.arange(length) <= _PAST_WINDOW, float(window), 1.0)[:, None]
            keys, values = ({shape: held * factor for shape, held in made.items()} for factor in (0.1, weights))
            past = [(values if index % 2 else keys)[shape] for index, shape in enumerate(decoder.head_shapes)]
            mask = torch.ones((1, length + 2), dtype=torch.int64)
            yield f"past its window of {window} tokens", past, [decoder.tokens(mask, 2)]


def compare(path: Path, decoder: Decoder) -> None:
    """Raises unless the logits agree. Each side carries its own cache from step to step."""
    try:
        session = _session(path)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ValueError(f"ONNX Runtime does not load the graph ({first_line(error)}).") from error
    for case, start, steps in _cases(decoder):
        cache = decoder.cache(start, windowed=True)
        past = [held.numpy() for held in start]
        for step, tokens in enumerate(steps, 1):
            where = f"{case}, at step {step}"
            feed = dict(zip(decoder.input_names, [*(tensor.numpy() for tensor in tokens), *past], strict=True))
            try:
                found, *past = session.run(decoder.output_names, feed)
            except Exception as error:
                raise ValueError(f"ONNX Runtime fails {where} ({first_line(error)}).") from error
            expected = decoder.logits(tokens, cache)
            real = tokens[1][:, -expected.shape[1] :].bool()
            worst = ((torch.from_numpy(found) - expected).norm(dim=-1) / expected.norm(dim=-1))[real].max()
            if not worst <= TOLERANCE:
                raise ValueError(
                    f"ONNX Runtime's logits differ from torch's by {worst:.2%} {where}. "
                    "The model does something there that its trace did not record."
                )
