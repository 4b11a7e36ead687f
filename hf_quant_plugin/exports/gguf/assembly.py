"""Puts together a file's metadata and tensors, from a template, the model's own GGUF file, or the table."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ...formats.gguf.header import Header, read_header
from ...integration import side_files
from ...log import warn_once
from ...structure.vocabulary import find_input_embeddings, find_output_embeddings
from ...tensor.weight import QuantWeight
from ..sources import Sources
from . import template
from .by_name import lay_out, make_header
from .contents import FileContents, FileTensor, ModelTensor, Piece
from .matrices import Matrix, dense_matrix, list_matrices
from .rope import Factors, describe_rope
from .table import find_target
from .vocabulary import describe_tokenizer, name_for_tokenizer


def check_can_assemble(model: PreTrainedModel, sources: Sources) -> None:
    """Checks all that does not depend on how the model is quantized."""
    if sources.template:
        template.check_sizes(read_header(sources.template), _language_model(model, list_matrices(model, {})))
    elif not sources.gguf_file:
        _describe_settings(model)
        _describe_tokenizer(model, sources)


def assemble(model: PreTrainedModel, sources: Sources, blanks: Mapping[str, QuantWeight]) -> FileContents:
    """`blanks` has the weights that are still to be packed. With a template, a model with no values gets no tensors."""
    matrices = list_matrices(model, blanks)
    if sources.template:
        header, own = read_header(sources.template), _language_model(model, matrices)
        for found in own.values():
            _ = found[0].type  # which raises if there is none
        has_values = not any(parameter.is_meta for parameter in model.parameters())
        return _with_metadata_of(header, template.match_template(header, own) if has_values else [], model, sources)
    if sources.gguf_file:
        header = read_header(sources.gguf_file)
        return _with_metadata_of(
            header, lay_out(header, _build_skeleton(type(model), model.config), matrices), model, sources
        )
    return _from_table(model, sources, matrices)


def _with_metadata_of(
    header: Header, tensors: list[FileTensor], model: PreTrainedModel, sources: Sources
) -> FileContents:
    """A tokenizer that the user passed replaces the file's."""
    if sources.tokenizer is None:
        return FileContents(header.metadata, tensors, header.value_types)
    kept = {key: value for key, value in header.metadata.items() if not key.startswith("tokenizer.")}
    value_types = {key: header.value_types[key] for key in kept}
    return FileContents(_describe_tokenizer(model, sources) | kept, tensors, value_types)


def _from_table(model: PreTrainedModel, sources: Sources, matrices: Mapping[str, list[Matrix]]) -> FileContents:
    architecture, settings, factors = _describe_settings(model)
    config = model.config.get_text_config(decoder=True)
    stock_class = CONFIG_MAPPING[config.model_type]  # remote code has a class of its own
    config = config if isinstance(config, stock_class) else stock_class.from_dict(config.to_dict())
    skeleton = _build_skeleton(MODEL_FOR_CAUSAL_LM_MAPPING[stock_class], config)
    (decoder, head), (stock_decoder, stock_head) = _name_parts(model), _name_parts(skeleton)
    renamed = {
        stock_head + name.removeprefix(head)
        if name.startswith(head)
        else stock_decoder + name.removeprefix(decoder): found
        for name, found in _language_model(model, matrices).items()
    }
    tensors = lay_out(make_header(architecture, skeleton, renamed), skeleton, renamed)
    for name, values in factors.items():
        piece = Piece(dense_matrix(name, torch.tensor(values, dtype=torch.float32)[:, None]), torch.arange(len(values)))
        tensors.insert(0, ModelTensor(name, (len(values),), [piece], needs_fp32=True))
    general = {"general.architecture": architecture, "general.type": "model"}
    return FileContents(general | settings | _describe_tokenizer(model, sources), tensors, {})


def _build_skeleton(model_class: type[PreTrainedModel], config: PretrainedConfig) -> PreTrainedModel:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return model_class._from_config(config, attn_implementation="eager")


def _name_parts(model: PreTrainedModel) -> tuple[str, str]:
    """Returns how the names of the language model's tensors start, and how those of its head do."""
    names = {module: name for name, module in model.named_modules()}
    holder = names.get(find_input_embeddings(model), "").rpartition(".")[0]
    head = names.get(find_output_embeddings(model), "no head")
    return f"{holder}." if holder else "", f"{head}."


def _language_model(model: PreTrainedModel, matrices: Mapping[str, list[Matrix]]) -> Mapping[str, list[Matrix]]:
    """Leaves out the other parts of a multimodal model, which llama.cpp keeps in a second file."""
    if model.config.get_text_config(decoder=True) is model.config or model.config.is_encoder_decoder:
        return matrices
    warn_once("the GGUF file holds only the language model. For images or sound, llama.cpp needs an mmproj file too.")
    starts = _name_parts(model)
    return {name: found for name, found in matrices.items() if name.startswith(starts)}


def _describe_settings(model: PreTrainedModel) -> tuple[str, dict[str, Any], Factors]:
    config = model.config.get_text_config(decoder=True)
    target = find_target(config)
    if not model.can_generate():
        raise ValueError(f"{type(model).__name__} cannot be exported to GGUF. Load it with AutoModelForCausalLM.")
    rope, factors = describe_rope(config, target.rotary_kinds) if target.rotary_kinds else ({}, {})
    settings = {f"{target.architecture}.{key}": value for key, value in (target.settings(config) | rope).items()}
    return target.architecture, {key: value for key, value in settings.items() if value is not None}, factors


def _describe_tokenizer(model: PreTrainedModel, sources: Sources) -> dict[str, Any]:
    try:
        tokenizer = sources.load_tokenizer(model)
    except ValueError as error:
        raise ValueError(
            f"A GGUF file holds its tokenizer, and none could be loaded from {model.name_or_path!r}. "
            "Pass tokenizer=, or --tokenizer."
        ) from error
    if sources.tokenizer is None:
        _restore_splitting(tokenizer, model, sources)
    stops: list[Any] = []
    for settings in (getattr(model, "generation_config", None), model.config, model.config.get_text_config()):
        found = getattr(settings, "eos_token_id", None)
        stops += found if isinstance(found, list) else [found]
    size = model.config.get_text_config(decoder=True).vocab_size
    name = name_for_tokenizer(Path(model.name_or_path).name or "model", tokenizer)
    return {"general.name": name, **describe_tokenizer(tokenizer, size, stops)}


def _restore_splitting(tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel, sources: Sources) -> None:
    """transformers 5 gives some classes of tokenizer their usual way to split text, in place of the one in
    tokenizer.json that the model was trained with. SmolLM2's then no longer splits digits apart."""
    options = {name: value for name, value in sources.hub_options.items() if name != "trust_remote_code"}
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_byte_level = backend is not None and isinstance(backend.pre_tokenizer, ByteLevel)
    if (
        is_byte_level
        and not sources.gguf_file
        and (file := side_files.find(model.name_or_path, "tokenizer.json", **options))
    ):
        tokenizer.backend_tokenizer.pre_tokenizer = Tokenizer.from_file(str(file)).pre_tokenizer
