"""A whole calibration: checked before the weights load, and run once they have."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from ..config import QuantConfig, has_fixed_bits
from ..data.samples import Inputs, into_batches, read_samples
from ..log import warn_once
from ..methods import METHODS
from ..methods.rewrite import rescale_weight, uniform_factor
from ..nn.experts import restore_stacks
from ..nn.layer import QuantLayer
from ..structure.blocks import candidate_blocks
from ..structure.nested import leaves
from ..structure.roles import context_length, sharing_a_weight, vocabulary_layers
from ..structure.stacks import StackLayout
from ..tensor.weight import Scheme
from . import awq, awq_results, experts, ranks, sensitivity
from .awq_results import AwqResults
from .distillation import distil, teacher_targets
from .gptq import gptq_block
from .placement import compute_device, on_device
from .replay import Replay, Stream
from .stand_in import make_stand_in, write_samples
from .store import Store
from .tuning import tune_block
from .visit import BlockContext, install, matrix
from .work_dir import WorkDir, digest, read_weights, weights_to_bytes

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 512, 4096
_SAMPLES_FOR_SENSITIVITY = 8  # that the model writes when `target_bits` comes with no data
_PROBE_LENGTH = 16


class Calibration:
    """`sites` gives the scheme of each weight to pack, under all the names of its layer, or that of its stack."""

    def __init__(
        self,
        model: Any,
        config: QuantConfig,
        sites: Mapping[tuple[str, ...], Scheme],
        stacks: Mapping[str, StackLayout],
        tokenizer: Callable[[], Any],
    ) -> None:
        self.model, self.config, self.dtype = model, config, model.dtype
        self.method = METHODS[config.method]
        self.stacks = {name: layout for name, layout in stacks.items() if (name,) in sites}
        self.sites = [site for site in sites if site[0] not in stacks]
        # Each layer, experts among them -> the site that the user's patterns know it by.
        self.origins = {site[0]: site for site in self.sites}
        for name, layout in self.stacks.items():
            self.origins |= dict.fromkeys(experts.expert_names(name, layout), (name,))
        self.schemes = {name: sites[site] for name, site in self.origins.items()}
        self.device = compute_device()
        self.notes: dict[str, str] = {}
        self.length = min(config.calibration_length, context_length(model.config))

        self.results = None if config.awq_results is None else awq_results.read(Path(config.awq_results))
        if self.results is not None or config.target_bits is not None:
            experts.split(model, self.stacks)
            self._check_against_layers()
            restore_stacks(model)  # the loader needs them as declared
        self.samples = self._read_samples(cache(tokenizer))
        self.together = ranks.meet(
            f"{type(model).__name__} {model.name_or_path} {config.to_dict()} {config.scale_only}"
        )
        if self.method.learns and (len(self.samples) if self.samples else config.calibration_samples) < 2:
            raise ValueError("method='tuned' needs at least 2 samples, as it checks itself on some that it holds out.")

    def _check_against_layers(self) -> None:
        config, model = self.config, self.model
        if self.results is not None:
            awq.check_results(self.results, model, {} if config.scale_only else self.schemes)
        if config.target_bits is not None:
            vocabulary, modules = vocabulary_layers(model), dict(model.named_modules(remove_duplicate=False))
            self.free = [
                name
                for name, site in self.origins.items()
                if not has_fixed_bits(config, site) and not vocabulary & set(map(modules.get, site))
            ]
            with_scale = self.method.has_input_scale
            self.budget = sensitivity.budget(model, self.schemes, self.free, config.target_bits, with_scale)

    def _read_samples(self, tokenizer: Callable[[], Any]) -> list[Inputs] | None:
        """None where the model is to write them."""
        config, model = self.config, self.model
        data = config.calibration
        if data is None and self.results is not None:  # any input will do, to verify the folds on
            data = [model.get_input_embeddings().weight.shape[0] // torch.arange(2, 2 + _PROBE_LENGTH)]
        if data is not None and not (isinstance(data, str) and data == "self"):
            return read_samples(data, model, tokenizer, config.calibration_samples, self.length, config.seed)
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise ValueError("Only a causal language model can write its own calibration data. Pass calibration.")
        return None

    def run(self) -> None:
        config = self.config
        with ranks.working(self.together):
            ranks.check_same(self._data_digest(), "their calibration data")
            folder = None if config.work_dir is None else ranks.own_folder(Path(config.work_dir))
            self.work = None if folder is None else WorkDir(folder, self._settings())
            experts.split(self.model, self.stacks)
            self._run_in_isolation()
            ranks.make_equal(self.model)
        if config.scale_only:
            restore_stacks(self.model)
        else:
            experts.join_packed(self.model, self.stacks, self.notes)

    def _run_in_isolation(self) -> None:
        with (
            torch.random.fork_rng([self.device] if self.device.type == "cuda" else []),
            torch.inference_mode(False),
            torch.no_grad(),
            closing(Store(self.work.path if self.work else None)) as self.store,
        ):
            self._run()

    def _run(self) -> None:
        config, model = self.config, self.model
        batches, targets = self._whole_model_passes()
        layers = {model.get_submodule(name): scheme for name, scheme in self.schemes.items()}
        gains = {} if not self.method.needs_data else self._calibrate_blocks(batches, layers)
        if config.scale_only:
            return
        calibrated = [layer for layer in layers if isinstance(layer, QuantLayer)]
        self._pack_the_rest()
        if targets and calibrated:
            with on_device(model, self.device, self.dtype):
                distil(model, calibrated, batches, targets, max(1, config.tuning_steps // 4), config.seed, self.device)
        for layer, gain in gains.items():  # run-time state, which must not be saved
            layer.store(rescale_weight(layer.stored(), 1 / gain))
            layer.quant.gain = gain

    def _data_digest(self) -> str:
        data = ((str(i), tensor) for i, sample in enumerate(self.samples or ()) for tensor in leaves(sample))
        return digest(data) if self.samples else "self"

    def _settings(self) -> dict[str, Any]:
        config = self.config
        return {
            **config.to_dict(),
            "scale_only": config.scale_only,
            "awq_results": config.awq_results and str(config.awq_results),
            "calibration": self._data_digest(),
            "model": digest(self.model.state_dict().items()),
            "device": self.device.type,
        }

    def _whole_model_passes(self) -> tuple[list[Inputs], Any]:
        """Whatever needs the model in one piece: its own samples, its sensitivity, and its predictions."""
        config, samples, targets = self.config, self.samples, None
        stand_in = cache(lambda: make_stand_in(self.model, self.device))
        if samples is None:
            count = _SAMPLES_FOR_SENSITIVITY if config.calibration is None else config.calibration_samples
            samples = ranks.of_first(write_samples(stand_in(), count, self.length, config.seed))
        tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        batches = into_batches(samples, self.model, min(tokens, self.length * max(1, len(samples) // 8)))
        if config.target_bits is not None and self.free:
            torch.manual_seed(config.seed)
            free = {name: self.schemes[name] for name in self.free}
            widths = sensitivity.choose_bits(
                self.model, stand_in(), free, batches, self.budget, config.method, self.device
            )
            self.schemes |= {name: replace(free[name], bits=bits) for name, bits in ranks.of_first(widths).items()}
        batches = batches if not self.method.needs_data else ranks.share(batches)
        if self.method.learns:
            for layer in stand_in().modules():
                if isinstance(layer, QuantLayer):
                    layer.quant.int8_activations = False
            targets = teacher_targets(stand_in(), batches, self.store, self.device)
        return batches, targets

    def _calibrate_blocks(self, batches: list[Inputs], layers: Mapping[nn.Module, Scheme]) -> dict[Any, float]:
        """Gives the factor of each weight that the model rescaled by itself on its first pass."""
        before = {layer: _some_rows(layer) for layer in layers}
        replay = Replay(self.model, candidate_blocks(self.model, layers), batches, self.store, self.device)
        ranks.check_same(replay.steps, "the blocks that their samples reach")
        factors = {layer: uniform_factor(rows, _some_rows(layer)) for layer, rows in before.items()}
        gains = {layer: factor for layer, factor in factors.items() if factor is not None and factor != 1}
        if gains and self.config.scale_only:
            raise ValueError("This model rescales its weights as it runs, so scale_only would save them rescaled.")
        if not replay.steps:
            raise ValueError(
                "The calibration data reaches no repeated block of this model. Use a method that needs no data."
            )
        names = {module: name for name, module in self.model.named_modules()}
        shared, found = sharing_a_weight(self.model), AwqResults()
        dense = quantized = replay.start()
        for number, step in enumerate(tqdm(replay.steps, desc=f"Calibrating ({self.config.method})", unit="block")):
            block = replay.blocks[step.block]
            inside = list(block.modules())
            todo = {m: layers[m] for m in inside if m in layers and not isinstance(m, QuantLayer) and not step.visit}
            visit = BlockContext(replay, step, todo, names, dense, quantized, self.notes)
            with on_device(block, self.device, self.dtype):
                if any(isinstance(module, QuantLayer) for module in inside):
                    replay.expected.clear()  # a layer used again is packed by now, so the dense outputs are gone
                if self.method.folds_scales:
                    dense = quantized = self._awq(visit, f"block-{number}.safetensors", shared, found)
                else:
                    dense = self._gptq(visit, f"block-{number}.safetensors")
                    with visit.memo.serving(todo):
                        quantized = replay.advance(step, quantized)
        if self.work and self.method.folds_scales and self.results is None:
            self.work.write("awq_results.safetensors", awq_results.to_bytes(found))
        return gains

    def _gptq(self, visit: BlockContext, file: str) -> Stream:
        if self.work and (saved := self.work.find(file)):
            following = visit.dense_pass()
            for name, weight in read_weights(saved).items():
                install(self.model.get_submodule(name), weight.to(self.device))
            return following
        tune = self.method.learns
        following, roundings = gptq_block(visit, keep=tune)
        if tune:
            visit.memo.results.clear()
            tune_block(visit, roundings, following, self.config.tuning_steps, self.config.seed)
        if self.work:
            packed = {visit.names[layer]: layer.stored() for layer in visit.schemes if isinstance(layer, QuantLayer)}
            self.work.write(file, weights_to_bytes(packed))
        return following

    def _awq(self, visit: BlockContext, file: str, shared: set[nn.Module], found: AwqResults) -> Stream:
        if not visit.schemes:
            return visit.dense_pass()
        saved = self.work.find(file) if self.work else None
        results = awq_results.read(saved) if saved else self.results
        if results is None:
            (following, results), unfolded = awq.search_block(visit, shared), {}
            if self.work:
                self.work.write(file, awq_results.to_bytes(results))
        else:
            following, unfolded = visit.dense_pass(), awq.apply_scalings(visit, results, shared)
        found.extend(results if self.work else AwqResults())
        if not self.config.scale_only:
            awq.round_block(visit, results, unfolded)
        elif unfolded:
            warn_once("some saved AWQ scales cannot be folded into this model, and were left out.")
        return following

    def _pack_the_rest(self) -> None:
        vocabulary, missed = vocabulary_layers(self.model), []
        for site in (*self.sites, *((name,) for name, origin in self.origins.items() if origin[0] in self.stacks)):
            layers = [self.model.get_submodule(name) for name in site]
            weights = [layer._parameters.get("weight") for layer in layers]
            for i, (name, layer) in enumerate(zip(site, layers, strict=True)):
                if isinstance(layer, QuantLayer):
                    continue
                # Layers that are declared tied, but were loaded with different values, stay apart.
                owner = next((layers[j] for j in range(i) if weights[j] is None or weights[j] is weights[i]), None)
                if owner is not None:
                    install(layer, owner.stored())
                    layer.tie_to(owner)
                    continue
                install(layer, self.method.quantize(matrix(layer).to(self.device), self.schemes[site[0]]).to("cpu"))
                if self.method.needs_data:
                    self.notes[name] = "rounded without data, as calibration does not reach it"
                    missed += [] if vocabulary.intersection(layers) else [name]
        if missed:
            warn_once(
                f"calibration does not reach {len(missed)} layers, such as {missed[0]}; they are rounded without data."
            )


def _some_rows(layer: Any) -> torch.Tensor:
    return layer.weight.detach()[:: max(1, len(layer.weight) // 8)].clone()
