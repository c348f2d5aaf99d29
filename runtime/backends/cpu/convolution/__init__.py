"""Convolutions on a CPU with line buffering: layers advance row by row together, so most tensors stay in the cache."""
