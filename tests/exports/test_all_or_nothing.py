"""An export is whole or absent, whatever stops it."""

import errno
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors import SafetensorError
from support.faults import describe_tree, states_after_a_kill, visible_files
from support.models import quantize, save_tiny

from hf_quant_plugin import export
from hf_quant_plugin.exports import exporting, writing
from hf_quant_plugin.formats import exporters

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
new_or_empty = pytest.mark.parametrize("exists", [False, True])


@pytest.fixture(scope="module")
def model(tiny):
    return quantize(tiny(**SIZES), method="rtn", group_size=32, fuse=False)


@contextmanager
def files_limited_to(size):
    """The system then refuses a longer write, as it does on a full disk."""
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@new_or_empty
def test_a_kill_leaves_all_or_nothing_and_a_retry_works(exists, model, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 20_000)
    (root := tmp_path / "root").mkdir()
    if exists:
        (root / "out").mkdir()
    states = states_after_a_kill(lambda: export(model, root / "out", "gptq"), root, tmp_path / "states")
    whole = visible_files(root / "out")
    assert "model.safetensors.index.json" in whole
    assert all(visible_files(state / "out") in ({}, whole) for state in states)
    unfinished = [state for state in states if not visible_files(state / "out")]
    assert len(unfinished) > 5
    for state in (unfinished[len(unfinished) // 2], unfinished[-1]):
        export(model, state / "out", "gptq")
        assert describe_tree(state) == describe_tree(root)


@new_or_empty
def test_a_full_disk_leaves_nothing(exists, model, tmp_path):
    with pytest.raises((OSError, SafetensorError), match="File too large"), files_limited_to(20_000):
        export(model, tmp_path if exists else tmp_path / "a" / "b", "compressed-tensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_full_disk_leaves_no_onnx_graph(model, tmp_path):
    with pytest.raises(OSError), files_limited_to(20_000):
        export(model, tmp_path / "out", "onnx")
    assert not list(tmp_path.iterdir())


def test_the_onnx_copy_of_a_large_tensor_takes_its_disk_space_before_it_is_mapped(tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    from hf_quant_plugin.exports.onnx import export_copy

    def map_if_written(file, *arguments, **options):
        assert file.tell() == 4 * table.numel()  # a write through a map cannot report a full disk
        return memmap(file, *arguments, **options)

    table, memmap = torch.randn(100, 70).bfloat16(), export_copy.np.memmap
    monkeypatch.setattr(export_copy, "_MAPPED_ELEMENTS", 3000)
    monkeypatch.setattr(export_copy.np, "memmap", map_if_written)
    assert torch.equal(export_copy._to_fp32(table, tmp_path), table.float())
    with pytest.raises(OSError) as caught, files_limited_to(20_000):
        export_copy._to_fp32(table, tmp_path)
    assert caught.value.errno == errno.EFBIG


@new_or_empty
def test_of_two_exports_to_one_folder_the_first_to_finish_stays(exists, model, tmp_path, monkeypatch):
    out, first = tmp_path if exists else tmp_path / "out", {}

    def let_another_finish(*_):
        monkeypatch.undo()
        export(model, out, "awq")
        first.update(visible_files(out))

    monkeypatch.setattr(exporting, "_add_processor_files", let_another_finish)
    with pytest.raises(FileExistsError, match="gained files"):
        export(model, out, "gptq")
    assert describe_tree(out) == first and len(describe_tree(tmp_path)) == len(first) + (not exists)


def test_nothing_is_overwritten_least_of_all_the_source(tmp_path):
    source = save_tiny("llama", tmp_path / "source", **SIZES)
    (tmp_path / "link").symlink_to(source)
    model, before = quantize(source, method="rtn", group_size=32, fuse=False), describe_tree(tmp_path)
    for format in exporters():
        for path in (source, source / "config.json", tmp_path / "link", tmp_path):
            with pytest.raises(FileExistsError, match="not an empty folder"):
                export(model, path, format)
    assert describe_tree(tmp_path) == before
