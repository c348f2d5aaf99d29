"""The table of search spaces."""

from densedisp_edge.search.spaces import base, edge, paper

# Keyed by `--space`, which is also `genotype.space` and the key of the space's row in `TRAINING_RECIPES`.
SPACES: dict[str, type[base.SearchSpace]] = {"edge": edge.EdgeSpace, "paper": paper.PaperSpace}
DEFAULT_SPACE = "edge"
