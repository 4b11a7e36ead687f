"""What transformers opens without this plugin."""

from collections.abc import Iterable, Iterator

from .contents import Contents


def warnings(format: str, objections: Iterable[str]) -> Iterator[str]:
    """Joins the objections into one warning, if there are any."""
    if distinct := sorted(set(objections)):
        yield (
            f"transformers may misread this {format} export: {'. Also, '.join(distinct)}. "
            "With this plugin, it opens with quantization_config=QuantConfig()."
        )


def objections_to_stacks(contents: Contents) -> Iterator[str]:
    if any(layer.published_stacked for layer in contents.packed.values()):
        yield "it takes this architecture's experts only as dense stacks; name them in skip"


def objections_to_experts(contents: Contents) -> Iterator[str]:
    """For formats whose readers replace linear layers, as version 5 keeps experts in 3-D parameters instead."""
    if reasons := list(objections_to_stacks(contents)):
        yield from reasons
    elif contents.packed_experts:
        yield "version 5 does not unpack experts; export to 'compressed-tensors' with symmetric=True"
