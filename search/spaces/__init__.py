"""Search spaces. To add one, subclass `base.SearchSpace` in a new module and add a row to `registry.SPACES`."""
