"""Refuses a config whose sizes would take hours, or all the memory, to build a model from.

A config's class and the model are built before either can be checked against the checkpoint's files.
"""

from collections.abc import Mapping

# The endings of settings' names, and their limit. Each layer, separate expert and label takes time to build, and on
# transformers 4 each matrix takes address space.
_LIMITS = {
    ("layers", "n_layer", "depth", "depths", "num_blocks", "n_blocks"): 4096,
    ("experts",): 1 << 16,
    ("num_labels",): 1 << 24,
    ("vocab_size", "hidden_size", "intermediate_size"): 1 << 26,
}


def check_limits(settings: Mapping[str, object]) -> None:
    """Takes a parsed config.json, or the attributes of a config. The configs within it are checked too."""
    pending = [settings]
    while pending:
        for name, value in pending.pop().items():
            if hasattr(value, "sub_configs"):
                pending.append(vars(value))
            elif isinstance(value, Mapping) and (name.endswith("config") or "model_type" in value):
                pending.append(value)
            else:
                _check_setting(name, value)


def _check_setting(name: str, value: object) -> None:
    for endings, limit in _LIMITS.items():
        if not str(name).endswith(endings):
            continue
        for size in value if isinstance(value, list | tuple) else [value]:  # a list has one for each stage
            if isinstance(size, int | float) and size > limit:
                raise ValueError(f"{name} in the model's config is {size:,}; the limit is {limit:,}. Is it right?")
