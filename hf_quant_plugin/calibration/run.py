"""A whole calibration: checked before the weights load, and run once they have."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..compat.attention import using_portable_attention
from ..config import QuantConfig
from ..methods import METHODS
from ..methods.rewrite import rescale_weight
from ..nn.experts import restore_stacks
from ..nn.layer import QuantLayer
from ..structure.stacks import StackLayout
from ..tensor.scheme import Scheme
from . import experts, ranks
from .block_loop import calibrate_blocks
from .layers import Names
from .limits import choose_limits
from .placement import compute_device
from .preflight import check_calibration
from .remainder import pack_remainder
from .run_settings import describe_run, digest_samples
from .store import Store
from .whole_model import run_whole_model_passes
from .work_dir import WorkDir
from .workspace import Workspace


class Calibration:
    """The constructor takes the arguments of `check_calibration`, and needs no weights. `run` packs the model."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: QuantConfig,
        schemes: Mapping[Names, Scheme],
        stacks: Mapping[str, StackLayout],
        tokenizer: Callable[[], PreTrainedTokenizerBase],
        processor: Callable[[], object] | None = None,
    ) -> None:
        self.model = model
        self.config = config
        self.dtype = model.dtype
        self.preflight = check_calibration(model, config, schemes, stacks, tokenizer, processor)
        self.notes: dict[str, str] = {}  # for `report`: why a layer is not fully calibrated
        job = f"{type(model).__name__} {model.name_or_path} {config.to_dict()} {config.scale_only}"
        self.is_shared_by_ranks = ranks.meet(job)

    def run(self) -> None:
        """Packs the loaded model in place. The caller's random state and autograd modes are left as they were."""
        model, stacks, device = self.model, self.preflight.plan.stacks, compute_device()
        with ranks.working(self.is_shared_by_ranks):
            ranks.check_same(digest_samples(self.preflight.samples), "their calibration data")
            work_dir = self._open_work_dir(device)
            experts.split(model, stacks)
            limits = choose_limits(model, device)
            with (
                torch.random.fork_rng([device] if device.type == "cuda" else []),
                torch.inference_mode(False),
                torch.no_grad(),
                using_portable_attention(model),
                closing(Store(work_dir.path if work_dir else None, limits.stored_bytes)) as store,
            ):
                self._run_stages(Workspace(device, self.dtype, limits, store, work_dir, self.notes))
            ranks.make_equal(model)
        if self.config.scale_only:
            restore_stacks(model)
        else:
            experts.join_packed(model, stacks, self.notes)

    def _run_stages(self, workspace: Workspace) -> None:
        model, config, driver = self.model, self.config, self.preflight.driver
        batches, schemes = run_whole_model_passes(model, config, self.preflight, workspace)
        if workspace.work_dir:  # another machine may write other samples, or choose other bits
            workspace.work_dir.depend_on(f"{digest_samples(batches)} {schemes}")
        layers = {model.get_submodule(name): scheme for name, scheme in schemes.items()}
        gains = calibrate_blocks(driver, layers, batches, workspace) if driver else {}
        calibrated = [layer for layer in layers if isinstance(layer, QuantLayer)]
        if not config.scale_only:
            pack_remainder(model, METHODS[config.method], self.preflight.plan, schemes, workspace)
        if driver:
            driver.finish(workspace, calibrated, batches)
        for layer, gain in gains.items():
            # The model's own rescaling is run-time state. It is kept apart from the weight, so that it is not saved.
            assert isinstance(layer, QuantLayer)
            layer.store(rescale_weight(layer.stored(), 1 / gain))
            layer.quant.gain = gain

    def _open_work_dir(self, device: torch.device) -> WorkDir | None:
        if self.config.work_dir is None:
            return None
        settings = describe_run(self.model, self.config, self.preflight.samples, device)
        return WorkDir(ranks.own_folder(Path(self.config.work_dir)), settings)
