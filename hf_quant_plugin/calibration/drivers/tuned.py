"""The driver that starts from GPTQ, tunes each block, and then distils the scales of the whole model."""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from ...config import QuantConfig
from ...data.samples import Inputs
from ...nn.layer import QuantLayer
from ..block_context import BlockContext
from ..distillation import distil, record_targets
from ..gptq import gptq_block
from ..impact import measure_impacts
from ..layers import LayerPlan
from ..placement import on_device
from ..replay import Stream
from ..streaming import choose_visitors, streaming
from ..tables import restoring_tables
from ..tuning import tune_block
from ..workspace import Workspace
from .gptq import GptqDriver

_BYTES_PER_GAIN = 16  # with its gradient, and Adam's two averages


class TunedDriver(GptqDriver):
    min_samples = 2  # one to learn from, and one to hold out

    def __init__(self, model: PreTrainedModel, config: QuantConfig, plan: LayerPlan) -> None:
        super().__init__(model, config, plan)
        self.layer_names = list(plan.schemes)

    def prepare(self, workspace: Workspace, stand_in: Callable[[], PreTrainedModel], batches: list[Inputs]) -> None:
        teacher = stand_in()
        for layer in teacher.modules():
            if isinstance(layer, QuantLayer):
                layer.quant.int8_activations = False
        self.targets = record_targets(teacher, batches, workspace.store, workspace.device)
        torch.manual_seed(self.config.seed)
        impacts = measure_impacts(teacher, self.layer_names, batches, workspace.device)
        self.impacts = {self.model.get_submodule(name): impact for name, impact in impacts.items()}

    def pack_block(self, context: BlockContext) -> Stream:
        dense, roundings = gptq_block(context, keep_roundings=True, impacts=self.impacts)
        context.memo.results.clear()  # tuning changes the weights that gave these results
        tune_block(context, roundings, dense, self.config.tuning_steps, self.config.seed)
        return dense

    def finish(self, workspace: Workspace, calibrated: list[QuantLayer], batches: list[Inputs]) -> None:
        if not calibrated:
            return
        steps = max(1, self.config.tuning_steps // 4)
        model, device = self.model, workspace.device
        gains = sum(layer.quant.out_features * layer.quant.in_features / layer.quant.group_size for layer in calibrated)
        visitors = choose_visitors(model, workspace.limits.model_bytes - _BYTES_PER_GAIN * gains, bytes_per_float=4)
        with (
            restoring_tables([model]),
            on_device(model, device, workspace.dtype, without=visitors),
            streaming(model, visitors, workspace),
        ):
            distil(model, calibrated, batches, self.targets, steps, self.config.seed, device)
