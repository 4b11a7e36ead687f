"""Turns the causal models of the transformers release on the path into small remote-code checkpoints.

    python -m support.old_release FOLDER [MODEL_TYPE ...]

Each model gets a folder with its code, random weights, and the logits that this release computes. A model that
this release cannot itself build small and run gets a `skipped.txt` with the reason. Finished folders are kept.
"""

import inspect
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .shrinking import small_config

IDS = torch.tensor([[5, 17, 99, 3, 42, 8, 61, 23, 77, 12], [0, 0, 0, 101, 4, 55, 9, 30, 7, 88]])
MASK = (IDS != 0).long()
REFERENCE = "reference.safetensors.data"  # not a name that a loader would take for weights
SKIPPED = "skipped.txt"
_MOST_VALUES = 20_000_000
_RELATIVE_IMPORT = re.compile(r"^(\s*)from (\.+)([\w.]*) import", re.MULTILINE)
# Where the shared rules for shrinking do not fit a config of these releases.
_SETTINGS = {
    "blenderbot": {"encoder_no_repeat_ngram_size": 0},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8},
        "ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "jamba": {"use_mamba_kernels": False},
    "whisper": {"begin_suppress_tokens": None, "suppress_tokens": None},
    "zamba": {"num_hidden_layers": 6, "attention_hidden_size": 256, "use_mamba_kernels": False},
}


@torch.no_grad()
def forward_logits(model):
    """The logits of a left-padded batch, at the positions that are not padding."""
    return model(input_ids=IDS, attention_mask=MASK, return_dict=True).logits[MASK.bool()].float()


def generation_scores(model, rows=2, **options):
    """The scores of four greedy steps, [steps, rows, vocabulary]. With one row, the mask is all ones."""
    never_ends = {"eos_token_id": None, "forced_eos_token_id": None, "pad_token_id": 0}
    outputs = {"output_scores": True, "return_dict_in_generate": True}
    inputs = {"input_ids": IDS[:rows], "attention_mask": MASK[:rows]}
    found = model.generate(**inputs, max_new_tokens=4, do_sample=False, **never_ends, **outputs, **options)
    return torch.stack(found.scores).float().nan_to_num(nan=float("nan"), neginf=0.0)


@torch.no_grad()
def randomize(model):
    """Gives the weights a size at which positions and masks matter, as the usual small values would hide them."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dim() == 2:
            parameter.normal_(std=parameter.shape[1] ** -0.5)
        elif parameter.requires_grad:
            parameter += torch.randn_like(parameter) * 0.02


def save_reference(model, folder):
    results = {"logits": forward_logits(model)}
    assert results["logits"].isfinite().all(), "its logits are not finite"
    for rows in (1, 2):
        try:
            results[f"scores{rows}"] = generation_scores(model, rows)
            results[f"uncached{rows}"] = generation_scores(model, rows, use_cache=False)
        except Exception as error:  # then generation is not asked of it on a later release either
            print(f"  it does not generate {rows} rows: {error!r:.100}")
    save_file(results, folder / REFERENCE)


def copy_as_remote_code(file, folder):
    """Copies a model file, with the files of models that it imports, and makes its other imports absolute."""
    package = file.relative_to(Path(transformers.__file__).parents[1]).parts[:-1]

    def rewrite(match):
        indent, dots, name = match.groups()
        parts = [*package[: len(package) - len(dots) + 1], *filter(None, name.split("."))]
        imported = Path(transformers.__file__).parents[1].joinpath(*parts).with_suffix(".py")
        if parts[1:2] != ["models"] or "auto" in parts or not imported.is_file():
            return f"{indent}from {'.'.join(parts)} import"
        if not (folder / imported.name).exists():
            copy_as_remote_code(imported, folder)
        return f"{indent}from .{imported.stem} import"

    (folder / file.name).touch()
    (folder / file.name).write_text(_RELATIVE_IMPORT.sub(rewrite, file.read_text()))


def write_model(model_type, folder):
    config = small_config(model_type, **_SETTINGS.get(model_type, {}))
    if getattr(config, "sliding_window", None):  # shorter than the prompt
        config.sliding_window = 8
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in AutoModelForCausalLM.from_config(config).parameters())
    assert size <= _MOST_VALUES, f"it still has {size:,} values"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval()
    randomize(model)
    model.save_pretrained(folder, safe_serialization=True)

    settings = json.loads((folder / "config.json").read_text())
    settings["auto_map"] = {}
    for auto_class, cls in (("AutoConfig", type(model.config)), ("AutoModelForCausalLM", type(model))):
        file = Path(inspect.getfile(cls))
        copy_as_remote_code(file, folder)
        settings["auto_map"][auto_class] = f"{file.stem}.{cls.__name__}"
    (folder / "config.json").write_text(json.dumps(settings))
    save_reference(model, folder)


def is_written(folder):
    return (folder / REFERENCE).exists() or (folder / SKIPPED).exists()


def main(root, *model_types):
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        folder = Path(root) / model_type
        if is_written(folder) or (model_types and model_type not in model_types):
            continue
        folder.mkdir(parents=True, exist_ok=True)
        try:
            write_model(model_type, folder)
        except Exception as error:
            print(f"{transformers.__version__} cannot run {model_type}: {error!r:.150}", flush=True)
            (folder / SKIPPED).write_text(repr(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
