import torch
from hypothesis import given
from hypothesis import strategies as st
from support.oracle import read_codes

from hf_quant_plugin.tensor.packing import pack, unpack


@given(st.integers(1, 8), st.integers(1, 5), st.integers(1, 140))
def test_codes_form_a_little_endian_bit_stream(bits, rows, count):
    codes = torch.randint(2**bits, (rows, count), dtype=torch.uint8)
    packed = pack(codes, bits)
    assert packed.dtype == torch.int32 and packed.shape == (rows, -(-count * bits // 32))
    assert read_codes(packed, bits, count).tolist() == codes.tolist()
    assert torch.equal(unpack(packed, bits, count), codes)


def test_the_first_code_is_in_the_lowest_bits():
    assert pack(torch.tensor([[1, 2, 3, 4, 5, 6, 7, 0, 9]], dtype=torch.uint8), 4).tolist() == [[0x07654321, 9]]
