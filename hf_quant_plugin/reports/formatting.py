"""Formats tables and sizes as plain text."""

from collections.abc import Sequence


def align_columns(rows: Sequence[Sequence[str]], text_columns: Sequence[int] = (0,)) -> str:
    """Lays rows out as a table, with the text columns aligned to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = ["<" if i in text_columns else ">" for i in range(len(widths))]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in rows)


def format_megabytes(size: int) -> str:
    """Returns a number of bytes as, for example, `1,234.5 MB`."""
    return f"{size / 1e6:,.1f} MB"
