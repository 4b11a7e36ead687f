"""Loads a dense checkpoint with a method that needs no data."""

import torch
from torch import Tensor

from ...calibration.placement import compute_device
from ...methods import method_traits
from ...nn.convert import is_transposed, quantize_layer
from ...nn.experts import each_matrix, pack_stack, stack_weights
from ...structure.stacks import packed_name
from ...tensor.scheme import Scheme
from ...tensor.weight import QuantWeight
from .. import checks
from .base import Loading


class StreamingLoading(Loading):
    """Packs each weight as it arrives, so that the dense model is never in memory."""

    def _prepare_model(self) -> None:
        plan = self._plan_for_dense_checkpoint()
        self.stacks = plan.stacks
        self.pending: dict[str, Scheme] = {}  # the weights to pack, by the names of their tensors
        for group, scheme in plan.schemes.items():
            if group[0] in plan.stacks:
                self.pending[group[0]] = scheme
                self.packed_groups.append((packed_name(group[0]),))
            else:
                stored = [name for name in group if f"{name}.weight" in self.found]
                self.pending.update({f"{name}.weight": scheme for name in stored})
                self._expect_packed(group, stored[0], plan.blanks[group])

    def all_names(self, weight_name: str) -> list[str]:
        """`weight_name`, and the names of the weights that will be tied to it."""
        layer = weight_name.removesuffix(".weight")
        return [weight_name, *(f"{alias}.weight" for alias, owner in self.aliases.items() if owner == layer)]

    @torch.no_grad()
    def quantize(self, name: str, dense: Tensor) -> dict[str, Tensor]:
        """Packs one weight. Returns the tensors that the loader should store in its place, by their full names."""
        if name not in self.pending:  # it was cut from the same stored tensor as one that is
            return {name: dense}
        if dense.shape != self.dense[name].shape:
            raise checks.wrong_shape(name, dense.shape, self.dense[name].shape)
        checks.check_finite(name, dense)
        scheme = self.pending[name]
        if layout := self.stacks.get(name):
            layer = packed_name(name)
            weight = stack_weights([self._round(matrix, scheme) for matrix in each_matrix(dense, layout)])
            pack_stack(self.model, name, layout, weight.to("meta"))
        else:
            layer = name.removesuffix(".weight")
            module = self.model.get_submodule(layer)
            weight = self._round(dense.T if is_transposed(module) else dense, scheme)
            quantize_layer(module, weight.to("meta"))
        return {f"{layer}.{leaf}": tensor for leaf, tensor in weight.tensors().items()}

    def _round(self, matrix: Tensor, scheme: Scheme) -> QuantWeight:
        """Rounds on an accelerator if there is one, and returns the result to the matrix's own device."""
        device = compute_device() if matrix.is_cpu else matrix.device
        return method_traits(self.config.method).quantize(matrix.to(device), scheme).to(matrix.device)
