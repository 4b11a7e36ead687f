"""The problems that each back end is given. Their answers come from plain torch, in fp32 on the CPU."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import AutoConfig, AutoModelForCausalLM

from ...config import QuantConfig
from ...integration.in_memory import quantize
from ...kernels.interface import Backend
from ...kernels.resident import ResidentWeight
from ...methods import METHODS
from ...tensor.scheme import TRELLIS, Scheme
from ...tensor.weight import QuantWeight
from .engines import Engine

SIZE = 4096  # each weight is square, as a projection of an 8B model is
_ROUNDED_ROWS = 64  # the others repeat these
_EXPERTS = 8
_TIMED_SECONDS = 0.03
_ERROR_OF_ROUNDED_INPUTS = 0.03
_SMALL_MODEL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}

_Row = TypeVar("_Row", int, Tensor)


class Finding(NamedTuple):
    error: float
    allowed: float
    ms: float | None = None
    dense_ms: float | None = None
    kernel: str | None = None  # as `report` would name it


@dataclass(frozen=True)
class Case:
    title: str
    run: Callable[[Engine], Finding]
    suits: Callable[[Engine], bool] = lambda engine: True


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _make_up_trellis(dense: Tensor, scheme: Scheme) -> QuantWeight:
    """Any codes will do. Searching for good ones needs the C kernel, which this machine may lack."""
    plain = METHODS["rtn"].quantize(dense, Scheme(scheme.bits, scheme.group_size, symmetric=True))
    ones = torch.ones(SIZE)
    return replace(plain, scale=plain.scale / 32, codebook=TRELLIS, input_scale=ones, extra={"column_scale": ones})


@lru_cache(1)
def _weight(scheme: Scheme, method: str) -> tuple[QuantWeight, Tensor]:
    """Returns a weight and its values. Its rows repeat in a random order, so that a kernel must not mix them up."""
    dense, scheme = _random(_ROUNDED_ROWS, SIZE) / SIZE**0.5, scheme.fitted(SIZE)
    few = _make_up_trellis(dense, scheme) if scheme.codebook == TRELLIS else METHODS[method].quantize(dense, scheme)
    order = torch.randint(_ROUNDED_ROWS, (SIZE,), generator=torch.Generator().manual_seed(0))
    weight = few.with_tensors({name: tensor[order] for name, tensor in few.row_tensors().items()})
    return weight, weight.dequantize()


def _milliseconds(job: Callable[[], object], engine: Engine) -> float:
    """Times a run of calls, and waits for the device only at its end, as a model would."""
    count = 1
    while True:
        engine.wait()
        start = time.perf_counter()
        for _ in range(count):
            job()
        engine.wait()
        if (seconds := time.perf_counter() - start) > _TIMED_SECONDS:
            return 1000 * seconds / count
        count *= 4


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """That of the worst row. A result that is not finite counts as wholly wrong."""
    errors = (found.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.nan_to_num(1.0, 1.0).max().item()


class _Operation(NamedTuple):
    packed: Callable[[Backend, Tensor, ResidentWeight], Tensor]
    dense: Callable[[Tensor, Tensor], Tensor]  # takes the input and the weight's values
    rounds_inputs: bool = False


def _scatter(row: _Row, count: int) -> _Row:
    """Gives a row of the input its expert, or its place in a table, out of order."""
    return (5 * row + 3) % count


def _indices(x: Tensor, count: int) -> Tensor:
    return _scatter(torch.arange(len(x), device=x.device), count)


def _dense_experts(x: Tensor, values: Tensor) -> Tensor:
    """Row `i` has the expert of row `i % _EXPERTS`."""
    stack, y = values.view(_EXPERTS, -1, SIZE), x.new_empty(len(x), SIZE // _EXPERTS)
    for row in range(min(len(x), _EXPERTS)):
        y[row::_EXPERTS] = x[row::_EXPERTS] @ stack[_scatter(row, _EXPERTS)].T
    return y


_PRODUCT = _Operation(lambda backend, x, w: backend.linear(x, w, None, True), linear, rounds_inputs=True)
_EXACT_PRODUCT = _Operation(lambda backend, x, w: backend.linear(x, w, None, False), linear)
_GRADIENT = _Operation(lambda backend, x, w: backend.input_grad(x, w), torch.matmul)
_LOOKUP = _Operation(
    lambda backend, x, w: backend.rows(w, _indices(x, SIZE)), lambda x, table: table[_indices(x, SIZE)]
)
_STACK = _Operation(
    lambda backend, x, w: backend.expert_linear(x, w, _indices(x, _EXPERTS), SIZE // _EXPERTS, True),
    _dense_experts,
    rounds_inputs=True,
)


def _try_operation(operation: _Operation, scheme: Scheme, rows: int, engine: Engine, method: str = "rtn") -> Finding:
    weight, values = _weight(scheme, method)
    x = _random(rows, SIZE).to(engine.dtype)
    expected, x = operation.dense(x.float(), values), x.to(engine.device)
    w = engine.backend.to_resident(weight.to(engine.device))
    packed, dense = partial(operation.packed, engine.backend, x, w), partial(operation.dense, x, values.to(x))
    error, allowed = _relative_error(packed(), expected), max(4 * torch.finfo(engine.dtype).eps, 1e-4)
    if operation.rounds_inputs and _is_cpu(engine):
        allowed = _ERROR_OF_ROUNDED_INPUTS
    dense()
    times = (_milliseconds(packed, engine), _milliseconds(dense, engine))
    return Finding(error, allowed, *times, engine.backend.name(engine.device, w))


def _try_model(engine: Engine) -> Finding:
    """Generates with a small random model, which takes fusion and the cache too."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        config = AutoConfig.for_model("llama", **_SMALL_MODEL, num_hidden_layers=2, pad_token_id=0)
        model = quantize(AutoModelForCausalLM.from_config(config, dtype=engine.dtype), QuantConfig()).to(engine.device)
    ids = torch.arange(3, 5, device=engine.device)[None]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    expected = model.cpu().dequantize().float()(found.sequences[:, :-1].cpu()).logits[:, 1:]
    return Finding(_relative_error(torch.stack(found.logits, 1), expected), _ERROR_OF_ROUNDED_INPUTS)


def _is_cpu(engine: Engine) -> bool:
    return engine.device.type == "cpu"


_DEFAULT = Scheme(4, 64)
_OTHER_SCHEMES = {
    "8 bits": Scheme(8, 64),
    "8 bits by row": Scheme(8, -1),
    "3 bits": Scheme(3, 64),
    "q4_k": Scheme(4, 32, True, "q4_k"),
    "nf4": Scheme(4, 64, True, "nf4"),
    "fp8": Scheme(8, 128, True, "fp8"),
    "trellis": Scheme(3, -1, True, TRELLIS),
}
_try_default = partial(_try_operation, method="sinq")

# The most used come first, as compiling on a GPU may leave no time for the last.
CASES = (
    Case("4 bits, 1 token", partial(_try_default, _PRODUCT, _DEFAULT, 1)),
    Case("4 bits, 16 tokens", partial(_try_default, _PRODUCT, _DEFAULT, 16)),
    Case("4 bits, 320 tokens", partial(_try_default, _PRODUCT, _DEFAULT, 320), lambda engine: engine.is_default),
    Case("4 bits, exact inputs", partial(_try_default, _EXACT_PRODUCT, _DEFAULT, 1), _is_cpu),
    Case("4 bits, gradient", partial(_try_default, _GRADIENT, _DEFAULT, 16)),
    Case("4 bits, embedding", partial(_try_default, _LOOKUP, _DEFAULT, 16)),
    Case("a small model", _try_model, lambda engine: engine.is_default or _is_cpu(engine)),
    Case("experts, 2 tokens", partial(_try_operation, _STACK, _DEFAULT, 2)),
    Case("experts, 64 tokens", partial(_try_operation, _STACK, _DEFAULT, 64)),
    *(Case(f"{name}, 1 token", partial(_try_operation, _PRODUCT, each, 1)) for name, each in _OTHER_SCHEMES.items()),
)
