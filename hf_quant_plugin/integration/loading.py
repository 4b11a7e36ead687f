"""One call of `from_pretrained`: what is done before, while and after transformers loads the tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..calibration.placement import compute_device
from ..calibration.run import Calibration
from ..compat import loader
from ..config import QuantConfig, needs_data, possible_schemes
from ..data.tokenizer import load_tokenizer
from ..formats import native
from ..kernels import ops
from ..methods import method_traits
from ..nn.convert import anchor_dtype, can_pack, is_transposed, matrix_shape, quantize_layer
from ..nn.experts import each_matrix, pack_stack, stack_weights
from ..nn.layer import QuantLayer
from ..structure.stacks import StackLayout, find_stacks, packed_name, possible_stacks
from ..tensor.weight import QuantWeight, Scheme, blank_weight, check_order
from . import checks, remote_code
from .conversions import by_model_name
from .plan import TiedGroup, check_plan, find_sites, other_matrices, plan, plan_stacks
from .registration import already_quantized

_DENSE_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Loading:
    """Checks the checkpoint against the empty model, and readies that model for it."""

    def __init__(self, model: Any, config: QuantConfig, pre_quantized: bool, request: loader.Request) -> None:
        if not pre_quantized and (method := native.declared_quantization(request.files)):
            raise already_quantized(method)
        self.model, self.config, self.dtype = model, config, model.dtype
        self.pending: dict[str, Scheme] = {}  # dense weights to quantize as they arrive, by tensor name
        self.aliases: dict[str, str] = {}  # packed layers with no tensors in the file -> the layer to tie to
        self.alias_tensors: dict[str, str] = {}  # the same, tensor by tensor
        self.packed_sites: list[TiedGroup] = []
        self.request = request
        self.calibration: Calibration | None = None

        remote_code.repair(model)
        index = native.read_index(request.files) if request.state_dict is None else request.state_dict
        self.found = by_model_name(model, index, request.key_mapping)
        tied = loader.tied_names(model)
        stored_stacks = self._stored_stacks() if pre_quantized else {}
        declared = {name: t for name, t in model.state_dict(keep_vars=True).items() if name not in stored_stacks}
        checks.check_nothing_missing(model, declared, self.found, tied)

        sites = find_sites(model, tied)
        stored = self._stored_layers(sites) if pre_quantized else {}
        if pre_quantized and not stored and not stored_stacks:
            raise ValueError(
                "config.json says that this model is quantized, but its files hold no packed layer. "
                "If they are dense, remove quantization_config from config.json."
            )
        self.dense = {  # as declared; copies, since the loader may change the originals
            name: torch.empty_like(tensor, device="meta")
            for name, tensor in declared.items()
            if isinstance(tensor, Tensor) and name.removesuffix(".weight") not in stored
        }
        self._accept_dense_shapes(declared, request.ignore_mismatched_sizes)

        self.stacks = {name: layout for name, layout in find_stacks(model).items() if name in self.found}
        decisions = plan(model, config, sites, self.found) | plan_stacks(model, config, self.stacks, tied)
        self.reasons = other_matrices(model)
        self.reasons |= {name: why for site, why in decisions.items() if isinstance(why, str) for name in site}
        if pre_quantized:
            self._expect_packed(sites, stored)
            self._expect_packed_stacks(stored_stacks)
        else:
            check_plan(model, config, decisions)
            schemes = {site: scheme for site, scheme in decisions.items() if isinstance(scheme, Scheme)}
            if needs_data(config):  # the model loads dense, mapped from its files, and is packed afterwards
                tokenizer = partial(load_tokenizer, config.tokenizer, model, **request.hub_options)
                with torch.device("cpu"):
                    self.calibration = Calibration(model, config, schemes, self.stacks, tokenizer)
            else:
                self._expect_dense(schemes)
        loader.declare_ties(model, [name for site in self.packed_sites for name in site], self.alias_tensors)
        remote_code.guard_loaded_tensors(model, self.found.keys() & self.dense.keys())

    def _stored_layers(self, sites: list[TiedGroup]) -> dict[str, QuantWeight]:
        """The tensors in the file decide which layers are packed, so later defaults cannot change that."""
        stored = {}
        for name in (name for site in sites for name in site):
            module, weight = self.model.get_submodule(name), self.found.get(f"{name}.weight")
            is_descriptor = weight is not None and not weight.is_floating_point()
            if can_pack(module) and (is_descriptor or f"{name}.qweight" in self.found):
                stored[name] = self._stored_weight(name, matrix_shape(module))
        return stored

    def _stored_stacks(self) -> dict[str, tuple[StackLayout, QuantWeight]]:
        stored = {}
        for name, stack in possible_stacks(self.model).items():
            layer = packed_name(name)
            if f"{layer}.weight" in self.found or f"{layer}.qweight" in self.found:
                layout = native.stored_layout(layer, self.found, stack)
                stored[name] = layout, self._stored_weight(layer, layout.packed_shape, layout.experts)
        return stored

    def _stored_weight(self, layer: str, shape: tuple[int, int], experts: int | None = None) -> QuantWeight:
        blank = native.stored_weight(layer, self.found, shape, possible_schemes(self.config), experts)
        if method_traits(self.config.method).has_input_scale and blank.input_scale is None:
            raise ValueError(f"{layer}.input_scale is missing from the checkpoint. Is the file whole?")
        return blank

    def _accept_dense_shapes(self, declared: dict[str, Tensor], ignore_mismatched_sizes: bool) -> None:
        for name, needed in self.dense.items():
            if (tensor := self.found.get(name)) is None:
                continue
            if name.endswith(".weight") and needed.dtype in _DENSE_DTYPES and tensor.dtype not in _DENSE_DTYPES:
                raise already_quantized(f"another library ({name} is {tensor.dtype})")
            if tensor.shape == needed.shape:
                continue
            if checks.same_values_fit(tensor.shape, needed.shape):
                # The loader compares with this shape; `finish` restores the declared one.
                declared[name].data = declared[name].data.reshape(tensor.shape)
            elif ignore_mismatched_sizes:
                del self.found[name]
            else:
                raise checks.wrong_shape(name, tensor.shape, needed.shape)

    def _expect_packed(self, sites: list[TiedGroup], stored: dict[str, QuantWeight]) -> None:
        for name, blank in stored.items():
            quantize_layer(self.model.get_submodule(name), blank)
        for site in sites:
            if owner := next((name for name in site if name in stored), None):
                self._add_site(site, owner, stored[owner])
        loader.ignore_unexpected(self.model, (f"{name}.weight" for name in stored))

    def _expect_packed_stacks(self, stored: dict[str, tuple[StackLayout, QuantWeight]]) -> None:
        for name, (layout, blank) in stored.items():
            pack_stack(self.model, name, layout, blank)
            self.packed_sites.append((packed_name(name),))
        described = (f"{packed_name(name)}.{each}" for name in stored for each in ("weight", "layout"))
        loader.ignore_unexpected(self.model, described)

    def _expect_dense(self, schemes: dict[TiedGroup, Scheme]) -> None:
        for site, scheme in schemes.items():
            if site[0] in self.stacks:
                self.pending[site[0]] = scheme
                self.packed_sites.append((packed_name(site[0]),))
                continue
            present = [name for name in site if f"{name}.weight" in self.found]
            self.pending.update({f"{name}.weight": scheme for name in present})
            shape = matrix_shape(self.model.get_submodule(present[0]))
            self._add_site(
                site, present[0], blank_weight(*shape, scheme, method_traits(self.config.method).has_input_scale)
            )

    def _add_site(self, site: TiedGroup, owner: str, blank: QuantWeight) -> None:
        self.packed_sites.append(site)
        for name in site:
            if f"{name}.weight" not in self.found:
                self.aliases[name] = owner
                if (module := self.model.get_submodule(name)) is not self.model.get_submodule(owner):
                    quantize_layer(module, blank)
                self.alias_tensors.update({f"{name}.{each}": f"{owner}.{each}" for each in blank.tensors()})

    def names_of(self, weight_name: str) -> list[str]:
        """`weight_name`, and its other names when the module itself is registered twice."""
        layer = weight_name.removesuffix(".weight")
        return [weight_name, *(f"{alias}.weight" for alias, owner in self.aliases.items() if owner == layer)]

    @torch.no_grad()
    def quantize(self, name: str, dense: Tensor) -> dict[str, Tensor]:
        """Packs one weight as it arrives. Returns what the loader should store in its place."""
        if name not in self.pending:  # it was cut from the same stored tensor as one that is
            return {name: dense}
        if dense.shape != self.dense[name].shape:
            raise checks.wrong_shape(name, dense.shape, self.dense[name].shape)
        checks.check_finite(name, dense)

        def packed(matrix: Tensor) -> QuantWeight:
            device = compute_device() if matrix.is_cpu else matrix.device
            return method_traits(self.config.method).quantize(matrix.to(device), self.pending[name]).to(matrix.device)

        if layout := self.stacks.get(name):
            layer, weight = packed_name(name), stack_weights([packed(each) for each in each_matrix(dense, layout)])
            pack_stack(self.model, name, layout, weight.to("meta"))
        else:
            module = self.model.get_submodule(layer := name.removesuffix(".weight"))
            weight = packed(dense.T if is_transposed(module) else dense)
            quantize_layer(module, weight.to("meta"))
        return {f"{layer}.{each}": tensor for each, tensor in weight.tensors().items()}

    def finish(self) -> None:
        """Verifies what was loaded, ties it, and repacks it for the kernel."""
        model = self.model
        remote_code.release_loaded_tensors(model)
        checks.settle_dense_tensors(model, self.dense, self.dtype)
        for site in self.packed_sites:
            self._settle_site(site)
        self.write_counts = remote_code.write_counts(model, self.reasons)
        if self.calibration:
            self._calibrate(self.calibration)
        if self.config.scale_only:
            return
        for layer in model.modules():
            if isinstance(layer, QuantLayer):
                layer.quant.int8_activations = self.config.int8_activations
        checks.realign_small_tensors(model)
        anchor_dtype(model, self.dtype)
        packed = [name for name, module in model.named_modules() if isinstance(module, QuantLayer)]
        loader.keep_packed_layers_whole_on_save(model, packed)

    def _calibrate(self, calibration: Calibration) -> None:
        calibration.run()
        self.reasons |= calibration.notes
        if self.config.scale_only:
            return
        ties: dict[str, str] = {}
        for site in calibration.sites:
            owner, *others = (self.model.get_submodule(name) for name in site)
            for name in (name for name, layer in zip(site[1:], others, strict=True) if layer.quant is owner.quant):
                ties |= {f"{name}.{each}": f"{site[0]}.{each}" for each in owner.stored().tensors()}
        loader.declare_ties(self.model, [name for site in calibration.sites for name in site], ties)

    def _settle_site(self, site: TiedGroup) -> None:
        owners: list[tuple[QuantLayer, QuantWeight]] = []
        for name in site:
            layer = self.model.get_submodule(name)
            if name in self.aliases or not isinstance(layer, QuantLayer):
                continue
            weight = layer.stored()
            # A file may hold a tied weight twice. If the two differ, they were never really tied.
            if twin := next((owner for owner, other in owners if weight.equals(other)), None):
                layer.tie_to(twin)
                continue
            owners.append((layer, weight))
            for each, tensor in weight.tensors().items():
                checks.check_finite(f"{name}.{each}", tensor)
            check_order(weight.input_order, f"{name}.")
            # An offloaded layer keeps the file's layout, which is what its hook will put back in.
            layer.hold({**weight.tensors(), **({} if weight.qweight.is_meta else ops.to_resident(weight).tensors())})
            layer.quant.loading = False
        for name in site:
            if name in self.aliases:
                self.model.get_submodule(name).tie_to(self.model.get_submodule(self.aliases[name]))
