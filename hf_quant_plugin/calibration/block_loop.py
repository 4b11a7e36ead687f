"""Hands a model's blocks to a driver, one at a time, in the order that the model calls them."""

from collections.abc import Mapping

from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..data.samples import Inputs
from ..methods.rewrite import uniform_factor
from ..nn.layer import QuantLayer
from ..structure.blocks import candidate_blocks
from ..tensor.scheme import Scheme
from . import ranks
from .block_context import BlockContext
from .drivers import Driver
from .placement import on_device
from .replay import Replay
from .tables import restoring_tables
from .workspace import Workspace


def calibrate_blocks(
    driver: Driver, schemes: Mapping[nn.Module, Scheme], batches: list[Inputs], workspace: Workspace
) -> dict[nn.Module, float]:
    """Calibrates every block that the batches reach.

    Some models, such as RWKV, rescale their own weights on their first pass. Returns the factor of each such layer.
    """
    blocks = candidate_blocks(driver.model, schemes)
    with restoring_tables(blocks.values()):
        replay, gains = _record(driver, blocks, schemes, batches, workspace)
        _run_steps(driver, schemes, replay, workspace)
    return gains


def _record(
    driver: Driver,
    blocks: Mapping[str, nn.Module],
    schemes: Mapping[nn.Module, Scheme],
    batches: list[Inputs],
    workspace: Workspace,
) -> tuple[Replay, dict[nn.Module, float]]:
    rows_before = {layer: _sample_rows(layer) for layer in schemes}
    replay = Replay(driver.model, blocks, batches, workspace.store, workspace.device)
    ranks.check_same(replay.steps, "the blocks that their samples reach")
    factors = {layer: uniform_factor(rows, _sample_rows(layer)) for layer, rows in rows_before.items()}
    gains = {layer: factor for layer, factor in factors.items() if factor is not None and factor != 1}
    if gains and driver.config.scale_only:
        raise ValueError("This model rescales its weights as it runs, so scale_only would save them rescaled.")
    if not replay.steps:
        raise ValueError(
            "The calibration data reaches no repeated block of this model. Use a method that needs no data."
        )
    return replay, gains


def _run_steps(driver: Driver, schemes: Mapping[nn.Module, Scheme], replay: Replay, workspace: Workspace) -> None:
    names = {module: name for name, module in driver.model.named_modules()}
    dense = quantized = replay.start()
    for step in tqdm(replay.steps, desc=f"Calibrating ({driver.config.method})", unit="block"):
        block = replay.blocks[step.block]
        still_dense = [module for module in block.modules() if module in schemes and not isinstance(module, QuantLayer)]
        # A block that the model calls several times is calibrated on its first call.
        to_pack = {} if step.call else {layer: schemes[layer] for layer in still_dense}
        if any(isinstance(module, QuantLayer) for module in block.modules()):
            replay.expected.clear()  # a layer that is used again is packed by now, so it cannot give the dense output
        context = BlockContext(workspace, replay, step, to_pack, names, dense, quantized)
        with on_device(block, workspace.device, workspace.dtype):
            dense, quantized = driver.calibrate_block(context)


def _sample_rows(layer: nn.Module) -> Tensor:
    weight = layer.get_parameter("weight").detach()
    return weight[:: max(1, len(weight) // 8)].clone()
