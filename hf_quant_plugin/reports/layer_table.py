"""A model's matrices as a table, in text and in HTML. `hf-quant inspect` uses it, so it imports no torch."""

import html
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole part of a dotted name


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


@dataclass(frozen=True, repr=False)
class Report:
    layers: tuple[LayerReport, ...]
    method: str | None
    bytes: int  # of all the model's parameters

    @property
    def bits_per_weight(self) -> float | None:
        """Over the quantized weights, scales included."""
        packed = [layer for layer in self.layers if layer.bits and not layer.tied_to]
        weights = sum(prod(layer.shape) for layer in packed)
        return 8 * sum(layer.bytes for layer in packed) / weights if weights else None

    def __repr__(self) -> str:
        rows, footer = self._table()
        return "\n".join([aligned(rows, text_columns=(0, 6, 7)), *footer])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if 0 < i < 6 else "left" for i in range(len(cells)))
            inner = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(inner)}</tr>"

        (head, *rows), footer = self._table()
        body = "".join(line("td", row) for row in rows)
        notes = "<br/>".join(map(html.escape, footer))
        return f"<table><thead>{line('th', head)}</thead><tbody>{body}</tbody></table><p>{notes}</p>"

    def _table(self) -> tuple[list[tuple[str, ...]], list[str]]:
        """Layers that differ only in their number share a row, and rows that share a note share its number."""
        alike: dict[tuple[Any, ...], list[LayerReport]] = defaultdict(list)
        for layer in self.layers:
            name, *others = vars(layer).values()
            alike[(BLOCK_NUMBER.sub("*", name), *others)].append(layer)
        notes: dict[str, int] = {}
        rows = [("layer", "count", "shape", "bits", "group", "MB", "kernel", "notes")]
        patterns = {pattern: i for i, pattern in enumerate(dict.fromkeys(key[0] for key in alike))}
        for (pattern, *_), layers in sorted(alike.items(), key=lambda row: (patterns[row[0][0]], row[1][0].bits or 0)):
            key = layers[0]
            fusion = key.fusion and (
                key.fusion if "not fused" in key.fusion.partition(";")[0] else f"fused: {key.fusion}"
            )
            remarks = filter(None, (key.reason, key.tied_to and f"tied to {key.tied_to}", fusion))
            rows.append(
                (
                    pattern if len(layers) > 1 else key.name,
                    str(len(layers)),
                    "x".join(map(str, key.shape)),
                    str(key.bits or "dense"),
                    str(key.group_size or ""),
                    f"{key.bytes * len(layers) / 1e6:.1f}",
                    key.kernel or "",
                    "".join(f"[{notes.setdefault(remark, len(notes) + 1)}]" for remark in remarks),
                )
            )
        summary = f"{megabytes(self.bytes)} in all"
        if bits := self.bits_per_weight:
            summary += f"; {self.method}, {bits:.2f} bits for each quantized weight"
        head = [name if any(row[i] for row in rows[1:]) else "" for i, name in enumerate(rows[0])]
        return [tuple(head), *rows[1:]], [*(f"[{number}] {note}" for note, number in notes.items()), summary]


def aligned(rows: Sequence[Sequence[str]], text_columns: Sequence[int] = (0,)) -> str:
    """Text to the left, and numbers to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<" if i in text_columns else ">" for i in range(len(widths))]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows)


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
