"""Warnings that are worth saying once in a process."""

import logging
from functools import cache


@cache
def warn_once(message: str) -> None:
    logging.getLogger("hf_quant_plugin").warning("hf_quant_plugin: %s", message)
