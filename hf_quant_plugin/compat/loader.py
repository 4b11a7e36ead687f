"""Reads what `from_pretrained` knows, and steers its loader, the same way on transformers 4 and 5."""

import importlib.util
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..tensor.weight import TENSOR_NAMES
from .call import current_call

# transformers 5 loads through "conversions": renamings, and ops that split or merge tensors.
HAS_CONVERSIONS = importlib.util.find_spec("transformers.core_model_loading") is not None
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")


@dataclass(frozen=True)
class Request:
    """The arguments of the `from_pretrained` call in progress."""

    files: list[str]
    state_dict: Mapping[str, Tensor] | None
    key_mapping: dict[str, str] | None
    ignore_mismatched_sizes: bool
    is_distributed: bool
    max_memory: Any
    offload_folder: Any
    hub_options: dict[str, Any]  # for finding the tokenizer beside the model


def folder_being_saved() -> Any:
    """Where the `save_pretrained` call in progress writes, or None."""
    return current_call("save_pretrained").get("save_directory")


def current_request(files: list[str] | None) -> Request:
    call = current_call()
    return Request(
        files or call.get("checkpoint_files") or [],
        call.get("state_dict"),
        call.get("key_mapping"),
        bool(call.get("ignore_mismatched_sizes")),
        call.get("device_mesh") is not None,
        call.get("max_memory"),
        call.get("offload_folder"),
        {name: call[name] for name in _HUB_OPTIONS if call.get(name)},
    )


def tied_names(model: Any) -> dict[str, list[str]]:
    """Each parameter's name -> all the names of that parameter. Version 4 has tied them by now, and
    version 5 has only listed them."""
    by_identity: dict[int, list[str]] = {}
    groups = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups[name] = by_identity.setdefault(id(parameter), [])
        groups[name].append(name)
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        if target in groups and source in groups and groups[target] is not groups[source]:
            groups[source].extend(groups[target])
            groups.update(dict.fromkeys(groups[target], groups[source]))
    return groups


def declare_ties(model: Any, packed_layers: Collection[str], ties: Mapping[str, str]) -> None:
    """Version 5 ties by name, and a packed layer has no tensor called `weight` to tie."""
    if hasattr(model, "all_tied_weights_keys"):
        gone = {f"{name}.weight" for name in packed_layers}
        kept = {target: source for target, source in model.all_tied_weights_keys.items() if not gone & {target, source}}
        model.all_tied_weights_keys = {**kept, **ties}


def restore_dense_ties(model: Any) -> None:
    """The inverse of `declare_ties`, for a model whose layers are dense again."""
    if hasattr(model, "all_tied_weights_keys"):
        model.all_tied_weights_keys = {
            re.sub(r"\.qweight$", ".weight", target): re.sub(r"\.qweight$", ".weight", source)
            for target, source in model.all_tied_weights_keys.items()
            if target.rpartition(".")[2] not in TENSOR_NAMES[1:]
        }


def keep_stored_dtypes(model: Any) -> None:
    """Version 4 casts every float that it loads to this dtype, scales included, unless it is None."""
    model.config._pre_quantization_dtype = None


def after_loading(model: Any, dtype: torch.dtype) -> None:
    if HAS_CONVERSIONS:
        return
    model.config._pre_quantization_dtype = dtype
    # Version 4 reads such layers straight from the checkpoint, unquantized or with their scales cast.
    if "disk" in getattr(model, "hf_device_map", {}).values():
        raise ValueError("Offloading a quantized model to disk needs transformers 5. Upgrade, or change device_map.")


def ignore_unexpected(model: Any, names: Iterable[str]) -> None:
    """Keeps `names` out of the load report, with or without the base model's prefix."""
    bare = (name.removeprefix(f"{model.base_model_prefix}.") for name in names)
    patterns = {r"(^|\.)" + re.sub(r"\d+", r"\\d+", re.escape(name)) + "$" for name in bare}
    patterns.update(model._keys_to_ignore_on_load_unexpected or ())
    as_set = isinstance(model._keys_to_ignore_on_load_unexpected, set)
    model._keys_to_ignore_on_load_unexpected = patterns if as_set else sorted(patterns)


def may_be_absent(model: Any, name: str) -> bool:
    patterns = (*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ()))
    return any(re.search(pattern, name) for pattern in patterns)


def fp32_patterns(model: Any, dtype: torch.dtype | None = None) -> set[str]:
    """What the model wants kept in fp32 when it is loaded in `dtype`, or in any dtype."""
    strict = set(model._keep_in_fp32_modules_strict or ())
    return strict | set(model._keep_in_fp32_modules or ()) if dtype in (None, torch.float16) else strict


def is_custom_code(model: Any) -> bool:
    return not type(model).__module__.startswith("transformers.")


def keeps_fp32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Version 5 looks for a pattern anywhere in a name. Code written for version 4 expects whole parts to
    match, and fails if `time_decay` also catches `time_decay_w1`."""
    form = "{}" if HAS_CONVERSIONS and not is_custom_code(model) else r"(^|\.){}($|\.)"
    return any(re.search(form.format(pattern.replace("*", ".*")), name) for pattern in fp32_patterns(model, dtype))


def keep_packed_layers_whole_on_save(model: Any, packed_layers: Collection[str]) -> None:
    """Saving undoes the loader's conversions. Those that would merge packed layers, or rename only some
    of a layer's tensors, are left in place, and those layers are saved under the model's own names."""
    if not getattr(model, "_weight_conversions", None):
        return
    from transformers.core_model_loading import WeightConverter

    def harms(conversion: Any) -> bool:
        reverse = conversion.reverse_transform()
        for layer in packed_layers:
            renamed = [reverse.rename_source_key(f"{layer}.{name}") for name in ("weight", "qweight", "bias")]
            if isinstance(conversion, WeightConverter) and any(matched for _, matched in renamed):
                return True
            if renamed[0][0].removesuffix(".weight") != renamed[1][0].removesuffix(".qweight"):
                return True
        return False

    model._weight_conversions = [each for each in model._weight_conversions if not harms(each)]


class _Failure(dict[str, Tensor]):
    """The loader hides an op's exception behind a general one, after loading everything else. It reads the
    op's result outside that guard, so this raises the real error at once."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def items(self) -> Any:
        raise self.error


@dataclass(frozen=True)
class QuantizeOp:
    """Version 5's form of "quantize this weight": full name and tensor in, full names and tensors out."""

    quantize: Callable[[str, Tensor], dict[str, Tensor]]
    same_layer: Callable[[str], Iterable[str]]

    def convert(self, tensors: dict[str, Any], missing_keys: set[str] | None = None, **_: Any) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        try:
            for name, value in tensors.items():
                result.update(self.quantize(name, value[0] if isinstance(value, list) else value))
                if missing_keys is not None:
                    missing_keys.difference_update(self.same_layer(name))
        except ValueError as error:
            return _Failure(error)
        return result
