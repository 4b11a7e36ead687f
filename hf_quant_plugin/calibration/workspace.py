"""What every stage of a running calibration shares."""

from dataclasses import dataclass

import torch

from .limits import Limits
from .store import Store
from .work_dir import WorkDir


@dataclass(frozen=True)
class Workspace:
    device: torch.device  # where blocks are computed, in fp32
    dtype: torch.dtype  # the model's own
    limits: Limits
    store: Store  # holds activations
    work_dir: WorkDir | None
    notes: dict[str, str]  # for `report`: why a layer is not fully calibrated, by the layer's name
