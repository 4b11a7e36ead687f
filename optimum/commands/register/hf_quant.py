"""`optimum-cli hf-quant`. Optimum imports each file that it finds in this namespace."""

from argparse import REMAINDER, ArgumentParser

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

from _hf_quant import main


class HfQuantCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="hf-quant", help="Quantize, inspect, evaluate and export models with hf_quant_plugin.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        parser.prefix_chars = "\0"  # so that every flag is passed on, --help included
        parser.add_argument("arguments", nargs=REMAINDER)

    def run(self) -> None:
        main(self.args.arguments, "optimum-cli hf-quant")


REGISTER_COMMANDS = [HfQuantCommand]
