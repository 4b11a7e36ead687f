"""A key-value cache that is not copied on each step, and that can hold its rows in 8 or 4 bits.

It is transformers' own `DynamicCache`, whose layers are given a subclass. docs/cache.md describes when that happens.
"""
