"""The steps that all ways of loading share."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...compat.call import Request, require_call
from ...compat.saving import keep_packed_layers_whole_on_save
from ...compat.ties import declare_ties, tied_names
from ...config import QuantConfig
from ...formats import native
from ...kernels import ops
from ...nn.convert import anchor_dtype, quantize_layer
from ...nn.layer import QuantLayer, note_model_code
from ...tensor.validation import check_codes_are_finite
from ...tensor.weight import QuantWeight, check_order
from .. import checks, remote_code
from ..conversions import by_model_name
from ..export_format import check_exportable
from ..plan import Plan, TiedGroup, check_plan, make_plan


class Loading(ABC):
    """One call of `from_pretrained`. It is made while the model is still empty, and `finish` is called once
    transformers has loaded the tensors."""

    def __init__(self, model: PreTrainedModel, config: QuantConfig, request: Request) -> None:
        self.model = model
        self.config = config
        self.request = request
        self.dtype: torch.dtype = model.dtype
        self.reasons: dict[str, str] = {}  # why a layer is dense, or was not fully calibrated
        self.write_counts: dict[str, int] = {}  # see `remote_code.write_counts`
        self.dense: dict[str, Tensor] = {}  # the tensors that arrive dense, as the model declared them
        self.packed_groups: list[TiedGroup] = []  # the layers that are packed by the time the tensors are loaded
        self.aliases: dict[str, str] = {}  # packed layers with no tensors in the files -> the layer to tie each to
        self.alias_tensors: dict[str, str] = {}  # the same, tensor by tensor

        if not request.files and request.state_dict is None:
            require_call()  # which is all that could have named the tensors
        remote_code.repair(model)
        self.index = native.read_index(request.files) if request.state_dict is None else request.state_dict
        self.found = by_model_name(model, self.index, request.key_mapping)
        self.tied = tied_names(model)
        self._prepare_model()
        declare_ties(model, [name for group in self.packed_groups for name in group], self.alias_tensors)
        remote_code.guard_loaded_tensors(model, self.found.keys() & self.dense.keys())

    @abstractmethod
    def _prepare_model(self) -> None:
        """Checks the checkpoint's headers, and changes the empty model so that it takes the tensors to come."""

    def _plan_for_dense_checkpoint(self) -> Plan:
        """Checks a checkpoint that is still to be quantized, and decides what to pack."""
        declared = self.model.state_dict(keep_vars=True)
        checks.check_nothing_missing(self.model, declared, self.found, self.tied)
        self._expect_dense(declared)
        plan = make_plan(self.model, self.config, self.found)
        check_plan(self.model, self.config, plan)
        check_exportable(self.model, self.config, plan, self.request)
        self.reasons = plan.reasons
        return plan

    def _expect_dense(self, declared: dict[str, Tensor], packed_layers: Collection[str] = ()) -> None:
        """Notes the model's dense tensors, and checks the checkpoint's shapes and dtypes against them."""
        for name, tensor in declared.items():
            if not isinstance(tensor, Tensor) or name.removesuffix(".weight") in packed_layers:
                continue
            self.dense[name] = torch.empty_like(tensor, device="meta")  # a copy, as the loader may change the original
        for name, needed in self.dense.items():
            found = self.found.get(name)
            if found is None:
                continue
            checks.check_dense_dtype(name, found, declared[name])
            if found.shape == needed.shape:
                continue
            if checks.same_values_fit(found.shape, needed.shape):
                # The loader compares with this shape. `finish` restores the declared one.
                declared[name].data = declared[name].data.reshape(found.shape)
            elif self.request.ignore_mismatched_sizes:
                del self.found[name]
            else:
                raise checks.wrong_shape(name, found.shape, needed.shape)

    def _expect_packed(self, group: TiedGroup, owner: str, blank: QuantWeight) -> None:
        """Notes that a group will be packed. Those of its layers that the checkpoint lacks will share `owner`'s."""
        self.packed_groups.append(group)
        for name in group:
            if f"{name}.weight" in self.found:
                continue
            self.aliases[name] = owner
            self.alias_tensors.update({f"{name}.{leaf}": f"{owner}.{leaf}" for leaf in blank.tensors()})
            module = self.model.get_submodule(name)
            if module is not self.model.get_submodule(owner):
                quantize_layer(module, blank)

    def finish(self) -> None:
        """Verifies what was loaded, ties it, and repacks it for the kernel."""
        model = self.model
        remote_code.release_loaded_tensors(model)
        checks.settle_dense_tensors(model, self.dense, self.dtype)
        self.write_counts = remote_code.write_counts(model, self.reasons)
        self._finish_packing()
        if self.config.scale_only:
            return
        layers = {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}
        for layer in layers.values():
            layer.quant.int8_activations = self.config.int8_activations
        checks.realign_small_tensors(model)
        for module in model.modules():
            if isinstance(module, PreTrainedModel):  # an encoder or a tower may be used by itself
                anchor_dtype(module, self.dtype)
        note_model_code(model)
        keep_packed_layers_whole_on_save(model, layers)

    def _finish_packing(self) -> None:
        """Leaves every packed layer ready to run."""
        for group in self.packed_groups:
            self._settle_group(group)

    def _settle_group(self, group: TiedGroup) -> None:
        owners: list[tuple[QuantLayer, QuantWeight]] = []
        for name in group:
            layer = self.model.get_submodule(name)
            if name in self.aliases or not isinstance(layer, QuantLayer):
                continue
            weight = layer.stored()
            # A file may hold a tied weight twice. If the two differ, they were never really tied.
            if owner := next((owner for owner, other in owners if weight.equals(other)), None):
                layer.tie_to(owner)
            else:
                owners.append((layer, weight))
                _verify_and_repack(name, layer, weight)
        for name in group:
            if name in self.aliases:
                self.model.get_submodule(name).tie_to(self.model.get_submodule(self.aliases[name]))


def _verify_and_repack(name: str, layer: QuantLayer, weight: QuantWeight) -> None:
    for leaf, tensor in weight.tensors().items():
        checks.check_finite(f"{name}.{leaf}", tensor)
    check_codes_are_finite(weight, f"{name}.")
    check_order(weight.input_order, f"{name}.")
    # An offloaded layer keeps the file's layout, which is what its hook will put back in.
    repacked = {} if weight.qweight.is_meta else ops.to_resident(weight).tensors()
    layer.hold({**weight.tensors(), **repacked})
    layer.quant.loading = False
