import mmap

import pytest
import torch

from hf_quant_plugin.kernels import huge_pages


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="Linux only")
def test_tensors_never_overlap_and_their_slab_goes_with_the_last(monkeypatch):
    monkeypatch.setattr(huge_pages, "_SLAB", 1 << 18)
    monkeypatch.setattr(huge_pages, "_latest", None)
    tensors = [huge_pages.empty_words((rows, 1001)).fill_(rows) for rows in (1, 17, 20, 300, 40, 18)]
    assert all(torch.all(tensor == len(tensor)) and tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert huge_pages._latest() is not None
    tensors.clear()
    assert huge_pages._latest() is None
