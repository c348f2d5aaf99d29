"""Rendering of results as images, tables and HTML pages."""
