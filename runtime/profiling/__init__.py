"""Latency measurement, of a single model or a live stream, and the reports that summarize it."""
