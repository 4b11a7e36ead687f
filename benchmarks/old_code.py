"""Runs the causal models of four old transformers releases as remote code, and counts those that still work.

The releases are installed from PyPI into the cache folder, which also keeps their models and reference logits.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import transformers

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from support import old_code_sweep as sweep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="check only these model types")
    parser.add_argument("--releases", nargs="+", default=sweep.RELEASES)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "hf_quant_plugin" / "old-code")
    parser.add_argument("--stock", action="store_true", help="count for transformers alone, without this package")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    check = sweep.check_stock if args.stock else sweep.check_repaired
    rows, total = [], Counter[str]()
    for release in args.releases:
        counts = Counter[str]()
        for folder in sweep.make_checkpoints(release, args.cache, args.types):
            result, reason = sweep.outcome(check, folder)
            counts[result] += 1
            print(release, folder.name, result, reason, flush=True)
        rows.append((release, counts))
        total += counts

    print(f"\nOn transformers {transformers.__version__}:\n\n| Code from | Models | {' | '.join(sweep.OUTCOMES)} |")
    print("|---" * (2 + len(sweep.OUTCOMES)) + "|")
    for name, counts in (*rows, ("all", total)):
        print(f"| {name} | {counts.total()} | {' | '.join(str(counts[each]) for each in sweep.OUTCOMES)} |")


if __name__ == "__main__":
    main()
