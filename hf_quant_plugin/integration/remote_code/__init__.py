"""Repairs model code that was written for older releases of transformers, on the one loaded model and nowhere else.

In the order of a load: `hooks` notices that the load is ours, `imports` gives the model's files their old names,
`configs` and `models` make repaired subclasses, `unsaved_tensors` and `ties` complete the build, and `generation`
serves `generate`.
"""

from torch import nn

from . import dense_weights, models, unsaved_tensors
from .dense_weights import check_no_dense_rescale, guard_loaded_tensors, write_counts
from .hooks import register
from .models import building_empty, repairing
from .models import repair_built_model as repair
from .repairs import list_repairs
from .saved_code import copy_remote_code

__all__ = [
    "building_empty",
    "check_no_dense_rescale",
    "copy_remote_code",
    "guard_loaded_tensors",
    "list_repairs",
    "register",
    "release_loaded_tensors",
    "repair",
    "repairing",
    "write_counts",
]


def release_loaded_tensors(model: nn.Module) -> None:
    """Ends `guard_loaded_tensors` once the weights are in, and checks that every other tensor has its values."""
    dense_weights.remove_guard(model)
    if not models.is_repaired(model):
        return
    unsaved_tensors.check_tensors_have_values(model, vars(model).get("_unsaved_tensors", ()))
    if model._auto_class is None and not list_repairs(model):
        models.restore_original_classes(model)
