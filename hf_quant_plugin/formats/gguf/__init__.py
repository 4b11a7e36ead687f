"""Reads llama.cpp's GGUF files. `header` and `block_types` import no torch, so that `inspect` answers at once."""
