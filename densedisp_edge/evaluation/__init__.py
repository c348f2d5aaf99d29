"""Error metrics on datasets, and the SGBM baseline."""
