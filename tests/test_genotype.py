import json
from pathlib import Path

import pytest

from densedisp_edge.errors import ModelError
from densedisp_edge.genotype import (
    EdgeGenotype,
    HourglassGenes,
    LayerGene,
    MrfGenes,
    PaperGenotype,
    parse_genotype,
    serialize_genotype,
)


def test_edge_genotype_round_trips():
    genotype = EdgeGenotype(color=True, head=HourglassGenes((5, 7), 2, True, 5, 3), mrf=MrfGenes("trwp", 3, 0.5, 16))
    assert parse_genotype(serialize_genotype(genotype)) == genotype


def test_paper_genotype_round_trips():
    nodes = (LayerGene("norm"), LayerGene("same", 3, 32), LayerGene("none"), LayerGene("valid", 37, 64))
    for genotype in (PaperGenotype(nodes), PaperGenotype(nodes, True, MrfGenes("isgmr"))):
        assert parse_genotype(serialize_genotype(genotype)) == genotype


def test_paper_genotype_must_reduce_patch_to_one_pixel():
    with pytest.raises(ModelError, match="over the valid nodes' is 34"):
        PaperGenotype((LayerGene("valid", 35, 64),))


def test_parse_accepts_byte_order_mark():
    assert parse_genotype(serialize_genotype(EdgeGenotype()).encode("utf-8-sig")) == EdgeGenotype()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"channels": 65}, "'channels' is 65; it must be an integer from 1 to 64"),
        ({"channels": 8.0}, "'channels' is 8.0"),
        ({"reaches": [33]}, "'reaches' is 33"),
        ({"mrf": {"method": "isgmr", "iterations": 1, "rho": 0.5}}, "'rho' is 0.5"),
        ({"mrf": {"directions": 6}}, "'directions' is 6"),
        ({"head": {"widths": []}}, "number of widths"),
        ({"colours": True}, "colours"),
        ({"colour": 1}, "'colour' is 1"),
        ({"head": {"widths": [8], "blocks": [1]}}, "'blocks' is"),
        ({"stride": 3}, "'stride' is 3"),
        ({"space": "other"}, "'space' is 'other'"),
    ],
)
def test_parse_names_invalid_gene(overrides, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        parse_genotype(json.dumps(json.loads(serialize_genotype(EdgeGenotype())) | overrides))


@pytest.mark.parametrize("text", ["", "[]", "{}", "null", "[" * 100_000], ids=lambda text: text[:8])
def test_parse_rejects_malformed_text(text):
    with pytest.raises(ModelError, match="malformed"):
        parse_genotype(text)


def test_manual_examples_match_code():
    manual = (Path(__file__).parents[1] / "docs/pipeline.md").read_text()
    default, *examples = (parse_genotype(block.split("```")[0]) for block in manual.split("```json")[1:])
    assert default == EdgeGenotype()
    for genotype in (default, *examples):
        assert f"\n{genotype}\n" in manual
