"""Runs tests/support/sweep.py on every causal architecture of transformers, and writes the table in docs/models.md."""

import argparse
import json
import re
import sys
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

from support import sweep  # noqa: E402

ENOUGH = 0.9  # of the values in the blocks' matrices


def measure(model_type: str) -> dict[str, Any]:
    """Each method's measurements, or its failure as text. Empty where there is no small dense model to start from."""
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            dense = sweep.dense_model(model_type, Path(folder))
        except Exception:
            return results
        for method in sweep.METHODS:
            try:
                results[method] = sweep.check(dense, method)
            except Exception as error:
                traceback.print_exc()
                results[method] = f"{type(error).__name__}: {error}".splitlines()[0][:120]
    return results


def line(model_type: str, results: dict[str, Any]) -> str:
    passed = [result for result in results.values() if isinstance(result, dict)]
    notes = [f"**{method} fails**: {result}" for method, result in results.items() if isinstance(result, str)]
    share = fused = noise = ""
    if passed:
        share, fused = f"{passed[0]['quantized']:.1%}", ", ".join(passed[0]["fused"])
        noise = f"{passed[0]['noise']:.2%}"
        if passed[0]["quantized"] < ENOUGH:
            notes += [f"{part:.0%} dense: {why}" for why, part in passed[0]["left"].items() if part >= 0.005]
    errors = [f"{result['error']:.2%}" if isinstance(result, dict) else "fails" for result in results.values()]
    return f"| {' | '.join([f'`{model_type}`', share, noise, *errors, fused, '; '.join(notes)])} |"


def table(measured: dict[str, dict[str, Any]]) -> str:
    built = {name: results for name, results in sorted(measured.items()) if results}
    passed = [results for results in built.values() if all(isinstance(each, dict) for each in results.values())]
    packed = sum(results[sweep.METHODS[0]]["quantized"] >= ENOUGH for results in passed)
    waiting = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - measured.keys())
    columns = ["`model_type`", "Quantized", "Noise", *sweep.METHODS, "Fused", "Notes"]
    return "\n".join(
        [
            f"With transformers {transformers.__version__}, {len(passed)} of {len(built)} types pass with every "
            f"method, and {packed} of those have at least {ENOUGH:.0%} quantized.\n",
            f"| {' | '.join(columns)} |",
            "|---" * len(columns) + "|",
            *(line(name, results) for name, results in built.items()),
            "\nNot tested, as shrinking the default config gives no working dense model: "
            + ", ".join(f"`{name}`" for name in sorted(measured.keys() - built.keys()))
            + ".",
            *([f"\nNot measured yet: {', '.join(f'`{name}`' for name in waiting)}."] if waiting else []),
        ]
    )


def write_page(measured: dict[str, dict[str, Any]]) -> None:
    page, between = ROOT / "docs" / "models.md", r"(?s)(?<=<!-- table -->\n).*(?=<!-- end of table -->)"
    page.write_text(re.sub(between, lambda _: f"\n{table(measured)}\n\n", page.read_text("utf-8")), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="measure only these")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps results, so that a run can resume")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    measured = json.loads(args.results.read_bytes()) if args.results and args.results.exists() else {}
    for model_type in args.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - measured.keys()):
        measured[model_type] = measure(model_type)
        print(line(model_type, measured[model_type]), flush=True)
        if args.results:
            args.results.write_text(json.dumps(measured))
        if args.results or not args.types:
            write_page(measured)


if __name__ == "__main__":
    main()
