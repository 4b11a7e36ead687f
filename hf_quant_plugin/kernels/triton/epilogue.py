"""What is done to finished sums, in fp32."""

# Triton reads annotations as the types of a kernel's arguments, so only constants have one.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def with_gain_and_bias(sums, layer, output, READING: tl.constexpr):
    sums *= layer.gain
    if READING.has_bias:
        sums += tl.load(layer.bias + output, output < layer.height, other=0).to(tl.float32)
    return sums


@triton.jit
def gated(gate, up, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        slope = gate
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        slope = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    return gate * tl.sigmoid(slope) * up
