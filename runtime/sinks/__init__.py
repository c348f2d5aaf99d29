"""Consumers of results: files and the live page. `base` has the interface, `registry` the table."""
