"""ggml's types that a model can be quantized to, and how one is chosen. This file imports no torch."""

from typing import NamedTuple


class GgmlType(NamedTuple):
    file_bits: float  # for each weight in a GGUF file, scales included
    block: int = 32  # a row must hold a whole number of these
    for_other_rows: str | None = None  # the type with blocks of 32 that is nearest in size


GGML_TYPES = {
    "q4_0": GgmlType(4.5),
    "q4_1": GgmlType(5.0),
    "q5_0": GgmlType(5.5),
    "q5_1": GgmlType(6.0),
    "q8_0": GgmlType(8.5),
    "q2_k": GgmlType(2.625, 256, "iq4_nl"),
    "q3_k": GgmlType(3.4375, 256, "iq4_nl"),
    "q4_k": GgmlType(4.5, 256, "iq4_nl"),
    "q5_k": GgmlType(5.5, 256, "q5_0"),
    "q6_k": GgmlType(6.5625, 256, "q8_0"),
    "iq4_nl": GgmlType(4.5),
    "iq4_xs": GgmlType(4.25, 256, "iq4_nl"),
}
# The most accurate type of each width.
TYPE_BY_BITS = {2: "q2_k", 3: "q3_k", 4: "q4_k", 5: "q5_k", 6: "q6_k", 8: "q8_0"}
# llama.cpp's names for mixes of types, and the type that most layers of each have. formats/gguf/mixes.py has the rest.
MIXES = {
    f"{main}_{size}": main
    for main, sizes in (("q2_k", "sm"), ("q3_k", "sml"), ("q4_k", "sm"), ("q5_k", "sm"))
    for size in sizes
}
_CHOSEN_BY_SIZE = ("q2_k", "q3_k", "iq4_xs", "iq4_nl", "q4_k", "q4_1", "q5_0", "q5_k", "q5_1", "q6_k", "q8_0")


def is_ggml(codebook: str) -> bool:
    return codebook in GGML_TYPES or codebook in MIXES


def type_for_bits(option: str, bits: int) -> str:
    if bits not in TYPE_BY_BITS:
        widths = ", ".join(map(str, TYPE_BY_BITS))
        raise ValueError(f"{option} is {bits}, and ggml has no such type. Use one of {widths}.")
    return TYPE_BY_BITS[bits]


def fit_rows(name: str, in_features: int) -> str | None:
    """Returns `name` if its blocks fill a row, or else the nearest type whose blocks do, or None if there is none."""
    choices = filter(None, (name, GGML_TYPES[name].for_other_rows))
    return next((each for each in choices if in_features % GGML_TYPES[each].block == 0), None)


def types_to_choose_from(in_features: int) -> list[str]:
    """Returns the types that `target_bits` may give a layer, from the smallest: the best of each size."""
    fitting = [name for name in _CHOSEN_BY_SIZE if in_features % GGML_TYPES[name].block == 0]
    return list({GGML_TYPES[name].file_bits: name for name in fitting}.values())
