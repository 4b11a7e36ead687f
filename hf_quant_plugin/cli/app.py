"""The commands and their flags. Nothing here imports torch, so that `--help` and `inspect` answer at once."""

import importlib
import signal
import sys
from pathlib import Path

import click
from click import argument, option

from ..formats import NATIVE, writable_formats
from .console import Output, explain, say
from .flags import LoadFlags, OutputFlags, PlotFlags
from .options import (
    PATH,
    combine,
    load_options,
    output_options,
    parse_widths,
    plot_options,
    prints_output,
    quantizing_options,
    run_time_options,
)

_TEXT_HELP = "What to measure on: text, a data set, or a folder of images or sound. Default: Python's reference."
_TEMPLATE_HELP = "For --format gguf: an F16 GGUF file of the model. Only less common architectures need one."
_COUNT = click.IntRange(min=1)
_measuring_options = combine(
    option("--eval-text", metavar="DATA", help=_TEXT_HELP),
    option(
        "--eval-windows",
        type=click.IntRange(min=0),
        metavar="N",
        default=4,
        help="Of 512 tokens; 0 measures nothing. Default: 4.",
    ),
)
_ONE_WIDTH = option("--bits", type=click.IntRange(1, 8), help="1 to 8.")
_FORMAT = click.Choice(writable_formats(), case_sensitive=False)


class _App(click.Group):
    """Shows an error as one line, and treats SIGTERM as Ctrl-C so that it tidies up too."""

    def invoke(self, context: click.Context) -> object:
        earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(context)
        except (click.ClickException, click.exceptions.Exit, BrokenPipeError):
            raise
        except KeyboardInterrupt:
            say("\nInterrupted.")
            context.exit(130)
        except Exception as error:
            raise click.ClickException(explain(error)) from error
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)


def _initialize_package() -> None:
    """Runs the package's `__init__`, which registers the quantizer, if the launcher has put that off."""
    package = sys.modules["hf_quant_plugin"]
    if not hasattr(package, "__all__"):
        importlib.reload(package)


@click.group(cls=_App, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="hf_quant_plugin")
@option("--traceback", is_flag=True, help="Show where an error came from.")
def app(traceback: bool) -> None:
    """Quantize transformers models, check them, and publish them.

    \b
      hf-quant quantize HuggingFaceTB/SmolLM2-360M-Instruct smol-4bit
      hf-quant chat smol-4bit
    """


@app.command()
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@argument("out", type=PATH)
@option(
    "--bits", metavar="N[,N...]", multiple=True, callback=parse_widths, help="1 to 8; a result for each. Default: 4."
)
@quantizing_options
@option("--tokenizer", metavar="NAME", help="A tokenizer to use and to copy. Default: the model's.")
@option("--seed", type=int, help="For drawing samples and for tuning. Default: 0.")
@option("--tuning-steps", type=int, help="For each block, with --method tuned. Default: 200.")
@option("--work-dir", type=PATH, help="Keep calibration's progress and AWQ results here, also once it is done.")
@option("--awq-results", type=PATH, help="Apply these saved AWQ search results.")
@option("--scale-only", is_flag=True, default=None, help="Fold AWQ's scales, but leave the model dense.")
@run_time_options
@option("--format", type=_FORMAT, default=NATIVE, help="Default: native.")
@option("--template", "export_template", type=PATH, help=_TEMPLATE_HELP)
@load_options
@_measuring_options
@output_options
@option("--dry-run", is_flag=True, help="Make the checks, print the size and time to expect, and write nothing.")
@prints_output
def quantize(
    models: tuple[str, ...],
    out: Path,
    bits: list[int],
    format: str,
    eval_text: str | None,
    eval_windows: int,
    dry_run: bool,
    loading: LoadFlags,
    output: OutputFlags,
    **config_flags: object,
) -> Output:
    """Quantize a model, check it, write its card, and upload it.

    MODEL is a folder, a name on the Hub or a GGUF file, and OUT is the folder to make. With several models or
    widths, each result gets a folder in OUT, such as OUT/gpt2-4bit, and a branch of that name. Finished ones are
    skipped.
    """
    _initialize_package()
    from . import batch

    return batch.quantize(models, out, bits, format, eval_text, eval_windows, dry_run, loading, output, config_flags)


@app.command()
@argument("path")
@plot_options
@prints_output
def inspect(path: str, picture: PlotFlags) -> Output:
    """Show a checkpoint's format, and each layer's bits and size.

    PATH is a folder, a GGUF file, or the name of a model that has been downloaded. No weight is loaded.
    """
    from . import inspection

    return inspection.inspect(path, picture)


@app.command("eval")
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("--reference", metavar="MODEL", help="The model to compare with. Default: the one that was quantized.")
@option("--text", metavar="DATA", help=_TEXT_HELP)
@option("--windows", type=_COUNT, default=16, help="The most windows to score. Default: 16.")
@option("--window-length", type=click.IntRange(min=2), default=512, help="Tokens in each. Default: 512.")
@run_time_options
@load_options
@plot_options
@prints_output
def evaluate(
    models: tuple[str, ...],
    reference: str | None,
    text: str | None,
    windows: int,
    window_length: int,
    loading: LoadFlags,
    picture: PlotFlags,
) -> Output:
    """Measure KL, perplexity and top-1 agreement; for other models, cosine, label agreement or the decoder's KL."""
    _initialize_package()
    from . import comparison

    return comparison.compare(models, reference, text, windows, window_length, loading, picture)


@app.command()
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("--prompt-tokens", type=_COUNT, default=128, help="For prefill. Default: 128.")
@option("--new-tokens", type=_COUNT, default=32, help="For decode, after a 4-token prompt. Default: 32.")
@option("--repeats", type=_COUNT, default=3, help="The best of this many runs counts. Default: 3.")
@run_time_options
@load_options
@prints_output
def bench(models: tuple[str, ...], prompt_tokens: int, new_tokens: int, repeats: int, loading: LoadFlags) -> Output:
    """Measure tokens a second, or for other models the time for one input. Dense ones work too."""
    _initialize_package()
    from . import timing

    return timing.bench(models, prompt_tokens, new_tokens, repeats, loading)


@app.command()
@argument("model")
@argument("out", type=PATH)
@option("--format", type=_FORMAT, required=True)
@option("--template", type=PATH, help=_TEMPLATE_HELP)
@load_options
@output_options
@prints_output
def export(
    model: str, out: Path, format: str, template: Path | None, loading: LoadFlags, output: OutputFlags
) -> Output:
    """Write a quantized model in another format, without loss."""
    _initialize_package()
    from . import batch

    return batch.export(model, out, format, template, loading, output)


@app.command()
@argument("model")
@option("--system", metavar="TEXT", help="A system prompt.")
@option("--max-new-tokens", type=_COUNT, default=512, help="For each answer. Default: 512.")
@option("--temperature", type=click.FloatRange(min=0), help="0 is greedy. Default: the model's own setting.")
@run_time_options
@load_options
def chat(model: str, system: str | None, max_new_tokens: int, temperature: float | None, loading: LoadFlags) -> None:
    """Talk to a model. Each line is a turn, and Ctrl-D ends it."""
    _initialize_package()
    from . import conversation

    conversation.chat(model, system, max_new_tokens, temperature, loading)


@app.command()
@argument("model")
@option("--port", type=click.IntRange(1, 65535), default=8000, help="Default: 8000.")
@option("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1, for this machine alone.")
@_ONE_WIDTH
@quantizing_options
@run_time_options
@load_options
def serve(model: str, port: int, host: str, loading: LoadFlags, **config_flags: object) -> None:
    """Serve a model with OpenAI's API.

    MODEL is a quantized model, an adapter, or a dense model, which the quantizing flags quantize as it loads.
    """
    _initialize_package()
    from . import serving

    serving.serve(model, host, port, loading, config_flags)


@app.command()
@argument("adapter")
@argument("out", type=PATH)
@option("--base", metavar="MODEL", help="The model to merge into. Default: the one that the adapter names.")
@_ONE_WIDTH
@quantizing_options
@load_options
@_measuring_options
@output_options
@prints_output
def merge(
    adapter: str,
    out: Path,
    base: str | None,
    eval_text: str | None,
    eval_windows: int,
    loading: LoadFlags,
    output: OutputFlags,
    **config_flags: object,
) -> Output:
    """Merge an adapter into its base, and quantize that against the adapted model.

    The result has the base's bits and group size, unless flags say otherwise. Pass the training data as
    --calibration; without it, the adapted model writes its own.
    """
    _initialize_package()
    from . import merging

    return merging.merge(adapter, out, base, eval_text, eval_windows, loading, output, config_flags)


@app.command()
@option("--undo", is_flag=True, help="Remove what this command added.")
@prints_output
def enable(undo: bool) -> Output:
    """Have every Python program of this environment open quantized models, with no import."""
    from . import enabling

    return enabling.enable(undo)


@app.command()
@prints_output
def doctor() -> Output:
    """Check and time this machine's kernels, and print a report to paste into a bug. It needs no network."""
    _initialize_package()
    from . import doctor as examination

    return examination.examine()
