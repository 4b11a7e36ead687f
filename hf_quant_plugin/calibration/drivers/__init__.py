"""One driver for each method that needs data. `Method.driver` in the table of methods names its class."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pkgutil import resolve_name
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from ...config import QuantConfig
from ...data.samples import Inputs
from ...methods import METHODS
from ...nn.layer import QuantLayer
from ..block_context import BlockContext
from ..layers import LayerPlan
from ..replay import Stream
from ..workspace import Workspace


class BlockOutputs(NamedTuple):
    """A block's outputs, which the next block takes as its inputs."""

    dense: Stream
    quantized: Stream


class Driver(ABC):
    """Runs one method on one model. Only `calibrate_block` is required; the hooks are listed in calling order.

    A driver is made before any weight has loaded. Its constructor raises if the options do not fit the model.
    """

    min_samples = 1

    def __init__(self, model: PreTrainedModel, config: QuantConfig, plan: LayerPlan) -> None:
        self.model = model
        self.config = config

    def default_data(self) -> list[Tensor] | None:
        """Returns token ids to use when the user gave no data, or None to let the model write some."""
        return None

    def prepare(self, workspace: Workspace, stand_in: Callable[[], PreTrainedModel], batches: list[Inputs]) -> None:  # noqa: B027
        """Runs while the model is still dense. `stand_in()` returns an 8-bit copy of it on the compute device."""

    @abstractmethod
    def calibrate_block(self, context: BlockContext) -> BlockOutputs:
        """Packs the layers of `context.schemes`. Any that it leaves dense are rounded without data later."""

    def finish(self, workspace: Workspace, calibrated: list[QuantLayer], batches: list[Inputs]) -> None:  # noqa: B027
        """Runs once every layer is packed. `calibrated` lists those that `calibrate_block` packed."""


def make_driver(model: PreTrainedModel, config: QuantConfig, plan: LayerPlan) -> Driver | None:
    """Returns the driver of `config.method`, or None if that method needs no data."""
    name = METHODS[config.method].driver
    return None if name is None else resolve_name(f"{__name__}.{name}")(model, config, plan)
