"""Lays out a model's matrices as a template has them, by finding each of its rows among the model's values.

Rounding has changed those values, so a row is matched with the nearest one. Both are first projected to a few
dimensions, which keeps the distances between rows and makes the search cheap.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from math import prod

import torch
from torch import Tensor

from ...formats.gguf.blocks import can_decode, to_floats
from ...formats.gguf.header import Header, TensorInfo
from ...formats.gguf.names import numbers_in
from ...formats.rows import slabs
from ...log import warn_once
from .by_name import needs_fp32
from .contents import CopiedTensor, FileTensor, ModelTensor, Piece, read_bytes
from .matrices import Matrix

_SKETCH_SIZE = 128
# As a share of a row's squared length. GPTQ at 2 bits leaves about 0.2, and an unrelated row is above 0.8.
_FARTHEST_MATCH = 0.6
_FARTHEST_DENSE_MATCH = 1e-4  # only a cast to 16 bits lies between those
# Rows that match nothing may hold this share of a matrix's squared length: those near zero are mostly rounding error.
_MOST_UNMATCHED = 0.01
# More than this share of the values is left in the template only if that is another model's.
_MOST_KEPT = 0.25
_DISTANCES_AT_ONCE = 1 << 24
_FIX = "Convert the model that was quantized, and use that file."

Sketch = Callable[[Matrix], Tensor]


def check_sizes(header: Header, matrices: Mapping[str, list[Matrix]]) -> None:
    """Makes the refusals that need no values."""
    widths = {matrix.width for found in matrices.values() for matrix in found}
    embeddings = header.tensors.get("token_embd.weight")
    last_in_file, last_in_model = (max(map(_block_of, names), default=-1) for names in (header.tensors, matrices))
    if embeddings is None or embeddings.shape[-1] not in widths or last_in_file < last_in_model:
        raise ValueError(f"The template {header.paths[0]} does not have this model's sizes. {_FIX}")
    if odd := next((tensor for tensor in header.tensors.values() if not can_decode(tensor.type)), None):
        raise ValueError(f"The template {header.paths[0]} has the type {odd.type.name}. Use an F16 file.")


def match_template(header: Header, matrices: Mapping[str, list[Matrix]]) -> list[FileTensor]:
    """Returns the template's tensors, with the model's values in each matrix that can be found among them."""
    check_sizes(header, matrices)
    unique = list(dict.fromkeys(matrix for found in matrices.values() for matrix in found))
    _check_small_tensors(header, [matrix for matrix in unique if matrix.form is None])
    wanted = sorted(
        (each for each in header.tensors.values() if _is_matrix(each)), key=lambda each: _block_of(each.name)
    )
    matched: dict[str, ModelTensor] = {}
    for block, tensors in groupby(wanted, lambda each: _block_of(each.name)):
        pool, sketch = [matrix for matrix in unique if _block_of(matrix.name) == block], cache(_sketch_rows)
        for tensor in tensors:
            if pieces := _match_tensor(tensor, [each for each in pool if each.width == tensor.shape[-1]], sketch):
                matched[tensor.name] = ModelTensor(tensor.name, tensor.shape, pieces, needs_fp32(header, tensor))
    kept = [tensor for tensor in wanted if tensor.name not in matched and not needs_fp32(header, tensor)]
    if sum(tensor.size for tensor in kept) > _MOST_KEPT * sum(tensor.size for tensor in wanted):
        raise ValueError(
            f"{kept[0].name} and more in the template {header.paths[0]} match no weight of this model. {_FIX}"
        )
    if kept:
        warn_once(
            f"{len(kept)} matrices of the template, such as {kept[0].name}, are not rows of this model's weights. "
            "They keep the template's values and type, without any adapter that was merged."
        )
    return [matched.get(name) or CopiedTensor(tensor) for name, tensor in header.tensors.items()]


def _block_of(name: str) -> int:
    return int(next(iter(numbers_in(name)), -1))


def _is_matrix(tensor: TensorInfo) -> bool:
    return sum(length > 1 for length in tensor.shape) > 1


def _file_matrices(tensor: TensorInfo) -> Iterator[Matrix]:
    """Yields a tensor's one matrix, or one for each expert. They are read in runs of rows."""
    height, width = (1, *tensor.shape)[-2:]
    row_bytes = tensor.type.size_of(width)
    for number in range(prod(tensor.shape[:-2])):

        def read(rows: Tensor, first_row: int = number * height) -> Tensor:
            content = read_bytes(tensor, (first_row + int(rows[0])) * row_bytes, len(rows) * row_bytes)
            return to_floats(content.view(len(rows), row_bytes), tensor.type)

        yield Matrix(tensor.name, height, width, read)


def _check_small_tensors(header: Header, dense: Sequence[Matrix]) -> None:
    """The template's norms, biases and their like are kept. So they must be the model's, in a form that converters
    give them."""
    in_file: dict[tuple[int, int], list[Tensor]] = {}
    for tensor in header.tensors.values():
        if tensor.type.is_float and (not _is_matrix(tensor) or needs_fp32(header, tensor)):
            values = to_floats(read_bytes(tensor, 0, tensor.bytes)[None], tensor.type)[0].float().sort().values
            in_file.setdefault((_block_of(tensor.name), tensor.size), []).append(values)
    compared, changed = [], []
    for matrix in dense:
        if others := in_file.get((_block_of(matrix.name), matrix.height * matrix.width)):
            values = matrix.values(torch.arange(matrix.height)).flatten().float()
            forms = [form.sort().values for form in (values, values + 1, -values.exp())]
            compared.append(matrix.name)
            # The model may have been loaded in bf16.
            if not any(torch.allclose(form, other, rtol=0.01, atol=0.004) for form in forms for other in others):
                changed.append(matrix.name)
    if len(changed) > len(compared) / 2:
        raise ValueError(
            f"The template {header.paths[0]} has other values than this model for {changed[0]} and most of its like. "
            f"{_FIX} A model that AWQ has scaled, or whose norms were trained, cannot use the original's."
        )
    if changed:
        warn_once(f"{len(changed)} tensors, such as {changed[0]}, are not in the template, whose own are used.")


def _projection(size: int) -> Tensor:
    return torch.randn(size, _SKETCH_SIZE, generator=torch.Generator().manual_seed(0))


def _slabs_of(matrix: Matrix) -> Iterator[tuple[slice, Tensor]]:
    rows = torch.arange(matrix.height)
    return ((slab, matrix.values(rows[slab]).float()) for slab in slabs(matrix.height, matrix.width))


def _sketch_rows(matrix: Matrix) -> Tensor:
    projection = _projection(matrix.width)
    return torch.cat([values @ projection for _, values in _slabs_of(matrix)])


def _sketch_columns(matrix: Matrix) -> Tensor:
    projection = _projection(matrix.height)
    return sum((values.T @ projection[slab] for slab, values in _slabs_of(matrix)), torch.zeros(()))


def _match_tensor(tensor: TensorInfo, pool: Sequence[Matrix], sketch: Sketch) -> list[Piece]:
    """Returns no piece unless each of the tensor's matrices is found."""
    pieces = []
    for wanted in _file_matrices(tensor) if pool else ():
        if not (found := _match_rows(wanted, pool, sketch) or _match_columns(wanted, pool)):
            return []
        pieces += found
    return pieces


def _limit(matrix: Matrix) -> float:
    return _FARTHEST_DENSE_MATCH if matrix.form is None else _FARTHEST_MATCH


def _match_rows(wanted: Matrix, pool: Sequence[Matrix], sketch: Sketch) -> list[Piece]:
    """Adds the model's matrix that is nearest to the longest row still unmatched, until they hold every row."""
    rows, sources = _sketch_rows(wanted), list[Matrix]()
    unmatched = rows.square().sum(1)
    while True:
        probe = rows[unmatched.argmax()]
        source = min(pool, key=lambda matrix: float((sketch(matrix) - probe).square_().sum(1).min()))
        if source in sources or (sketch(source) - probe).square_().sum(1).min() > _limit(source) * unmatched.max():
            return []
        sources.append(source)
        nearest, unmatched = _find_nearest(rows, torch.cat(list(map(sketch, sources))), max(map(_limit, sources)))
        if unmatched.sum() <= _MOST_UNMATCHED * rows.square().sum():
            break
    starts = torch.tensor([0, *(each.height for each in sources)]).cumsum(0)
    owners, counts = (torch.bucketize(nearest, starts, right=True) - 1).unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), nearest.split(counts.tolist()), strict=True)
    return [Piece(sources[owner], run - starts[owner]) for owner, run in runs]


def _match_columns(wanted: Matrix, pool: Sequence[Matrix]) -> list[Piece]:
    same_shape = [matrix for matrix in pool if matrix.height == wanted.height]
    columns = _sketch_columns(wanted) if same_shape else torch.empty(0)
    for matrix in same_shape:
        nearest, unmatched = _find_nearest(columns, _sketch_columns(matrix), _limit(matrix))
        if unmatched.sum() <= _MOST_UNMATCHED * columns.square().sum():
            return [Piece(matrix, torch.arange(matrix.height), nearest)]
    return []


def _find_nearest(wanted: Tensor, known: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Returns a row of `known` for each of `wanted`, and the squared length of each row that is near to none.

    A row stays in its own place if that is about as near as any, since a vocabulary has many rows that are alike.
    """
    lengths = wanted.square().sum(1)
    nearest = torch.arange(len(wanted)).clamp_(max=len(known) - 1)
    distances = (wanted - known[nearest]).square_().sum(1)
    shares = (distances / lengths).nan_to_num_(0.0)
    usual = shares.median()
    doubtful = (shares > (2 * usual if usual < _FARTHEST_MATCH / 2 else 0)).nonzero().flatten()
    for rows in doubtful.split(max(1, _DISTANCES_AT_ONCE // len(known))) if len(doubtful) else ():
        best = torch.cdist(wanted[rows], known).argmin(1)
        least = (wanted[rows] - known[best]).square_().sum(1)
        is_better = 1.5 * least < distances[rows]
        nearest[rows[is_better]], distances[rows[is_better]] = best[is_better], least[is_better]
    return nearest, lengths * (distances > limit * lengths)
