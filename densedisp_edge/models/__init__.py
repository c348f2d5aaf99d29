"""Shipped models, one directory each."""

DEFAULT_MODEL = "balanced"
