"""The one table of the changes that this package makes to other libraries, and of the private parts that it reads.

Each row names its target. A target that a later release has renamed turns off that one feature, with a message.
To add a patch, add its row here and in docs/patches.md, and reach the target through `wrap`, `check` or `require`.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from pkgutil import resolve_name
from types import CodeType

import transformers

from ..log import warn_once


class Scope(Enum):
    """How far a change reaches."""

    PROCESS = "process"  # made once, on import; calls that do not involve this package pass through
    MODEL = "model"  # made on one model that this package has loaded
    READ = "read"  # nothing is changed, but something private is read


@dataclass(frozen=True)
class Patch:
    target: str  # "module:Class.member", as `pkgutil.resolve_name` takes it
    scope: Scope
    reason: str
    without_it: str  # what the user loses if the target is gone; it completes the words "..., so"
    names: tuple[str, ...] = ()  # variables, attributes or strings that the target's code must still use
    only_on: int | None = None  # 4 for transformers 4 alone, or 5 for that release and later ones
    from_minor: int = 0  # the first release of transformers 5 that has the target

    @property
    def applies(self) -> bool:
        """Whether the installed transformers should have the target. A test for the feature could not tell a
        target that is gone from one that this release never had."""
        major, minor = map(int, transformers.__version__.split(".")[:2])
        return self.only_on in (None, min(major, 5)) and (major != 5 or minor >= self.from_minor)


_AUTO = "transformers.quantizers.auto"
_MODEL = "transformers.modeling_utils:PreTrainedModel"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_NO_LOADING = "no model can be loaded with this package"
_NO_OLD_NAMES = "remote code that imports what transformers has removed cannot be loaded"
_NO_REMOTE_CODE = "a model with code of its own cannot be loaded"
_UNREPORTED_MERGE = "it rounds to nearest, which loses most of a small adapter, and does not report the error"

PATCHES = {
    # transformers, on import.
    "register_config": Patch(
        f"{_AUTO}:register_quantization_config",
        Scope.PROCESS,
        "A public hook. It registers `QuantConfig`.",
        _NO_LOADING,
    ),
    "register_quantizer": Patch(
        f"{_AUTO}:register_quantizer",
        Scope.PROCESS,
        "A public hook. It registers the quantizer.",
        _NO_LOADING,
    ),
    "register_experts": Patch(
        "transformers.integrations.moe:ALL_EXPERTS_FUNCTIONS.register",
        Scope.PROCESS,
        "A public hook. It registers the function that runs packed experts.",
        "packed experts run the model's usual code, which is slower",
        only_on=5,
    ),
    "merge_configs": Patch(
        f"{_AUTO}:AutoHfQuantizer.merge_quantization_configs",
        Scope.PROCESS,
        "transformers ignores a config that is passed beside a checkpoint's own.",
        "a QuantConfig has no effect on a checkpoint that is already quantized",
    ),
    "take_settings": Patch(
        "transformers.modeling_utils:get_hf_quantizer",
        Scope.PROCESS,
        "transformers drops or refuses the settings of a library that it does not know, even beside a `QuantConfig`.",
        "MLX and ModelOpt checkpoints cannot be opened",
    ),
    "choose_quantizer": Patch(
        f"{_AUTO}:AutoHfQuantizer.from_config",
        Scope.PROCESS,
        "Gives another library's checkpoint to the importer, if a `QuantConfig` was passed.",
        "other libraries' checkpoints cannot be opened",
    ),
    "find_weights": Patch(
        "transformers.modeling_utils:_get_resolved_checkpoint_files",
        Scope.PROCESS,
        "Some libraries give the weights file a name that transformers does not look for.",
        "another library's checkpoint opens only if its weights file has the usual name",
    ),
    "build_config": Patch(
        "transformers:PretrainedConfig.from_dict",
        Scope.PROCESS,
        "Checks the limits before a config's class runs, and stops `pipeline` from replacing a checkpoint's settings.",
        "a config with absurd sizes may hang, and pipeline cannot pass a QuantConfig to a quantized checkpoint",
        names=("config_dict",),
    ),
    "load_tokenizer": Patch(
        "transformers:PreTrainedTokenizerBase.from_pretrained",
        Scope.PROCESS,
        "`pipeline` passes the model's arguments to the tokenizer too, which would try to save them.",
        "a pipeline that was given a QuantConfig cannot be saved",
    ),
    "gguf_model": Patch(
        f"{_MODEL}.from_pretrained",
        Scope.PROCESS,
        "It refuses `gguf_file` beside a `QuantConfig`, so such a call is turned into one with a state dict.",
        "a GGUF file cannot be opened packed",
    ),
    "gguf_config": Patch(
        "transformers:PretrainedConfig.get_config_dict",
        Scope.PROCESS,
        "For that call, checks the GGUF file, and reads the settings that transformers would leave out.",
        "an auto class opens a GGUF file with the config that transformers makes, which has no rotary scaling",
    ),
    "defer_sharding": Patch(
        f"{_MODEL}.maybe_distribute_model",
        Scope.PROCESS,
        "transformers shards the empty model, but a method needs each matrix whole.",
        "a quantized model cannot be sharded as it loads",
        only_on=5,
    ),
    "atomic_save": Patch(
        f"{_MODEL}.save_pretrained",
        Scope.PROCESS,
        "It replaces the config first and the weights one by one, so it is given a hidden folder to write to.",
        "a save that is interrupted can leave a mix of two models",
        names=("save_directory", "is_main_process", "push_to_hub"),
    ),
    "generation_cache": Patch(
        "transformers.generation.utils:GenerationMixin._prepare_cache_for_generation",
        Scope.PROCESS,
        "No hook tells a model's own cache from the caller's. The model's is made to grow in place.",
        "generate() copies its cache on each step, and kv_bits has no effect there",
        names=("generation_config", "model_kwargs"),
    ),
    # transformers, on one model.
    "load_arguments": Patch(
        f"{_MODEL}.from_pretrained",
        Scope.READ,
        "No hook gives a quantizer the call's arguments, so they are read from its stack frame.",
        "the arguments of from_pretrained are unknown to this package. It fetches no file itself, ignores revision and "
        "key_mapping, and refuses a load that needs max_memory, offload_folder or another library's settings",
        names=(
            *("hf_quantizer", "quantization_config", "pretrained_model_name_or_path", "checkpoint_files", "state_dict"),
            *("key_mapping", "ignore_mismatched_sizes", "device_mesh", "max_memory", "offload_folder", "variant"),
            *("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code"),
        ),
    ),
    "auto_arguments": Patch(
        "transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",
        Scope.READ,
        "It hides `quantization_config` while it reads the config, so that is read from its stack frame.",
        "a dense config with absurd sizes may hang, and a GGUF file's config may lack its rotary scaling",
        names=("kwargs_orig",),
    ),
    "save_folder": Patch(
        f"{_MODEL}.save_pretrained",
        Scope.READ,
        "A large save puts its temporary file in the output folder, which is read from the stack frame.",
        "saving needs memory for a second copy of the packed weights",
        names=("hf_quantizer", "save_directory"),
    ),
    "key_renaming": Patch(
        f"{_MODEL}._get_key_renaming_mapping",
        Scope.READ,
        "Gives the model's name for each tensor of a checkpoint, so that the files can be checked first.",
        _NO_LOADING,
        only_on=4,
    ),
    "stored_dtypes": Patch(
        "transformers.modeling_utils:_infer_parameter_dtype",
        Scope.MODEL,
        "The loader would cast the stored scales to the model's dtype.",
        "a quantized checkpoint cannot be loaded",
        names=("_pre_quantization_dtype",),
        only_on=4,
    ),
    "tied_weights": Patch(
        _MODEL,
        Scope.MODEL,
        "transformers ties by name, and a packed layer has no tensor called `weight`.",
        "a tied embedding cannot be packed",
        names=("all_tied_weights_keys",),
        only_on=5,
    ),
    "load_report": Patch(
        _MODEL,
        Scope.MODEL,
        "Keeps the tensors that this package has read itself out of the load report.",
        "the load report lists the descriptors of packed layers as unexpected",
        names=("_keys_to_ignore_on_load_unexpected",),
    ),
    "save_conversions": Patch(
        "transformers.core_model_loading:revert_weight_conversion",
        Scope.MODEL,
        "Saving undoes the loader's merges and renamings, and some of them would break up a packed layer.",
        "a quantized model cannot be saved or exported",
        names=("_weight_conversions",),
        only_on=5,
    ),
    "experts_config": Patch(
        "transformers.integrations.moe:use_experts_implementation",
        Scope.MODEL,
        "A module with packed experts gets a view of the config that names the registered function.",
        "packed experts run the model's usual code, which is slower",
        names=("_experts_implementation",),
        only_on=5,
    ),
    "import_notice": Patch(
        f"{_MODEL}.get_correct_experts_implementation",
        Scope.MODEL,
        "A saved config has a value that this method refuses and quotes, which says to import the package.",
        "loading a saved model without this package fails with an error that does not name it",
        only_on=5,
    ),
    "upload": Patch(
        f"{_MODEL}._upload_modified_files",
        Scope.MODEL,
        "On a push, adds loading instructions to the model card, and removes the weights that the new ones replace.",
        "a pushed model's card has no loading instructions, and a repository's earlier weights stay in it",
    ),
    "gather_for_save": Patch(
        f"{_MODEL}.gather_sharded_state_dict_for_save",
        Scope.MODEL,
        "Under FSDP2 it would take the state dict afresh, and lose the layers' descriptors.",
        "a quantized model cannot be loaded with fsdp_size",
        only_on=5,
    ),
    "local_shards": Patch(
        "transformers.distributed.tensor_parallel:ColwiseParallel",
        Scope.MODEL,
        "This flag has a tensor-parallel layer called with plain tensors, which the kernels need.",
        "a quantized model cannot be loaded with tp_size",
        names=("_hf_quantized_needs_local_tp",),
        only_on=5,
    ),
    "rotary_update": Patch(
        "transformers.modeling_rope_utils:dynamic_rope_update",
        Scope.MODEL,
        "It branches on the positions, so a rotary module's `forward` is replaced while ONNX is traced.",
        "a model whose rotary frequencies follow the positions cannot be exported to ONNX",
    ),
    "adapter_folder": Patch(
        f"{_MODEL}.from_pretrained",
        Scope.READ,
        "No hook tells a quantizer that a base is loaded for an adapter, so that is read from the stack frame.",
        "an adapter that records its base's settings gets the dense base, and a warning",
        names=("_adapter_model_path", "hf_quantizer"),
    ),
    # transformers' server, in the processes of `hf-quant serve`.
    "serve_loader": Patch(
        "transformers.cli.serving.model_manager:ModelLoader",
        Scope.MODEL,
        "The server has no option for another loader, so it is given a subclass of its own.",
        "hf-quant serve cannot start",
        names=("load_processor", "_load_model"),
        only_on=5,
        from_minor=27,
    ),
    "serve_requests": Patch(
        "transformers.cli.serving.utils:BaseHandler._validate_request",
        Scope.MODEL,
        "It checks only the names of a request's fields, so their values are checked after it.",
        "hf-quant serve answers a malformed request with status 500",
        names=("_valid_params_class",),
        only_on=5,
        from_minor=27,
    ),
    "serve_runner": Patch(
        "transformers.cli.serving.model_manager:GenerateRunner",
        Scope.MODEL,
        "It runs one request at a time, so it is replaced by a subclass that decodes them together.",
        "hf-quant serve answers one request at a time",
        names=("send_results", "unfinished_request_ids", "cancelled_request_ids", "count_tokens", "lock"),
        only_on=5,
        from_minor=27,
    ),
    # transformers, for remote code that this package loads.
    "remote_auto_load": Patch(
        "transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",
        Scope.PROCESS,
        "Notes that a load has a `QuantConfig` before any remote code is fetched. Each Auto class has a copy.",
        "old remote code gets its old names and config only when it is loaded from a quantized checkpoint",
    ),
    "remote_config_class": Patch(
        "transformers.models.auto.configuration_auto:get_class_from_dynamic_module",
        Scope.PROCESS,
        "Gives such a load a repaired subclass of the remote config.",
        "an old remote config may fail as it is read",
    ),
    "remote_model_class": Patch(
        "transformers.models.auto.auto_factory:get_class_from_dynamic_module",
        Scope.PROCESS,
        "Gives such a load a repaired subclass of the remote model.",
        _NO_OLD_NAMES,
    ),
    "remote_registration": Patch(
        "transformers.models.auto.auto_factory:_LazyAutoMapping.register",
        Scope.PROCESS,
        "The Auto classes remember a remote model's class, and would give a repaired one to other loads.",
        "remote code that this package has loaded stays repaired for later loads without it",
    ),
    "remote_requirements": Patch(
        "transformers.dynamic_module_utils:get_imports",
        Scope.PROCESS,
        "transformers demands every package that remote code mentions, even in a function that is never called.",
        "remote code needs the packages that only its optional functions import",
    ),
    "remote_import": Patch(
        "transformers.dynamic_module_utils:get_class_in_module",
        Scope.PROCESS,
        "Imports a private copy of remote code that needs names which transformers has removed or changed.",
        _NO_OLD_NAMES,
    ),
    "remote_direct_load": Patch(
        f"{_MODEL}.from_pretrained",
        Scope.PROCESS,
        "Repairs a custom class that is loaded without an Auto class.",
        "old model code is built as it should be only by the Auto classes",
    ),
    "remote_submodel": Patch(
        f"{_MODEL}.__init__",
        Scope.PROCESS,
        "Repairs the submodels that a repaired model builds.",
        "old remote code may fail as it is built",
        names=("name_or_path",),
    ),
    "remote_subconfig": Patch(
        "transformers.configuration_utils:PreTrainedConfig.__init__",
        Scope.PROCESS,
        "Repairs the configs that a repaired config makes for its parts.",
        "an old config with several parts may fail as it is read",
        names=("__post_init__",),
        only_on=5,
    ),
    "remote_build": Patch(
        f"{_MODEL}.from_pretrained",
        Scope.MODEL,
        "`get_init_context` is overridden, so that only parameters are built on `meta`.",
        _NO_REMOTE_CODE,
        names=("get_init_context",),
    ),
    "remote_unsaved_tensors": Patch(
        f"{_MODEL}._move_missing_keys_from_meta_to_device",
        Scope.MODEL,
        "It would leave the tensors that are not in the checkpoint uninitialised.",
        _NO_REMOTE_CODE,
        only_on=5,
    ),
    "remote_unsaved_tensors_4": Patch(
        f"{_MODEL}._move_missing_keys_from_meta_to_cpu",
        Scope.MODEL,
        "It would leave the tensors that are not in the checkpoint uninitialised.",
        _NO_REMOTE_CODE,
        only_on=4,
    ),
    # PEFT, which has no hook for another quantizer.
    "peft_weight": Patch(
        "peft.tuners.tuners_utils:BaseTunerLayer.weight",
        Scope.PROCESS,
        "It would give the model's code the packed words, as it does for any layer with a `qweight`.",
        "a model whose code reads the weight of an adapted layer may fail",
    ),
    "peft_experts": Patch(
        "peft.tuners.lora.layer:ParamWrapper._activate_lora",
        Scope.PROCESS,
        "It adds an adapter to a dense parameter. A packed stack gets a view that adds the adapter's product.",
        "packed experts take no adapter",
        names=("get_delta_factors", "get_param"),
    ),
    "peft_auto_base": Patch(
        "peft.auto:_BaseAutoPeftModel.from_pretrained",
        Scope.READ,
        "It tells the base nothing of the adapter, whose config is therefore read from its stack frame.",
        "AutoPeftModel gives an adapter that records its base's settings the dense base, and a warning",
        names=("peft_config", "base_model_path"),
    ),
    "peft_dense_copy": Patch(
        "peft.utils:ModulesToSaveWrapper.update",
        Scope.PROCESS,
        "The trained copy of a packed module has to be dense.",
        "modules_to_save cannot train a packed module",
        names=("modules_to_save",),
    ),
    "peft_dora": Patch(
        "peft.tuners.lora.dora:DoraLinearLayer.forward",
        Scope.PROCESS,
        "With dropout, the backward pass would keep a dense copy of each weight.",
        "DoRA with dropout needs as much memory as on a dense model",
        names=("base_layer", "base_result"),
    ),
    "peft_tied_layers": Patch(
        "peft.utils.other:_get_module_names_tied_with_embedding",
        Scope.PROCESS,
        "It finds a tied head through a parameter called `weight`, which a packed embedding does not have.",
        "trainable_token_indices gives wrong results with embedding_bits on a tied model",
        names=("_tied_weights_keys",),
    ),
    "peft_tuner_tied_layers": Patch(
        "peft.tuners.tuners_utils:_get_module_names_tied_with_embedding",
        Scope.PROCESS,
        "The same function, under the name by which the tuners call it.",
        "ensure_weight_tying gives wrong results with embedding_bits on a tied model",
        names=("_tied_weights_keys",),
    ),
    "peft_inject": Patch(
        f"{_TUNER}.inject_adapter",
        Scope.PROCESS,
        "Compares an adapter's recorded base with the new one, and refuses packed experts as targets.",
        "adapters are neither checked against their base nor saved with its settings",
    ),
    "peft_add_prompt": Patch(
        "peft:PeftModel.add_adapter",
        Scope.PROCESS,
        "Does that comparison for prompt learning, which injects nothing.",
        "learned prompts are neither checked against their base nor saved with its settings",
    ),
    "peft_prompt_embeddings": Patch(
        "peft:PeftModel._setup_prompt_encoder",
        Scope.PROCESS,
        "It finds the embeddings by the shape of a parameter, which a packed table does not have.",
        "prompt learning cannot go with embedding_bits",
    ),
    "peft_atomic_save": Patch(
        "peft:PeftModel.save_pretrained",
        Scope.PROCESS,
        "It replaces the weights before the config, so it is given a hidden folder to write to.",
        "a save that is interrupted can leave one adapter's weights with another's settings",
        names=("save_directory", "is_main_process"),
    ),
    "peft_save_config": Patch(
        "peft.config:PeftConfigMixin.save_pretrained",
        Scope.PROCESS,
        "Records the settings of a base that was quantized on load.",
        "adapters are saved without their base's settings",
        names=("CONFIG_NAME",),
    ),
    "peft_read_config": Patch(
        "peft.config:PeftConfigMixin.from_peft_type",
        Scope.PROCESS,
        "Reads that record, which PEFT would drop.",
        "a saved adapter is not checked against its base",
    ),
    "peft_merge_and_unload": Patch(
        f"{_TUNER}.merge_and_unload",
        Scope.PROCESS,
        "Rounds the merged weights without bias, and reports the error.",
        _UNREPORTED_MERGE,
    ),
    "peft_merge": Patch(
        f"{_TUNER}.merge_adapter",
        Scope.PROCESS,
        "Rounds the merged weights without bias, and reports the error.",
        _UNREPORTED_MERGE,
    ),
    "peft_unmerge": Patch(
        f"{_TUNER}.unmerge_adapter",
        Scope.PROCESS,
        "Rounds the restored weights without bias, and reports the error.",
        _UNREPORTED_MERGE,
    ),
    "peft_kbit": Patch(
        "peft:prepare_model_for_kbit_training",
        Scope.MODEL,
        "It knows quantizers from a fixed list, and this flag is the one way onto it.",
        "prepare_model_for_kbit_training casts dense parameters to fp32, and leaves gradient checkpointing off",
        names=("hqq_quantized",),
    ),
    # sentence-transformers.
    "sentence_card": Patch(
        "sentence_transformers:SentenceTransformer._create_model_card",
        Scope.PROCESS,
        "It replaces the card that a quantized model has saved, so the loading instructions are added again.",
        "a saved sentence model's card does not say how to load it",
    ),
}


def is_present(key: str) -> bool:
    """Whether the target of a row exists, and its code still uses the names that the row lists."""
    patch = PATCHES[key]
    try:
        target = resolve_name(patch.target)
    except (ImportError, AttributeError):
        return False
    used = _names_used(target)
    missing = set(patch.names)
    while missing and (names := next(used, None)) is not None:
        missing -= names
    return not missing


def describe_loss(key: str) -> str:
    """The message for a target that is gone: what was not found, what follows, and what to do."""
    patch = PATCHES[key]
    library = patch.target.partition(":")[0].partition(".")[0]
    return (
        f"{patch.target.replace(':', '.')} is missing or has changed in this release of {library}, so "
        f"{patch.without_it}. Upgrade hf_quant_plugin, or install an earlier {library}."
    )


def check(key: str) -> bool:
    """Whether a patch can be made. Warns once if its target should be there and is not."""
    if not PATCHES[key].applies:
        return False
    if is_present(key):
        return True
    warn_once(describe_loss(key))
    return False


def require(key: str) -> None:
    """Raises if the target is gone. This is for work that would give a wrong result without the patch."""
    if PATCHES[key].applies and not is_present(key):
        raise RuntimeError(describe_loss(key))


def wrap(key: str, wrapper: Callable[..., object], owner: object = None) -> None:
    """Replaces a function, method or property with `wrapper(original, *args, **kwargs)`, for the whole process.

    `owner` is a class that has a copy of the target, to be changed in its place.
    """
    if not check(key):
        return
    module, _, path = PATCHES[key].target.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = owner or resolve_name(f"{module}:{owner_path}")
    member = inspect.getattr_static(owner, name, None)
    original = _function_of(member)
    if not callable(original):
        warn_once(describe_loss(key))
        return

    @wraps(original)
    def replacement(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    if isinstance(member, property):
        setattr(owner, name, member.getter(replacement))
    elif isinstance(member, classmethod | staticmethod):
        setattr(owner, name, type(member)(replacement))
    else:
        setattr(owner, name, replacement)


def _function_of(member: object) -> object:
    """The plain function behind a property, or behind any kind of method."""
    return member.fget if isinstance(member, property) else getattr(member, "__func__", member)


def _names_used(target: object) -> Iterator[set[str]]:
    """The names in the code of a function, or of each method of a class in turn."""
    members = (
        [each for base in target.__mro__ for each in vars(base).values()] if isinstance(target, type) else [target]
    )
    for function in map(_function_of, members):
        if inspect.isfunction(function) and (code := getattr(inspect.unwrap(function), "__code__", None)):
            yield from _names_in_code(code)


def _names_in_code(code: CodeType) -> Iterator[set[str]]:
    strings = (constant for constant in code.co_consts if isinstance(constant, str))
    yield {*code.co_varnames, *code.co_cellvars, *code.co_names, *strings}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # a nested function
            yield from _names_in_code(constant)
