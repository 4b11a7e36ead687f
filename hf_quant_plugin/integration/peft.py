"""Teaches PEFT about packed layers. It has no hook for another quantizer, so a few of its methods are wrapped,
once it is imported. A call that involves no packed layer, and no adapter trained on one, passes through."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn

from ..compat.importing import when_imported
from ..config import QUANT_METHOD, QuantConfig
from ..log import warn_once
from ..nn.convert import dequantize_layers
from ..nn.experts import stack_views
from ..nn.layer import QuantLayer, Writes

# In adapter_config.json. Where the plugin is not imported, PEFT warns of a key that it does not know and quotes it.
BASE_KEY = "trained_on_a_base_quantized_by_hf_quant_plugin"
_EXPERTS = "They take no adapter; to train them, load them dense with QuantConfig(skip=...)."


def register() -> None:
    when_imported("peft", _extend)


def attach(model: Any) -> None:
    """`prepare_model_for_kbit_training` knows quantizers from a fixed list, and this flag is the one way onto it.
    Otherwise it would double the dense parameters' memory, and not turn on checkpointing."""
    model.hqq_quantized = True


def detach(model: Any) -> None:
    vars(model).pop("hqq_quantized", None)


def _extend() -> None:
    from peft import PeftModel
    from peft.config import PeftConfigMixin
    from peft.tuners.lora.dora import DoraLinearLayer
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    _wrap(BaseTunerLayer, "weight", _weight)
    _wrap(ModulesToSaveWrapper, "update", _copy_dense)
    _wrap(DoraLinearLayer, "forward", _dora_on_the_kernel)
    _wrap(BaseTuner, "inject_adapter", _inject_adapter)
    _wrap(PeftModel, "add_adapter", _add_adapter)
    _wrap(PeftModel, "_setup_prompt_encoder", _point_out_the_embeddings)
    _wrap(PeftConfigMixin, "save_pretrained", _save_config)
    _wrap(PeftConfigMixin, "from_peft_type", _read_config)
    for name in ("merge_and_unload", "merge_adapter", "unmerge_adapter"):
        _wrap(BaseTuner, name, _merge)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(stock, *args, **kwargs)` stand in for a method, class method or property."""
    if (member := vars(owner).get(name)) is None:
        warn_once(f"this release of PEFT has no {owner.__name__}.{name}, so its support for packed layers is partial.")
        return
    stock: Any = member.fget if isinstance(member, property) else getattr(member, "__func__", member)

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, type(member)(method) if isinstance(member, property | classmethod) else method)


def _packed_layers(model: nn.Module) -> dict[str, QuantLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}


# Layers.


def _weight(stock: Any, tuner_layer: Any) -> Any:
    """PEFT would hand the model's code the packed words, as it does for any layer that has a `qweight`."""
    base = tuner_layer.get_base_layer()
    return base.weight if isinstance(base, QuantLayer) else stock(tuner_layer)


def _copy_dense(stock: Any, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """`modules_to_save` trains a copy of a module, which must be dense to learn."""
    if adapter_name not in wrapper.modules_to_save and _packed_layers(wrapper.original_module):
        if kwargs.get("tied_module"):
            return stock(wrapper, adapter_name, *args, **kwargs)  # it shares the weight of a copy made earlier
        dense = copy.deepcopy(wrapper.original_module)
        dequantize_layers(dense, None)
        wrapper.modules_to_save[adapter_name] = dense
    return stock(wrapper, adapter_name, *args, **kwargs)


def _dora_on_the_kernel(stock: Any, dora: Any, x: Any, **kwargs: Any) -> Any:
    """With dropout, DoRA multiplies by a dense copy of the weight, which the backward pass would keep."""
    base = kwargs.get("base_layer")
    if isinstance(base, QuantLayer) and kwargs.get("base_result") is None:
        kwargs["base_result"] = base.multiply(x, base.bias)
    return stock(dora, x, **kwargs)


def _point_out_the_embeddings(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Prompt learning tries `embeddings.word_embeddings`, then guesses by the shapes of parameters."""
    base = model.base_model
    table = base.get_input_embeddings() if _packed_layers(base) else None
    if not isinstance(table, QuantLayer) or hasattr(base, "embeddings"):
        return stock(model, *args, **kwargs)
    vars(base)["embeddings"] = nn.ModuleDict({"word_embeddings": table})
    try:
        return stock(model, *args, **kwargs)
    finally:
        del vars(base)["embeddings"]


# Which base an adapter belongs to.


def _inject_adapter(stock: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    _introduce(config := tuner.peft_config[adapter_name], model)
    paths = {module: name for name, module in model.named_modules()}
    stacks = [f".{paths[holder]}.{leaf}" for holder, leaf, _ in stack_views(model)]
    for target in _targets_among(config, stacks):  # PEFT would find no such parameter, and go on without it
        raise ValueError(f"target_parameters has {target!r}, which names packed experts. {_EXPERTS}")
    with _reporting_writes(model, "initialising this adapter", "Use an initialisation that leaves the base alone."):
        result = stock(tuner, model, adapter_name, *args, **kwargs)
    if stacks:
        warn_once(f"this model has packed experts. {_EXPERTS}")
    if added := _targets_among(config, stacks):  # by PEFT, for names such as up_proj; they must not be saved
        config.target_parameters = sorted(set(config.target_parameters) - set(added))
    return result


def _targets_among(config: Any, names: list[str]) -> list[str]:
    targets = getattr(config, "target_parameters", None) or ()
    return [target for target in targets if any(name.endswith(f".{target}") for name in names)]


def _add_adapter(stock: Any, model: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> Any:
    if peft_config.is_prompt_learning:  # nothing is injected for these
        _introduce(peft_config, model.base_model)
    return stock(model, adapter_name, peft_config, *args, **kwargs)


def _introduce(config: Any, model: Any) -> None:
    """Holds an adapter's record against its new base, and notes what to record when it is saved."""
    layers = _packed_layers(model).values()
    if any(layer.quant.is_shard for layer in layers):
        raise ValueError("Adapters cannot be added to a tensor-parallel quantized model. Use DDP or FSDP2.")
    for layer in layers:
        layer.quant.has_adapter = True
    quantizer: Any = getattr(model, "hf_quantizer", None)
    settings = getattr(quantizer, "quantization_config", None)
    found = json.loads(json.dumps(settings.to_dict())) if isinstance(settings, QuantConfig) else None
    recorded = vars(config).get("_recorded_base")
    if isinstance(recorded, dict) and (found is None or _differ(recorded, found)):
        options = ", ".join(f"{key}={value!r}" for key, value in _options(recorded).items())
        warn_once(
            f"this adapter was trained on a base quantized with QuantConfig({options:.500}), but this base is "
            f"{'quantized otherwise' if found else 'not quantized by the plugin'}, so results will differ. "
            "To reproduce them, load the base that way."
        )
    # A base that was loaded quantized needs no record: the adapter's config names it.
    vars(config)["_base_to_record"] = found if found and not quantizer.pre_quantized else recorded


def _options(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in ("quant_method", "format_version") and value}


def _differ(recorded: dict[str, Any], found: dict[str, Any]) -> bool:
    """An option that a later release adds is not a difference."""
    return any(found.get(key) != value for key, value in recorded.items() if key != "format_version")


def _save_config(stock: Any, config: Any, save_directory: str, *args: Any, **kwargs: Any) -> None:
    stock(config, save_directory, *args, **kwargs)
    if not (base := vars(config).get("_base_to_record", vars(config).get("_recorded_base"))):
        return
    path = Path(save_directory, "adapter_config.json")
    path.write_text(json.dumps({**json.loads(path.read_bytes()), BASE_KEY: base}, indent=2), encoding="utf-8")
    if "calibration_samples" in base:
        warn_once(
            "this adapter's base was calibrated on load, and its settings alone cannot make it again. "
            "Save the base too, with model.unload().save_pretrained(...), and load the adapter onto that."
        )


def _read_config(stock: Any, cls: type, **settings: Any) -> Any:
    recorded = settings.pop(BASE_KEY, None)
    config = stock(cls, **settings)
    if isinstance(recorded, dict) and recorded.get("quant_method") == QUANT_METHOD:
        vars(config)["_recorded_base"] = recorded
    return config


# Changing the base's weights.


def _merge(stock: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
    advice = "To add none, keep the adapter apart, or call dequantize() before merging."
    with _reporting_writes(tuner.model, stock.__name__, advice):
        return stock(tuner, *args, **kwargs)


@contextmanager
def _reporting_writes(model: Any, action: str, advice: str) -> Iterator[None]:
    layers = _packed_layers(model)
    for layer in layers.values():
        layer.quant.writes, layer.quant.unbiased_writes = Writes(), True
    try:
        yield
    finally:
        for layer in layers.values():
            layer.quant.unbiased_writes = False
    written = {name: layer.quant.writes for name, layer in layers.items() if layer.quant.writes.change}
    if not written:
        return
    warn_once(f"{action} rounded {len(written)} quantized layers again: {sum(written.values(), Writes())}. {advice}")
    notes = getattr(getattr(model, "hf_quantizer", None), "reasons", {})
    notes.update({name.removesuffix(".base_layer"): f"{action}: {writes}" for name, writes in written.items()})
