"""Teaches PEFT about packed layers.

PEFT has no hook for another quantizer, so a few of its methods are wrapped once it is imported. Each wrapper takes
the original method first. A call that involves no packed layer, and no adapter trained on one, passes through.
"""

from torch import nn

from ...compat import patches
from ...compat.importing import when_imported
from .. import atomic_save
from . import base_record, experts, injection, layers, merging, ties


def register() -> None:
    when_imported("peft", _wrap_methods)


def _wrap_methods() -> None:
    patches.wrap("peft_weight", layers.read_base_weight)
    patches.wrap("peft_experts", experts.activate)
    patches.wrap("peft_dense_copy", layers.copy_as_dense)
    patches.wrap("peft_dora", layers.run_dora_on_the_kernel)
    patches.wrap("peft_prompt_embeddings", layers.point_out_the_embeddings)
    patches.wrap("peft_tied_layers", ties.find_tied_layers)
    patches.wrap("peft_tuner_tied_layers", ties.find_tied_layers)
    patches.wrap("peft_inject", injection.inject_adapter)
    patches.wrap("peft_add_prompt", injection.add_adapter)
    patches.wrap("peft_atomic_save", atomic_save.save_adapters)
    patches.wrap("peft_save_config", base_record.save_config)
    patches.wrap("peft_read_config", base_record.read_config)
    patches.wrap("peft_merge_and_unload", merging.merge_and_report)
    patches.wrap("peft_merge", merging.merge_and_report)
    patches.wrap("peft_unmerge", merging.merge_and_report)
    patches.check("peft_kbit")  # `attach` relies on it, and may run before PEFT is imported


def attach(model: nn.Module) -> None:
    """Sets the flag by which `prepare_model_for_kbit_training` takes a model as quantized. Without it, that
    function would double the memory of the dense parameters, and would not turn on checkpointing."""
    vars(model)["hqq_quantized"] = True


def detach(model: nn.Module) -> None:
    vars(model).pop("hqq_quantized", None)
