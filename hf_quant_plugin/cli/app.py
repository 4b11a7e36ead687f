"""The commands and their flags. Nothing here imports torch, so that `--help` and `inspect` answer at once."""

import importlib
import json
import signal
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from functools import wraps
from pathlib import Path

import click
from click import argument, option

from .console import Output, explain, say
from .flags import LoadFlags, OutputFlags, PlotFlags

FORMATS = ("native", "compressed-tensors", "gptq", "awq", "hqq", "onnx")
_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)

_Command = Callable[..., object]
_Decorator = Callable[[_Command], _Command]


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


def _combine(*options: _Decorator) -> _Decorator:
    """Returns one decorator that adds all of these options, in this order."""

    def add_options(command: _Command) -> _Command:
        for add_option in reversed(options):
            command = add_option(command)
        return command

    return add_options


def _gather(parameter: str, group: type) -> _Decorator:
    """Has a command take the flags that are fields of the dataclass `group` as one argument."""

    def decorate(command: _Command) -> _Command:
        @wraps(command)
        def run(**flags: object) -> object:
            members = {field.name: flags.pop(field.name) for field in fields(group) if field.name in flags}
            return command(**flags, **{parameter: group(**members)})

        return run

    return decorate


def _prints_output(command: Callable[..., Output]) -> _Command:
    """Adds `--json`, prints what the command returns, and sets the exit status."""

    @option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @wraps(command)
    def run(as_json: bool, **flags: object) -> None:
        with redirect_stdout(sys.stderr):  # a model's own code may print
            output = command(**flags)
        click.echo(json.dumps(output.data, indent=2) if as_json else output.text)
        if output.failed:
            sys.exit(1)

    return run


def _parse_widths(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[int]:
    """Reads `--bits 3,4 --bits 8` as [3, 4, 8]."""
    width: click.ParamType = click.IntRange(1, 8)
    return list(dict.fromkeys(width.convert(part, flag, context) for value in values for part in value.split(",")))


def _parse_json(context: click.Context, flag: click.Parameter, value: str | None) -> object:
    try:
        return None if value is None else json.loads(value)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"""it is not JSON ({error}). Write '{{"down_proj": {{"bits": 8}}}}'.""") from error


_load_options = _combine(
    option("--revision", metavar="NAME", help="A branch, tag or commit of a model on the Hub."),
    option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model."),
    option(
        "--dtype",
        type=click.Choice(["auto", "float32", "float16", "bfloat16"]),
        default="auto",
        help="Of activations and dense weights. Default: the checkpoint's.",
    ),
    option("--device-map", metavar="MAP", help="Such as cpu, cuda:1 or auto. Default: the GPUs, or else the CPU."),
    _gather("loading", LoadFlags),
)
_run_time_options = _combine(
    option("--fuse/--no-fuse", default=None, help="Run fused layers where they are verified. Default: on."),
    option(
        "--int8-activations/--no-int8-activations",
        default=None,
        help="Let the CPU kernel round activations to int8. Default: on.",
    ),
)
_output_options = _combine(
    option("--push-to-hub", metavar="REPO", help="Upload the result to this repository."),
    option("--private", is_flag=True, help="Make the repository private, if it is new."),
    option("--base-model", metavar="REPO", help="For the card, where MODEL is a folder: its name on the Hub."),
    option("--overwrite", is_flag=True, help="Replace an earlier, different result."),
    _gather("output", OutputFlags),
)
_plot_options = _combine(
    option("--plot", type=_PATH, metavar="FILE", help="Draw a picture: .png, .svg or .pdf."),
    option("--overwrite", is_flag=True, help="Replace the picture if it exists."),
    _gather("picture", PlotFlags),
)
_TEXT_HELP = "Text to measure on: a file or a data set. Default: Python's language reference."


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
@argument("out", type=_PATH)
@option("--method", metavar="NAME", help="rtn, hqq or sinq; with data awq, gptq or tuned. Default: the best that fits.")
@option(
    "--bits", metavar="N[,N...]", multiple=True, callback=_parse_widths, help="1 to 8; a result for each. Default: 4."
)
@option("--codebook", metavar="NAME", help="What a code stands for: nf4, fp8, mxfp4 or nvfp4. Default: uniform.")
@option("--group-size", type=int, help="Inputs for each scale; -1 is a whole row. Default: 64.")
@option("--symmetric", is_flag=True, default=None, help="Store no zero points.")
@option("--skip", metavar="PATTERN", multiple=True, help="Leave these modules dense. May be repeated.")
@option("--overrides", metavar="JSON", callback=_parse_json, help="""By pattern, as in '{"down_proj": {"bits": 8}}'.""")
@option("--embedding-bits", type=int, help="Quantize the embeddings and the head too.")
@option("--target-bits", type=float, help="Average stored bits for each weight; chooses bits layer by layer.")
@option("--calibration", metavar="DATA", help="A file, a data set as NAME[:CONFIG[:SPLIT]], or self.")
@option("--calibration-samples", type=int, help="The most samples to use. Default: 128.")
@option("--calibration-length", type=int, help="The most tokens in each. Default: 512.")
@option("--tokenizer", metavar="NAME", help="A tokenizer to use and to copy. Default: the model's.")
@option("--seed", type=int, help="For drawing samples and for tuning. Default: 0.")
@option("--tuning-steps", type=int, help="For each block, with --method tuned. Default: 200.")
@option("--work-dir", type=_PATH, help="Keep calibration's progress and AWQ results here, also once it is done.")
@option("--awq-results", type=_PATH, help="Apply these saved AWQ search results.")
@option("--scale-only", is_flag=True, default=None, help="Fold AWQ's scales, but leave the model dense.")
@_run_time_options
@option("--format", type=click.Choice(FORMATS, case_sensitive=False), default="native", help="Default: native.")
@_load_options
@option("--eval-text", metavar="DATA", help=_TEXT_HELP)
@option(
    "--eval-windows",
    type=click.IntRange(min=0),
    metavar="N",
    default=4,
    help="Of 512 tokens; 0 measures nothing. Default: 4.",
)
@_output_options
@option("--dry-run", is_flag=True, help="Make the checks, print the size and time to expect, and write nothing.")
@_prints_output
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

    MODEL is a folder or a name on the Hub, and OUT is the folder to make. With several models or widths, each
    result gets a folder in OUT, such as OUT/gpt2-4bit, and a branch of that name. Finished ones are skipped.
    """
    _initialize_package()
    from . import batch

    return batch.quantize(models, out, bits, format, eval_text, eval_windows, dry_run, loading, output, config_flags)


@app.command()
@argument("path")
@_plot_options
@_prints_output
def inspect(path: str, picture: PlotFlags) -> Output:
    """Show a checkpoint's format, and each layer's bits and size.

    PATH is a folder, or the name of a model that has been downloaded. No weight is loaded.
    """
    from . import inspection

    return inspection.inspect(path, picture)


@app.command("eval")
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("--reference", metavar="MODEL", help="The model to compare with. Default: the one that was quantized.")
@option("--text", metavar="DATA", help=_TEXT_HELP)
@option("--windows", type=_COUNT, default=16, help="The most windows to score. Default: 16.")
@option("--window-length", type=click.IntRange(min=2), default=512, help="Tokens in each. Default: 512.")
@_run_time_options
@_load_options
@_plot_options
@_prints_output
def evaluate(
    models: tuple[str, ...],
    reference: str | None,
    text: str | None,
    windows: int,
    window_length: int,
    loading: LoadFlags,
    picture: PlotFlags,
) -> Output:
    """Measure KL, perplexity and top-1 agreement."""
    _initialize_package()
    from . import comparison

    return comparison.compare(models, reference, text, windows, window_length, loading, picture)


@app.command()
@argument("models", metavar="MODEL...", nargs=-1, required=True)
@option("--prompt-tokens", type=_COUNT, default=128, help="For prefill. Default: 128.")
@option("--new-tokens", type=_COUNT, default=32, help="For decode, after a 4-token prompt. Default: 32.")
@option("--repeats", type=_COUNT, default=3, help="The best of this many runs counts. Default: 3.")
@_run_time_options
@_load_options
@_prints_output
def bench(models: tuple[str, ...], prompt_tokens: int, new_tokens: int, repeats: int, loading: LoadFlags) -> Output:
    """Measure tokens a second, for quantized or dense models."""
    _initialize_package()
    from . import timing

    return timing.bench(models, prompt_tokens, new_tokens, repeats, loading)


@app.command()
@argument("model")
@argument("out", type=_PATH)
@option("--format", type=click.Choice(FORMATS, case_sensitive=False), required=True)
@_load_options
@_output_options
@_prints_output
def export(model: str, out: Path, format: str, loading: LoadFlags, output: OutputFlags) -> Output:
    """Write a quantized model in another format, without loss."""
    _initialize_package()
    from . import batch

    return batch.export(model, out, format, loading, output)


@app.command()
@argument("model")
@option("--system", metavar="TEXT", help="A system prompt.")
@option("--max-new-tokens", type=_COUNT, default=512, help="For each answer. Default: 512.")
@option("--temperature", type=click.FloatRange(min=0), help="0 is greedy. Default: the model's own setting.")
@_run_time_options
@_load_options
def chat(model: str, system: str | None, max_new_tokens: int, temperature: float | None, loading: LoadFlags) -> None:
    """Talk to a model. Each line is a turn, and Ctrl-D ends it."""
    _initialize_package()
    from . import conversation

    conversation.chat(model, system, max_new_tokens, temperature, loading)
