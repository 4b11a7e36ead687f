"""What a packed layer needs to know about the hook that accelerate puts on it."""

from torch import nn

from ..tensor.weight import TENSOR_NAMES

HOOK = "_hf_hook"


def is_offloaded(layer: nn.Module) -> bool:
    """Whether a hook brings the layer's tensors in for each call."""
    return bool(getattr(vars(layer).get(HOOK), "offload", False))


def keeps_own_copies(hook: object) -> bool:
    """Whether a hook will bring back the very tensors that it took. Others take them from the state dict."""
    return isinstance(getattr(hook, "weights_map", None), dict)


def share_offloaded_tensors(layer: nn.Module, owner: nn.Module) -> None:
    """Lets a tied layer find its tensors on disk, where they are stored under the names of `owner`."""
    ours, theirs = (getattr(vars(each).get(HOOK), "weights_map", None) for each in (layer, owner))
    if ours is None or theirs is None or not (hasattr(ours, "dataset") and hasattr(theirs, "dataset")):
        return
    index = ours.dataset.index
    for name in TENSOR_NAMES:
        if theirs.prefix + name in index:
            index.setdefault(ours.prefix + name, index[theirs.prefix + name])
