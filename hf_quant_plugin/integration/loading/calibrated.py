"""Loads a dense checkpoint with a method that has to run the model."""

from functools import partial

import torch

from ...calibration.run import Calibration
from ...compat.ties import declare_ties
from ...data.media import load_processor
from ...data.tokenizer import load_tokenizer
from ..export_format import check_exportable
from .base import Loading


class CalibratedLoading(Loading):
    """Lets the model load dense, mapped from its files, and packs it afterwards."""

    def _prepare_model(self) -> None:
        self.plan = plan = self._plan_for_dense_checkpoint()
        tokenizer = partial(load_tokenizer, self.config.tokenizer, self.model, **self.request.hub_options)
        processor = partial(load_processor, self.config.tokenizer, self.model, **self.request.hub_options)
        with torch.device("cpu"):  # transformers 5 calls this with the meta device as the default
            self.calibration = Calibration(self.model, self.config, plan.schemes, plan.stacks, tokenizer, processor)
        self.groups = [group for group in plan.schemes if group[0] not in plan.stacks]

    def _finish_packing(self) -> None:
        if self.config.export_template:  # it can be matched only now that the model has its values
            check_exportable(self.model, self.config, self.plan, self.request)
        self.calibration.run()
        self.reasons |= self.calibration.notes
        if self.config.scale_only:
            return
        ties: dict[str, str] = {}
        for owner_name, *others in self.groups:
            owner = self.model.get_submodule(owner_name)
            for name in others:
                if self.model.get_submodule(name).quant is owner.quant:
                    ties |= {f"{name}.{leaf}": f"{owner_name}.{leaf}" for leaf in owner.stored().tensors()}
        declare_ties(self.model, [name for group in self.groups for name in group], ties)
