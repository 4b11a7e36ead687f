"""torch's own products with packed weights, for Apple's and Intel's GPUs, and for NVIDIA's without Triton."""
