"""The driver of AWQ, which searches for scales and clips, or applies those of an earlier search."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ... import atomic
from ...config import QuantConfig
from ...data.samples import Inputs
from ...log import warn_once
from ...nn.layer import QuantLayer
from ...structure.roles import sharing_a_weight
from ...structure.vocabulary import vocabulary_size
from .. import awq, awq_results, experts
from ..awq_results import AwqResults
from ..block_context import BlockContext
from ..layers import LayerPlan
from ..workspace import Workspace
from . import BlockOutputs, Driver

_PROBE_LENGTH = 16


class AwqDriver(Driver):
    """Works on each block's dense inputs alone, so it keeps no separate quantized stream."""

    def __init__(self, model: PreTrainedModel, config: QuantConfig, plan: LayerPlan) -> None:
        super().__init__(model, config, plan)
        self.given = None if config.awq_results is None else awq_results.read(Path(config.awq_results))
        self.searched = AwqResults(schemes=dict(plan.schemes))
        if self.given is not None:
            with experts.splitting(model, plan.stacks):
                awq_results.check_fit(self.given, model, {} if config.scale_only else plan.schemes)

    def default_data(self) -> list[Tensor] | None:
        if self.given is None:
            return None
        # Saved scales only need their folds verified, and any tokens will do for that.
        return [vocabulary_size(self.model) // torch.arange(2, 2 + _PROBE_LENGTH)]

    def prepare(self, workspace: Workspace, stand_in: Callable[[], PreTrainedModel], batches: list[Inputs]) -> None:
        self.tied = sharing_a_weight(self.model)
        if self.given is None:
            self.searched.weight_samples = awq_results.sample_weights(self.model)
        elif changed := awq_results.find_changed_weight(self.given, self.model):
            problem = f"awq_results were searched on other weights: {changed} differs."
            if not self.config.scale_only:  # scales suit any weights, but clips would cut off the wrong values
                raise ValueError(f"{problem} Use the model of the search, or search again.")
            warn_once(f"{problem} Search again for the best scales.")

    def calibrate_block(self, context: BlockContext) -> BlockOutputs:
        if not context.schemes:
            dense = context.run_dense()
            return BlockOutputs(dense, dense)
        work_dir = context.workspace.work_dir
        saved = work_dir.find(context.file_name) if work_dir else None
        results = awq_results.read(saved) if saved else self.given
        if results is None:
            dense, results = awq.search_block(context, self.tied)
            unfolded = {}
            if work_dir:
                work_dir.write(context.file_name, awq_results.to_bytes(results))
        else:
            dense = context.run_dense()
            unfolded = awq.apply_scalings(context, results, self.tied)
        if work_dir and self.given is None:
            self.searched.extend(results)
        if not self.config.scale_only:
            awq.round_block(context, results, unfolded)
        elif unfolded:
            warn_once("some saved AWQ scales cannot be folded into this model, and were left out.")
        return BlockOutputs(dense, dense)

    def finish(self, workspace: Workspace, calibrated: list[QuantLayer], batches: list[Inputs]) -> None:
        if workspace.work_dir and self.given is None:
            atomic.write_bytes(workspace.work_dir.path / "awq_results.safetensors", awq_results.to_bytes(self.searched))
