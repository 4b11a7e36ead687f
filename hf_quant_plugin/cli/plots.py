"""The pictures that `--plot` draws."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from math import nan, prod
from pathlib import Path
from typing import TYPE_CHECKING

from .. import atomic
from ..reports.layer_table import BLOCK_NUMBER, LayerReport, Report
from ..reports.record import Measurement
from .flags import PlotFlags

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_LABELLED_BLOCKS = 48


@dataclass(frozen=True)
class ComparedModel:
    """What `hf-quant eval` found for one model."""

    name: str
    report: Report
    measured: Measurement
    error_by_block: list[float] | None  # measured only for a picture


def check_flags(flags: PlotFlags) -> None:
    """Refuses a picture that could not be saved, before the work that it would show."""
    path = flags.plot
    if path is None:
        return
    if find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot is {path}; it must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"--plot is {path}, but there is no folder {path.parent}.")
    if path.exists() and not flags.overwrite:
        raise FileExistsError(f"{path} exists. Pass --overwrite to replace it.")


def draw_bits_by_layer(report: Report, title: str, path: Path) -> None:
    """Draws a heat map with a row for each kind of layer and a column for each block."""
    from matplotlib import colormaps

    by_block = _group_by_block(report)
    if not any(layer.bits for layers in by_block.values() for layer in layers):
        raise ValueError("There is nothing to plot: no layer in this model's blocks is quantized.")
    blocks = range(1 + max(by_block))
    cells: dict[str, list[list[LayerReport]]] = defaultdict(lambda: [[] for _ in blocks])
    for layer in report.layers:
        if number := BLOCK_NUMBER.search(layer.name):
            cells[BLOCK_NUMBER.sub("*", layer.name)][int(number[0])].append(layer)
    grid = [[_mean_bits(layers) for layers in row] for row in cells.values()]
    prefixes = {name.partition("*.")[0] for name in cells}
    common_prefix = f"{prefixes.pop()}*." if len(prefixes) == 1 else ""

    figure = _make_figure(width=max(6.0, min(14.0, 3 + 0.25 * len(blocks))), height=1.5 + 0.32 * len(grid))
    axes = figure.subplots()
    image = axes.imshow(grid, aspect="auto", cmap=colormaps["viridis"].resampled(8), vmin=0.5, vmax=8.5)
    axes.set_yticks(range(len(grid)), [_escape(name.removeprefix(common_prefix)) for name in cells])
    axes.set(xlabel="Block", title=f"{_escape(title)}: bits by layer (grey is dense)", facecolor="0.85")
    axes.locator_params("x", integer=True)
    if len(blocks) <= _MOST_LABELLED_BLOCKS:
        for y, row in enumerate(grid):
            for x, bits in enumerate(row):
                if bits > 0:
                    axes.text(x, y, f"{bits:.2g}", ha="center", va="center", size=8, color="w" if bits < 5.5 else "k")
    figure.colorbar(image, label="Bits", ticks=range(1, 9), pad=0.01)
    _save(figure, path)


def draw_comparison(results: Sequence[ComparedModel], title: str, path: Path) -> None:
    """Draws three panels: error by block, bits by block, and KL against size."""
    figure = _make_figure(width=13, height=4.2)
    errors, bits, sizes = figure.subplots(1, 3)
    marks = []
    for number, result in enumerate(results):
        by_block = _group_by_block(result.report)
        style = {"color": f"C{number}", "marker": "osD^v"[number % 5]}
        errors.plot([100 * error for error in result.error_by_block or ()], markersize=3, **style)
        bits.plot(sorted(by_block), [_mean_bits(by_block[block]) for block in sorted(by_block)], markersize=3, **style)
        marks += sizes.plot(result.report.bytes / 1e6, result.measured.kl, linestyle="", markersize=8, **style)
    errors.set(title="Error by layer", xlabel="Block", ylabel="Error of the hidden state (%)", ylim=(0, None))
    bits.set(title="Bits by layer", xlabel="Block", ylabel="Mean bits of its quantized weights", ylim=(0, 8.5))
    sizes.set(title="Accuracy against size", xlabel="Size (MB)", ylabel="KL from the reference (nats)")
    sizes.margins(0.15)
    kls = [result.measured.kl for result in results]
    if max(kls) > 10 * min(kls) > 0:
        sizes.set_yscale("log")
    else:
        sizes.set_ylim(0, 1.15 * max(kls) or None)
    for axes in (errors, bits, sizes):
        axes.grid(alpha=0.3)
        axes.locator_params("x", integer=axes is not sizes)
    names = [_escape(result.name) for result in results]
    figure.legend(marks, names, loc="outside lower center", ncols=min(3, len(names)), frameon=False)
    figure.suptitle(_escape(title))
    _save(figure, path)


def _group_by_block(report: Report) -> dict[int, list[LayerReport]]:
    by_block = defaultdict(list)
    for layer in report.layers:
        if number := BLOCK_NUMBER.search(layer.name):
            by_block[int(number[0])].append(layer)
    return by_block


def _mean_bits(layers: Sequence[LayerReport]) -> float:
    """Returns the mean over the quantized weights of these layers, or NaN if there are none."""
    packed = [(layer.bits, prod(layer.shape)) for layer in layers if layer.bits]
    return sum(bits * count for bits, count in packed) / sum(count for _, count in packed) if packed else nan


def _escape(name: str) -> str:
    return name.replace("$", r"\$")  # matplotlib would read it as the start of a formula


def _make_figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _save(figure: "Figure", path: Path) -> None:
    with atomic.replacing_file(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)
