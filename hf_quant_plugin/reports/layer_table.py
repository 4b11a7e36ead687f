"""A model's matrices as a table, in text and in HTML. `hf-quant inspect` uses it, so it imports no torch."""

import html
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from ..tensor.scheme import UNIFORM
from .formatting import align_columns, format_megabytes

BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a part of a dotted name that is all digits
_COLUMNS = ("layer", "count", "shape", "bits", "group", "MB", "kernel", "notes")
_TEXT_COLUMNS = tuple(map(_COLUMNS.index, ("layer", "kernel", "notes")))


@dataclass(frozen=True)
class LayerReport:
    """One weight. `bits`, `group_size` and `kernel` are None when it is dense, and `reason` then says why.
    For a packed weight, `reason` says what calibration had to leave out."""

    name: str
    shape: tuple[int, ...]
    bytes: int  # scales included; 0 for a weight that is tied to an earlier one
    bits: int | None = None
    group_size: int | None = None
    kernel: str | None = None
    reason: str | None = None
    tied_to: str | None = None
    fusion: str | None = None  # what it is fused into, or why it is not
    codebook: str | None = None  # what its codes stand for


@dataclass(frozen=True, repr=False)
class Report:
    """The matrices of a model. It prints as a table, and shows as one in a notebook."""

    layers: tuple[LayerReport, ...]
    method: str | None
    bytes: int  # of all the model's parameters
    repairs: tuple[str, ...] = ()  # what was done to run remote code that was written for an older transformers

    @property
    def bits_per_weight(self) -> float | None:
        """The mean stored bits of the quantized weights, scales included."""
        packed = [layer for layer in self.layers if layer.bits and not layer.tied_to]
        weights = sum(prod(layer.shape) for layer in packed)
        return 8 * sum(layer.bytes for layer in packed) / weights if weights else None

    def __repr__(self) -> str:
        rows, footer = self._build_table()
        return "\n".join([align_columns(rows, _TEXT_COLUMNS), *footer])

    def _repr_html_(self) -> str:
        (head, *rows), footer = self._build_table()
        body = "".join(_format_html_row("td", row) for row in rows)
        notes = "<br/>".join(map(html.escape, footer))
        return f"<table><thead>{_format_html_row('th', head)}</thead><tbody>{body}</tbody></table><p>{notes}</p>"

    def _build_table(self) -> tuple[list[tuple[str, ...]], list[str]]:
        """Returns the rows, headings first, and the lines that go below them."""
        note_numbers: dict[str, int] = {}
        rows = []
        for pattern, layers in _group_alike(self.layers):
            layer = layers[0]
            numbers = [note_numbers.setdefault(note, len(note_numbers) + 1) for note in _list_notes(layer)]
            rows.append(
                (
                    pattern if len(layers) > 1 else layer.name,
                    str(len(layers)),
                    "x".join(map(str, layer.shape)),
                    _format_bits(layer),
                    str(layer.group_size or ""),
                    f"{layer.bytes * len(layers) / 1e6:.1f}",
                    layer.kernel or "",
                    "".join(f"[{number}]" for number in numbers),
                )
            )
        head = tuple(name if any(row[i] for row in rows) else "" for i, name in enumerate(_COLUMNS))
        summary = f"{format_megabytes(self.bytes)} in all"
        if bits := self.bits_per_weight:
            summary += f"; {self.method}, {bits:.2f} bits for each quantized weight"
        notes = [f"[{number}] {note}" for note, number in note_numbers.items()]
        repairs = [f"Old model code: {repair}" for repair in self.repairs]
        return [head, *rows], [*notes, *repairs, summary]


def _group_alike(layers: Sequence[LayerReport]) -> list[tuple[str, list[LayerReport]]]:
    """Groups the layers that differ only in their block's number, under a name that has `*` in its place.

    The groups are in the model's order, and those of one name are in order of their bits.
    """
    groups: dict[LayerReport, list[LayerReport]] = defaultdict(list)
    for layer in layers:
        groups[replace(layer, name=BLOCK_NUMBER.sub("*", layer.name))].append(layer)
    positions = {name: position for position, name in enumerate(dict.fromkeys(key.name for key in groups))}
    ordered = sorted(groups, key=lambda key: (positions[key.name], key.bits or 0))
    return [(key.name, groups[key]) for key in ordered]


def _format_bits(layer: LayerReport) -> str:
    """Names the codebook too, unless it is the usual one."""
    if layer.bits is None:
        return "dense"
    return str(layer.bits) if layer.codebook in (None, UNIFORM) else f"{layer.codebook} {layer.bits}"


def _list_notes(layer: LayerReport) -> list[str]:
    notes = [layer.reason] if layer.reason else []
    if layer.tied_to:
        notes.append(f"tied to {layer.tied_to}")
    if layer.fusion:
        is_fused = "not fused" not in layer.fusion.partition(";")[0]
        notes.append(f"fused: {layer.fusion}" if is_fused else layer.fusion)
    return notes


def _format_html_row(tag: str, cells: Sequence[str]) -> str:
    parts = []
    for column, cell in enumerate(cells):
        side = "left" if column in _TEXT_COLUMNS else "right"
        parts.append(f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"
