"""Graphs, types, symbolic sizes and traced tensors."""
