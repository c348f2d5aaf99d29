"""Backends, which execute a model's graph on a CPU or a GPU."""
