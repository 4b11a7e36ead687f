"""The quantized weight, its codebooks and its bit stream."""
