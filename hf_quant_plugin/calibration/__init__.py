"""Quantizing with data: samples in, the model replayed block by block, packed layers out."""
