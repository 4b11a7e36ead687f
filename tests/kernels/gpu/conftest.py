import pytest
import torch

from hf_quant_plugin.kernels.triton import backend as gpu
from hf_quant_plugin.kernels.triton import loading


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where to put tensors so that they meet the Triton kernels."""
    pytest.importorskip("triton")
    monkeypatch.setattr(loading, "failures", {})
    monkeypatch.setattr(gpu, "_launches", {})
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip("needs a GPU" if request.param == "cuda" else "the interpreter is off where there is a GPU")
    if request.param == "cuda":
        return "cuda"
    from support import interpreter

    interpreter.install(monkeypatch)
    return "cpu"


@pytest.fixture
def launches(device, monkeypatch):
    """The names of the kernels launched, checks aside. The test fails if none was, or if any fell back."""
    from hf_quant_plugin.kernels.triton import check
    from hf_quant_plugin.kernels.triton.binary import Binary

    names, launch, checked, ran = [], Binary.__call__, check.check_variant, []

    def recorded(binary, *arguments):
        names.append(binary.kernel.__name__.removesuffix("_kernel"))
        ran.append(True)
        launch(binary, *arguments)

    def unrecorded(*arguments):
        count, kernel = len(names), checked(*arguments)
        del names[count:]
        return kernel

    monkeypatch.setattr(Binary, "__call__", recorded)
    monkeypatch.setattr(check, "check_variant", unrecorded)
    yield names
    assert not loading.failures
    assert ran, "no kernel ran"
