import pytest
from support.models import quantize

from hf_quant_plugin.integration import spill


@pytest.mark.parametrize("kind", ["gpt2", "granitemoe"])
def test_a_save_through_a_temporary_file_writes_the_same_bytes(tiny, kind, tmp_path, monkeypatch):
    model, mapped, real = quantize(tiny(kind), bits=3, embedding_bits=6), [], spill.mmap.mmap
    model.save_pretrained(tmp_path / "memory")
    monkeypatch.setattr(spill, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(spill.mmap, "mmap", lambda *args: mapped.append(args) or real(*args))
    model.save_pretrained(tmp_path / "spilled")
    first, second = ({file.name: file.read_bytes() for file in (tmp_path / n).iterdir()} for n in ("memory", "spilled"))
    assert len(mapped) == 1 and first == second
