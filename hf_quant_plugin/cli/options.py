"""Decorators that add the flags which several commands share, and parsers for the values of flags."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from functools import wraps
from pathlib import Path

import click
from click import option

from .console import Output
from .flags import LoadFlags, OutputFlags, PlotFlags

PATH = click.Path(path_type=Path)

_Command = Callable[..., object]
_Decorator = Callable[[_Command], _Command]


def combine(*options: _Decorator) -> _Decorator:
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


def prints_output(command: Callable[..., Output]) -> _Command:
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


def parse_widths(context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[int]:
    """Reads `--bits 3,4 --bits 8` as [3, 4, 8]."""
    width: click.ParamType = click.IntRange(1, 8)
    return list(dict.fromkeys(width.convert(part, flag, context) for value in values for part in value.split(",")))


def parse_json(context: click.Context, flag: click.Parameter, value: str | None) -> object:
    try:
        return None if value is None else json.loads(value)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"""it is not JSON ({error}). Write '{{"down_proj": {{"bits": 8}}}}'.""") from error


load_options = combine(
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
quantizing_options = combine(
    option(
        "--method", metavar="NAME", help="rtn, hqq or sinq; with data awq, gptq or tuned. Default: the best that fits."
    ),
    option(
        "--codebook", metavar="NAME", help="trellis, nf4, fp8, mxfp4, nvfp4, q4_k_m and more. Default: by --format."
    ),
    option("--group-size", type=int, help="Inputs for each scale; -1 is a whole row. Default: 64."),
    option("--symmetric", is_flag=True, default=None, help="Store no zero points."),
    option("--skip", metavar="PATTERN", multiple=True, help="Leave these modules dense. May be repeated."),
    option(
        "--overrides", metavar="JSON", callback=parse_json, help="""By pattern, as in '{"down_proj": {"bits": 8}}'."""
    ),
    option("--embedding-bits", type=int, help="Quantize the embeddings and the head too."),
    option("--target-bits", type=float, help="Average stored bits for each weight; chooses bits layer by layer."),
    option("--max-size", metavar="SIZE", help="Such as 4GB: the most that the weights may take. Chooses the bits."),
    option("--calibration", metavar="DATA", help="A file, a folder, a data set as NAME[:CONFIG[:SPLIT]], or self."),
    option("--calibration-samples", type=int, help="The most samples to use. Default: 128."),
    option("--calibration-length", type=int, help="The most tokens in each. Default: 512."),
)
run_time_options = combine(
    option("--fuse/--no-fuse", default=None, help="Run fused layers where they are verified. Default: on."),
    option(
        "--int8-activations/--no-int8-activations",
        default=None,
        help="Let the CPU kernel round activations to int8. Default: on.",
    ),
    option("--kv-bits", type=int, metavar="8|4", help="Pack the key-value cache. Default: the model's dtype."),
)
output_options = combine(
    option("--push-to-hub", metavar="REPO", help="Upload the result to this repository."),
    option("--private", is_flag=True, help="Make the repository private, if it is new."),
    option("--base-model", metavar="REPO", help="For the card, where MODEL is a folder: its name on the Hub."),
    option("--overwrite", is_flag=True, help="Replace an earlier, different result."),
    _gather("output", OutputFlags),
)
plot_options = combine(
    option("--plot", type=PATH, metavar="FILE", help="Draw a picture: .png, .svg or .pdf."),
    option("--overwrite", is_flag=True, help="Replace the picture if it exists."),
    _gather("picture", PlotFlags),
)
