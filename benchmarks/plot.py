"""Draws docs/accuracy.png from the tables in docs/benchmarks.md."""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"^\| (`\w+`[^|]*|[A-Za-z][^|]*) \| ([\d.]+) \| \**([\d.]+)\** \| [\d.]+ \|", re.MULTILINE)

series = defaultdict(list)
for name, stored_bits, kl in ROW.findall((DOCS / "benchmarks.md").read_text("utf-8").partition("## Accuracy")[2]):
    series[name].append((float(stored_bits), float(kl)))

figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
for number, (name, points) in enumerate(sorted(series.items(), key=lambda item: -max(item[1])[1])):
    marker = "os"[number // 10]  # there are ten colours
    style = {"marker": marker} if name.startswith("`") else {"marker": "x", "linestyle": "--", "markeredgewidth": 2}
    axes.plot(*zip(*sorted(points), strict=True), label=name.replace("`", ""), **style)
axes.set(xlabel="Stored bits for each weight", ylabel="KL from the dense model (nats)", yscale="log")
axes.set_title("SmolLM2-135M-Instruct on WikiText-2; lower is better")
axes.set_yticks([0.05, 0.1, 0.2, 0.3], ["0.05", "0.1", "0.2", "0.3"])
axes.minorticks_off()
axes.grid(alpha=0.3)
figure.legend(loc="outside right upper", frameon=False)
figure.savefig(DOCS / "accuracy.png", dpi=110)
