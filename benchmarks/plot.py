"""Draws docs/accuracy.png from the tables under "KL against size" in docs/benchmarks.md."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TICKS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5]


def read_tables() -> dict[str, dict[str, list[tuple[float, float]]]]:
    """Returns the stored bits and the KL of each row, by model and then by method."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").partition("### KL against size")[2].partition("\n#")[0]
    tables = {}
    for table in re.findall(r"^\|.*Stored bits.*\n(?:\|.*\n)+", section, re.MULTILINE):
        heading, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:]] for line in table.splitlines())
        tables[heading[0]] = series = defaultdict(list)
        for name, stored_bits, kl, *_ in rows:
            series[name].append((float(stored_bits), float(kl)))
    return tables


def main() -> None:
    tables = read_tables()
    names = list(dict.fromkeys(name for series in tables.values() for name in series))
    ours, peers = ([name for name in names if ("`" in name) == wanted] for wanted in (True, False))
    styles = {name: {"color": f"C{i}", "marker": "o" if "Trellis" in name else "."} for i, name in enumerate(ours)}
    styles |= {
        name: {"color": "0.35", "marker": marker, "linestyle": ":", "fillstyle": "none"}
        for name, marker in zip(peers, "xs^vD+*p", strict=False)
    }

    figure, panels = plt.subplots(1, len(tables), figsize=(11, 5.5), layout="constrained", sharey=True)
    lines = {}
    for axes, (model, series) in zip(panels, tables.items(), strict=True):
        for name, points in series.items():
            (lines[name],) = axes.plot(*zip(*sorted(points), strict=True), **styles[name])
        axes.set(title=model, xlabel="Stored bits for each weight", yscale="log")
        axes.set_yticks(TICKS, map(str, TICKS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("KL from the dense model on WikiText-2; lower is better")
    labels = [name.replace("`", "") for name in ours + peers]
    figure.legend([lines[name] for name in ours + peers], labels, loc="outside right upper", frameon=False)
    figure.savefig(DOCS / "accuracy.png", dpi=100)


if __name__ == "__main__":
    main()
