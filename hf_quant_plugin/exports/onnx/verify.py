"""Runs an exported graph in ONNX Runtime, and compares its logits with those of the model in torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch
from torch import Tensor

from ...compat.tracing import rope_reach
from .decoder import Decoder
from .encoder import Encoder
from .tracing import summarize_error

TOLERANCE = 2e-3  # the relative error of one token's logits; both sides are fp32 with exact activations
_TOKENS_PAST_WINDOW = 8
_MAX_CACHE_ELEMENTS = 1 << 27


class _Case(NamedTuple):
    name: str  # for an error message
    past: list[Tensor]  # the cache to start from
    steps: list[list[Tensor]]  # the tokens of each call


def _open_session(path: Path) -> onnxruntime.InferenceSession:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # it raises its errors too, so it need not print them
    # With these off, the weights stay mapped from the file and are not copied.
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.enable_cpu_mem_arena = False
    providers = ["CPUExecutionProvider"]
    return onnxruntime.InferenceSession(path, options, providers, disabled_optimizers=["ConstantFolding"])


def _window_case(decoder: Decoder, window: int) -> _Case:
    """Starts from a made-up cache that is a little longer than a sliding window."""
    length = window + _TOKENS_PAST_WINDOW
    seeded = torch.Generator().manual_seed(0)
    noise = {shape: torch.randn(1, shape.heads, length, shape.size, generator=seeded) for shape in decoder.head_shapes}
    # Values outside the window are large, so that attending to one shows.
    magnitudes = torch.where(torch.arange(length) <= _TOKENS_PAST_WINDOW, float(window), 1.0)[:, None]
    keys = {shape: tensor * 0.1 for shape, tensor in noise.items()}
    values = {shape: tensor * magnitudes for shape, tensor in noise.items()}
    past = [(values if index % 2 else keys)[shape] for index, shape in enumerate(decoder.head_shapes)]
    mask = torch.ones((1, length + 2), dtype=torch.int64)
    return _Case(f"past its window of {window} tokens", past, [decoder.make_tokens(mask, 2)])


def _make_cases(decoder: Decoder) -> Iterator[_Case]:
    padded = (torch.arange(9) >= torch.tensor([[0], [3], [1]])).long()
    steps = [decoder.make_tokens(padded[:, :end], new) for end, new in ((5, 5), (6, 1), (8, 2), (9, 1))]
    yield _Case("on a padded batch", decoder.make_past(3, 0), steps)

    ones = torch.ones((1, 4), dtype=torch.int64)
    yield _Case("on a single token", decoder.make_past(1, 0), [decoder.make_tokens(ones[:, :1], 1)])
    if "position_ids" in decoder.token_names:
        # Some models count positions from a little past their table's start, so this stops short of the end.
        position = max(0, rope_reach(decoder.model, decoder.context_length) - 8)
        yield _Case(f"at position {position}", decoder.make_past(1, 0), [decoder.make_tokens(ones, 4, position)])

    elements_per_token = sum(shape.heads * shape.size for shape in decoder.head_shapes)
    for window in decoder.sliding_windows:
        length = window + _TOKENS_PAST_WINDOW
        if length + 2 <= decoder.context_length and length * elements_per_token <= _MAX_CACHE_ELEMENTS:
            yield _window_case(decoder, window)


def _run_case(session: onnxruntime.InferenceSession, decoder: Decoder, case: _Case) -> None:
    """Each side carries its own cache from step to step."""
    cache = decoder.make_cache(case.past, windowed=True)
    past = [tensor.numpy() for tensor in case.past]
    for step, tokens in enumerate(case.steps, 1):
        where = f"{case.name}, at step {step}"
        feed = dict(zip(decoder.input_names, [*(tensor.numpy() for tensor in tokens), *past], strict=True))
        try:
            found, *past = session.run(decoder.output_names, feed)
        except Exception as error:
            raise ValueError(f"ONNX Runtime fails {where} ({summarize_error(error)}).") from error
        expected = decoder.compute_logits(tokens, cache)
        errors = (torch.from_numpy(found) - expected).norm(dim=-1) / expected.norm(dim=-1)
        _, mask, *_ = tokens
        worst = errors[mask[:, -expected.shape[1] :].bool()].max()  # padding's logits mean nothing
        if not worst <= TOLERANCE:  # NaN fails too
            raise ValueError(
                f"ONNX Runtime's logits differ from torch's by {worst:.2%} {where}. "
                "The model does something there that its trace did not record."
            )


def _run_encoder(session: onnxruntime.InferenceSession, encoder: Encoder, inputs: list[Tensor]) -> None:
    where = f"on an input of shape {list(inputs[0].shape)}"
    feed = {name: tensor.numpy() for name, tensor in zip(encoder.input_names, inputs, strict=True)}
    try:
        outputs = session.run(encoder.output_names, feed)
    except Exception as error:
        raise ValueError(f"ONNX Runtime fails {where} ({summarize_error(error)}).") from error
    for name, found, expected in zip(encoder.output_names, outputs, encoder(inputs), strict=True):
        difference = (torch.from_numpy(found) - expected).float().norm() / expected.float().norm()
        if not difference <= TOLERANCE:
            raise ValueError(
                f"ONNX Runtime's {name} differs from torch's by {difference:.2%} {where}. "
                "The model does something there that its trace did not record."
            )


def compare_with_torch(path: Path, wrapper: Decoder | Encoder) -> None:
    """Raises unless the graph at `path` gives the model's outputs."""
    try:
        session = _open_session(path)
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise ValueError(f"ONNX Runtime does not load the graph ({summarize_error(error)}).") from error
    if isinstance(wrapper, Encoder):
        for inputs in wrapper.make_cases():
            _run_encoder(session, wrapper, inputs)
    else:
        for case in _make_cases(wrapper):
            _run_case(session, wrapper, case)
