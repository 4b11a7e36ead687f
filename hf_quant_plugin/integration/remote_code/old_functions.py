"""Functions that transformers has removed, or whose arguments it has changed, as old model code calls them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pkgutil import resolve_name

import torch
from torch import Tensor, nn
from transformers import Cache, LlamaConfig, PretrainedConfig, masking_utils
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.pytorch_utils import Conv1D, prune_linear_layer

from .caches import CACHE_NAME
from .code_names import parameter_names

RopeFunction = Callable[..., tuple[Tensor, float]]


def compute_rope_frequencies(
    rope_type: str,
    /,
    config: PretrainedConfig | None = None,
    device: torch.device | None = None,
    seq_len: int | None = None,
    **settings: float,
) -> tuple[Tensor, float]:
    """The inverse frequencies and the attention factor. Some releases passed `settings` in place of a config."""
    if config is None:
        parameters = {"rope_type": rope_type, "rope_theta": settings["base"], "factor": settings.get("factor", 1.0)}
        config = LlamaConfig(head_dim=settings["dim"], max_position_embeddings=settings["max_position_embeddings"])
        config.rope_parameters = parameters
    if rope_type != "default":
        return ROPE_INIT_FUNCTIONS[rope_type](config, device, seq_len=seq_len)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = int(head_size * config.rope_parameters.get("partial_rotary_factor", 1.0))
    exponents = torch.arange(0, width, 2, device=device).float() / width
    return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0


def make_rope_table() -> dict[str, RopeFunction]:
    """`ROPE_INIT_FUNCTIONS` with the entry for plain rotary embeddings, which transformers 5 dropped."""
    if "default" in ROPE_INIT_FUNCTIONS:
        return ROPE_INIT_FUNCTIONS
    return {name: partial(compute_rope_frequencies, name) for name in ("default", *ROPE_INIT_FUNCTIONS)}


class AttentionFunctions(Mapping[str, Callable[..., object]]):
    """`ALL_ATTENTION_FUNCTIONS`, for code that passes a mask wider than its keys and trusts it to be cut."""

    def __getitem__(self, name: str) -> Callable[..., object]:
        return _attend_with_sdpa if name == "sdpa" else ALL_ATTENTION_FUNCTIONS[name]

    def __iter__(self) -> Iterator[str]:
        return iter(ALL_ATTENTION_FUNCTIONS)

    def __len__(self) -> int:
        return len(ALL_ATTENTION_FUNCTIONS)

    def __getattr__(self, name: str) -> object:
        return getattr(ALL_ATTENTION_FUNCTIONS, name)


def _attend_with_sdpa(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: object
) -> object:
    if attention_mask is not None and attention_mask.dim() == 4:
        attention_mask = attention_mask[..., : key.shape[-2]]
    options.pop("softcap", None)  # this function has never applied it, but only now refuses it
    return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)


def adapt_mask_function(name: str) -> Callable[..., object]:
    """A function of `masking_utils` that still takes `input_embeds` and `cache_position`."""
    function = getattr(masking_utils, name)
    if "cache_position" in parameter_names(function) and "input_embeds" in parameter_names(function):
        return function

    def create_mask(
        config: PretrainedConfig,
        input_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache_position: Tensor | None = None,
        past_key_values: Cache | None = None,
        position_ids: Tensor | None = None,
        **options: object,
    ) -> object:
        options = {"inputs_embeds": input_embeds, CACHE_NAME: past_key_values, **options}
        return function(config=config, attention_mask=attention_mask, position_ids=position_ids, **options)

    return create_mask


def make_mask_converter() -> type:
    """`AttentionMaskConverter`, with a method that also takes the arguments that it had before release 4.39."""
    converter = resolve_name("transformers.modeling_attn_mask_utils:AttentionMaskConverter")

    def unmask(expanded_mask: Tensor, *args: object, **kwargs: Tensor) -> Tensor:
        if len(args) + len(kwargs) == 1:
            return converter._unmask_unattended(expanded_mask, *args, **kwargs)
        return _unmask_left_padding(expanded_mask, *args, **kwargs)  # type: ignore[arg-type]

    return type(converter.__name__, (converter,), {"_unmask_unattended": staticmethod(unmask)})


def _unmask_left_padding(expanded_mask: Tensor, attention_mask: Tensor, unmasked_value: bool | float) -> Tensor:
    """Lets the padding before a text see everything, since a query that sees nothing can give NaN."""
    is_padding = (attention_mask.cumsum(-1) == 0)[:, -expanded_mask.shape[-2] :, None]
    return expanded_mask.masked_fill(is_padding if expanded_mask.dim() == 3 else is_padding[:, None], unmasked_value)


def check_model_inputs(forward: Callable[..., object] | None = None, **options: bool) -> Callable[..., object]:
    """The decorator that filled in the config's defaults and collected hidden states. It is now two."""
    if forward is None:
        return lambda forward: check_model_inputs(forward, **options)
    capture = resolve_name("transformers.utils.output_capturing:capture_outputs")(**options)
    return resolve_name("transformers.utils.generic:merge_with_config_defaults")(capture(forward))


def no_init_weights(_enable: bool = True) -> AbstractContextManager[object]:
    return resolve_name("transformers.initialization:no_init_weights")() if _enable else nullcontext()


def find_pruneable_heads_and_indices(
    heads: Collection[int], n_heads: int, head_size: int, already_pruned_heads: Collection[int]
) -> tuple[set[int], Tensor]:
    """The heads that are left to prune, and the features that remain. Heads keep their original numbers."""
    to_prune = set(heads) - set(already_pruned_heads)
    present = [head for head in range(n_heads + len(already_pruned_heads)) if head not in already_pruned_heads]
    kept = [place for place, head in enumerate(present) if head not in to_prune]
    return to_prune, torch.arange(n_heads * head_size).view(n_heads, head_size)[kept].flatten()


def prune_conv1d_layer(layer: Conv1D, index: Tensor, dim: int = 1) -> Conv1D:
    """A new layer with only the inputs (`dim` 0) or outputs (`dim` 1) in `index`."""
    weight = layer.weight.detach().index_select(dim, index.to(layer.weight.device))
    pruned = Conv1D(weight.shape[1], weight.shape[0])
    pruned.weight = nn.Parameter(weight)
    pruned.bias = nn.Parameter(layer.bias.detach()[index] if dim == 1 else layer.bias.detach().clone())
    return pruned


def prune_layer(layer: nn.Module, index: Tensor, dim: int | None = None) -> nn.Module:
    prune = prune_linear_layer if isinstance(layer, nn.Linear) else prune_conv1d_layer
    return prune(layer, index) if dim is None else prune(layer, index, dim)


def get_device_map(n_layers: int, devices: Sequence[int]) -> dict[int, list[int]]:
    """Gives each device an equal run of layers."""
    return dict(zip(devices, (run.tolist() for run in torch.arange(n_layers).chunk(len(devices))), strict=False))


def assert_device_map(device_map: Mapping[int, Sequence[int]], num_blocks: int) -> None:
    if sorted(block for blocks in device_map.values() for block in blocks) != list(range(num_blocks)):
        raise ValueError(f"The device map must name each of the {num_blocks} blocks once, but is {device_map}.")


def get_parameter_device(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def get_parameter_dtype(module: nn.Module) -> torch.dtype:
    return next(parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())


def get_aligned_output_features_output_indices(
    out_features: list[str] | None, out_indices: Sequence[int] | None, stage_names: list[str]
) -> tuple[list[str], list[int]]:
    """The names and the numbers of a backbone's output stages, from either. The default is the last stage."""
    if out_indices is None:
        out_indices = [stage_names.index(name) for name in out_features or stage_names[-1:]]
    return out_features or [stage_names[index] for index in out_indices], list(out_indices)


def top_k_top_p_filtering(
    logits: Tensor, top_k: int = 0, top_p: float = 1.0, filter_value: float = -torch.inf, min_tokens_to_keep: int = 1
) -> Tensor:
    limits = {"TopKLogitsWarper": top_k if top_k > 0 else None, "TopPLogitsWarper": top_p if top_p < 1 else None}
    for warper, limit in limits.items():
        if limit is not None:
            logits = resolve_name(f"transformers:{warper}")(limit, filter_value, min_tokens_to_keep)(None, logits)
    return logits
