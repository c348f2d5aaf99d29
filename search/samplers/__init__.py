"""Samplers, which propose the next candidate of a search."""
