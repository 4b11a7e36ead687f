"""The pictures that `--plot` draws."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from math import nan, prod
from pathlib import Path
from typing import Any

from .. import atomic
from ..reports.layer_table import BLOCK_NUMBER, LayerReport, Report

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_LABELLED_BLOCKS = 48


def check(path: Path | None, overwrite: bool) -> None:
    """Before the work that the picture is of."""
    if path is None:
        return
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is {path}; it must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot is {path}, but there is no folder {path.parent}.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def bits_by_layer(found: Report, title: str, path: Path) -> None:
    """A map with a row for each kind of layer and a column for each block."""
    cells: dict[str, dict[int, list[LayerReport]]] = defaultdict(lambda: defaultdict(list))
    for block, layer in _in_blocks(found):
        cells[BLOCK_NUMBER.sub("*", layer.name)][block].append(layer)
    if not any(layer.bits for _, layer in _in_blocks(found)):
        raise ValueError("There is nothing to plot: no layer in this model's blocks is quantized.")
    blocks = range(1 + max(max(row) for row in cells.values()))
    grid = [[_mean_bits(row.get(block, ())) for block in blocks] for row in cells.values()]
    lists = {name.partition("*.")[0] for name in cells}
    shared = f"{lists.pop()}*." if len(lists) == 1 else ""

    figure = _figure(max(6.0, min(14.0, 3 + 0.25 * len(blocks))), 1.5 + 0.32 * len(grid))
    axes = figure.subplots()
    image = axes.imshow(grid, aspect="auto", cmap=_colours(), vmin=0.5, vmax=8.5)
    axes.set_yticks(range(len(grid)), [_text(name.removeprefix(shared)) for name in cells])
    axes.set(xlabel="Block", title=f"{_text(title)}: bits by layer (grey is dense)", facecolor="0.85")
    axes.locator_params("x", integer=True)
    for y, row in enumerate(grid if len(blocks) <= _MOST_LABELLED_BLOCKS else ()):
        for x, bits in ((x, bits) for x, bits in enumerate(row) if bits > 0):
            axes.text(x, y, f"{bits:.2g}", ha="center", va="center", size=8, color="w" if bits < 5.5 else "k")
    figure.colorbar(image, label="Bits", ticks=range(1, 9), pad=0.01)
    _save(figure, path)


def comparison(results: Sequence[Mapping[str, Any]], reports: Sequence[Report], title: str, path: Path) -> None:
    """Error and bits by block, and accuracy against size."""
    figure = _figure(13, 4.2)
    errors, bits, sizes = figure.subplots(1, 3)
    marks = []
    for number, (result, found) in enumerate(zip(results, reports, strict=True)):
        by_block: dict[int, list[LayerReport]] = defaultdict(list)
        for block, layer in _in_blocks(found):
            by_block[block].append(layer)
        style = {"color": f"C{number}", "marker": "osD^v"[number % 5]}
        errors.plot([100 * error for error in result["error_by_block"]], markersize=3, **style)
        bits.plot(sorted(by_block), [_mean_bits(by_block[block]) for block in sorted(by_block)], markersize=3, **style)
        marks += sizes.plot(result["bytes"] / 1e6, result["kl"], linestyle="", markersize=8, **style)
    errors.set(title="Error by layer", xlabel="Block", ylabel="Error of the hidden state (%)", ylim=(0, None))
    bits.set(title="Bits by layer", xlabel="Block", ylabel="Mean bits of its quantized weights", ylim=(0, 8.5))
    sizes.set(title="Accuracy against size", xlabel="Size (MB)", ylabel="KL from the reference (nats)")
    sizes.margins(0.15)
    kls = [result["kl"] for result in results]
    sizes.set(**({"yscale": "log"} if max(kls) > 10 * min(kls) > 0 else {"ylim": (0, 1.15 * max(kls) or None)}))
    for axes in (errors, bits, sizes):
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=axes is not sizes)
    names = [_text(result["model"]) for result in results]
    figure.legend(marks, names, loc="outside lower center", ncols=min(3, len(names)), frameon=False)
    figure.suptitle(_text(title))
    _save(figure, path)


def _in_blocks(found: Report) -> list[tuple[int, LayerReport]]:
    return [(int(number[0]), layer) for layer in found.layers if (number := BLOCK_NUMBER.search(layer.name))]


def _mean_bits(layers: Sequence[LayerReport]) -> float:
    packed = [(layer.bits, prod(layer.shape)) for layer in layers if layer.bits]
    return sum(bits * count for bits, count in packed) / sum(count for _, count in packed) if packed else nan


def _text(name: str) -> str:
    return name.replace("$", r"\$")  # or it would be read as a formula


def _figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _colours() -> Any:
    from matplotlib import colormaps

    return colormaps["viridis"].resampled(8)


def _save(figure: Any, path: Path) -> None:
    with atomic.replacing_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
