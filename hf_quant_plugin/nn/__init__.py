"""Layers that hold a packed weight and still behave as the dense ones that they were."""
