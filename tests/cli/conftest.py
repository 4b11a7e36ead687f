import gc
import socket

import pytest
from huggingface_hub import constants, file_download, hf_api
from support.commands import publishable, run
from support.mock_hub import TOKEN, mock_hub


@pytest.fixture(scope="session")
def model(tiny, tmp_path_factory):
    """Its sizes suit every format. Tests must not change it."""
    return publishable(tiny(hidden_size=128, intermediate_size=256), tmp_path_factory.mktemp("source") / "tiny")


@pytest.fixture(scope="session")
def quantized(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized") / "tiny-4bit"
    run("quantize", model, folder, "--method", "rtn", "--eval-windows", 1, "--base-model", "someone/tiny")
    return folder


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path, tmp_path_factory):
    """Every test works in an empty folder, and can reach no host but the mock."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The command tried to reach {host}.")
        return look_up(host, *args, **kwargs)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # it takes longer than a whole job on a tiny model
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    cache = str(tmp_path_factory.mktemp("cache"))
    with mock_hub() as server:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": cache,
            "HF_TOKEN_PATH": f"{cache}/token",
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older releases keep copies there
        monkeypatch.setattr("transformers.utils.hub.TRANSFORMERS_CACHE", cache, raising=False)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it would keep the mock's address
        yield server
