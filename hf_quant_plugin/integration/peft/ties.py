"""Shows PEFT which layers are tied to a packed embedding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from .layers import packed_layers


def find_tied_layers(original: Callable[..., list[str]], model: nn.Module) -> list[str]:
    """Runs PEFT's search with each tie of two weights also listed for their codes.

    It follows `_tied_weights_keys` to a parameter called `weight`, which a packed embedding does not have. It would
    then find no tied head, and train the embedding without it.
    """
    with ExitStack() as stack:
        if packed_layers(model):
            for module in model.modules():
                # PEFT's own modules pass on the model's attributes, so they are not asked with `getattr`.
                ties = vars(module).get("_tied_weights_keys", getattr(type(module), "_tied_weights_keys", None))
                if isinstance(ties, dict):
                    stack.enter_context(_listing_ties_of_codes(module, ties))
        return original(model)


@contextmanager
def _listing_ties_of_codes(module: nn.Module, ties: dict[str, str]) -> Iterator[None]:
    of_codes = {
        target.removesuffix(".weight") + ".qweight": source.removesuffix(".weight") + ".qweight"
        for target, source in ties.items()
        if target.endswith(".weight") and source.endswith(".weight")
    }
    is_its_own = "_tied_weights_keys" in vars(module)
    vars(module)["_tied_weights_keys"] = {**ties, **of_codes}
    try:
        yield
    finally:
        if is_its_own:
            vars(module)["_tied_weights_keys"] = ties
        else:
            del vars(module)["_tied_weights_keys"]
