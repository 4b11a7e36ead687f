"""Starts transformers' server on a model that this package opens."""

import socket
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from transformers import AutoProcessor, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from ...compat import patches
from ...config import QuantConfig
from ...integration.export_format import resolve_options
from ...integration.max_size import fit_size
from ...integration.plan import check_plan, make_plan
from .. import data
from ..adapter import Adapter, open_adapter
from ..flags import LoadFlags
from ..gguf_source import open_source
from ..source import Source
from .requests import validate
from .runner import BatchingRunner


class _Loader(model_manager.ModelLoader):
    """transformers pickles this for the process that runs the model, which thereby imports the package."""

    def __init__(self, name: str, flags: LoadFlags, options: Mapping[str, Any]) -> None:
        super().__init__(trust_remote_code=flags.trust_remote_code)
        self.name, self.flags, self.options = name, flags, options

    def __reduce__(self) -> tuple[object, ...]:
        return _Loader, (self.name, self.flags, self.options)

    @cached_property
    def _adapter(self) -> Adapter | None:
        return open_adapter(self.name, self.flags)

    @cached_property
    def _source(self) -> Source:
        return self._adapter.base if self._adapter else open_source(self.name, self.flags)

    def make_config(self) -> QuantConfig | None:
        """Returns how to quantize the model, or None to load it as it is. Raises if the flags do not fit it."""
        source, options = self._source, {**self.options, **self.flags.run_time_options}
        if not source.skeleton.can_generate():
            raise ValueError(
                f"serve needs a model that generates text; {self.name} is {type(source.skeleton).__name__}."
            )
        if source.format != "dense" and self.options:
            raise ValueError(f"{self.name} is already quantized ({source.format}). Leave out the quantizing flags.")
        if not self.options:
            if source.format == "dense" and options and not self._adapter:
                raise ValueError(f"{self.name} is dense, and these flags are for a quantized model. Add --bits.")
            return None
        if "calibration" in options:
            options["calibration"] = data.calibration(options["calibration"], QuantConfig().calibration_samples).value
        config = fit_size(source.skeleton, resolve_options(QuantConfig(**options)))
        check_plan(source.skeleton, config, make_plan(source.skeleton, config))
        return QuantConfig(**options)

    def load_config(self, model_id: str) -> tuple[PretrainedConfig, GenerationConfig]:
        source = self._source
        if (source.folder / "generation_config.json").exists():
            return source.config, GenerationConfig.from_pretrained(source.folder)
        return source.config, GenerationConfig.from_model_config(source.config)

    def load_processor(self, model_id: str) -> object:
        source = self._source
        if any(source.folder.glob("*processor_config.json")):
            return AutoProcessor.from_pretrained(source.name, **source.hub_options)
        return (self._adapter or source).load_tokenizer()

    def load_model_and_processor(
        self, model_id: str, on_progress: Callable[..., object] | None = None
    ) -> tuple[PreTrainedModel, object]:
        """Runs in the model's own process, just before transformers makes the runner."""
        if patches.check("serve_runner"):
            model_manager.GenerateRunner = BatchingRunner
        model = (self._adapter or self._source).load(self.make_config())
        return model, self.load_processor(model_id)


def run(name: str, host: str, port: int, flags: LoadFlags, options: Mapping[str, Any]) -> None:
    loader = _Loader(name, flags, options)
    loader.make_config()
    family = socket.getaddrinfo(host, port)[0][0]
    try:  # before the model takes its time to load
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(
            f"{host} port {port} cannot be listened on ({error.strerror}). Choose another with --port."
        ) from error

    patches.wrap("serve_requests", validate)

    class Server(Serve):
        def run(self, *args: Any, **kwargs: Any) -> None:
            self.loader = loader
            super().run(*args, **kwargs)

    Server(force_model=name, host=host, port=port)
