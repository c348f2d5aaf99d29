import pytest

import kernel_checks
from densedisp_edge.genotype import MrfGenes

MRF_GENES = [
    MrfGenes("trwp", 1, 1.0),
    MrfGenes("trwp", 2, 1.0),
    MrfGenes("trwp", 2, 0.5),
    MrfGenes("isgmr", 1),
    MrfGenes("isgmr", 3),
    MrfGenes("isgmr", 2, directions=8),
    MrfGenes("trwp", 3, 0.5, 16),
]


@pytest.mark.parametrize("genes", MRF_GENES, ids=str)
@pytest.mark.parametrize(
    ("channels", "height", "width", "label_count"),
    [(3, 1, 1, 5), (8, 1, 9, 5), (9, 7, 1, 5), (8, 5, 7, 5), (4, 3, 19, 24)],
)
def test_match_values_and_gradients_equal_oracle(genes, channels, height, width, label_count):
    kernel_checks.check_training_match(genes, channels, height, width, label_count, device="cpu")
