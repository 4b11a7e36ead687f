"""Loads a checkpoint that this package saved, and refuses one that has been damaged since."""

from collections.abc import Collection

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...compat.call import Request
from ...config import IMPORTED, QuantConfig, format_version, matches, scheme_for
from ...structure.stacks import stack_name
from .. import checks, inventory
from ..completeness import check_complete
from ..plan import TiedGroup
from ..shard_index import check_shards
from .packed import PackedLoading


class NativeLoading(PackedLoading):
    """Adds the checks that follow from knowing how the files were written. `counts` is from `inventory.take`."""

    def __init__(self, model: PreTrainedModel, config: QuantConfig, request: Request, counts: object) -> None:
        super().__init__(model, config, request)
        check_shards(request.files)
        if config.method != IMPORTED:
            self._check_zero_point_dtypes()
        if counts is not None:
            inventory.check(counts, self.index)
        if format_version(config) == 1:  # in format 2, each layer lists its tensors
            self._check_no_zero_point_is_lost()
            if counts is None:
                inventory.warn_of_gaps(self.index)

    def _expect_dense(self, declared: dict[str, Tensor], packed_layers: Collection[str] = ()) -> None:
        check_complete(self.model, declared, self.found, self.tied)
        for name, needed in declared.items():
            found = self.found.get(name)
            if found is None or not isinstance(needed, Tensor) or name.removesuffix(".weight") in packed_layers:
                continue
            if checks.holds_values(found) != checks.holds_values(needed):
                raise checks.wrong_dtype(name, found.dtype, needed.dtype)
        super()._expect_dense(declared, packed_layers)

    def _check_zero_point_dtypes(self) -> None:
        """Only other libraries write float zero points. One that was cast to float would be read in other units."""
        for name in self._stored_layers():
            zero_point = self.found.get(f"{name}.zero_point")
            if zero_point is not None and zero_point.is_floating_point():
                raise checks.wrong_dtype(f"{name}.zero_point", zero_point.dtype, torch.uint8)

    def _check_no_zero_point_is_lost(self) -> None:
        """The layer would run as a symmetric one, if `overrides` makes any other layer so."""
        without = {
            name: group for name, group in self._stored_layers().items() if f"{name}.zero_point" not in self.found
        }
        if not without or not self._symmetry_follows_from_names():
            return
        for name, group in without.items():
            if not any(scheme_for(self.config, names, False).symmetric for names in self._names_when_saved(group)):
                raise checks.missing_tensor(f"{name}.zero_point")

    def _stored_layers(self) -> dict[str, TiedGroup]:
        """Each layer whose packed tensors are in the files, and its group."""
        return {name: group for group in self.packed_groups for name in group if f"{name}.qweight" in self.found}

    def _names_when_saved(self, group: TiedGroup) -> list[TiedGroup]:
        """The names that `overrides` may have known a group by, as the model may have had another head, or none."""
        prefix = f"{self.model.base_model_prefix}."
        forms = [group, tuple(map(stack_name, group))]
        bare = [tuple(name.removeprefix(prefix) for name in names) for names in forms]
        return list(dict.fromkeys([*forms, *bare, *(tuple(prefix + name for name in names) for names in bare)]))

    def _symmetry_follows_from_names(self) -> bool:
        """It does not if `overrides` sets it and a pattern no longer matches, as transformers may rename layers."""
        overrides = self.config.overrides or {}
        if not any("symmetric" in changes for changes in overrides.values()):
            return False  # all layers then have one symmetry, which reading their headers has checked
        names = {name for group in self.packed_groups for names in self._names_when_saved(group) for name in names}
        return all(any(matches(name, pattern) for name in names) for pattern in overrides)

    def finish(self) -> None:
        for name, buffer in self.model.named_buffers():
            if name in self.found and not buffer.is_meta and buffer.isnan().any():  # a mask may hold -inf
                raise ValueError(f"{name} holds NaN values. The checkpoint is damaged.")
        super().finish()
