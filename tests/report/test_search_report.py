import csv
import io
import re

import pytest

from densedisp_edge.genotype import EdgeGenotype
from densedisp_edge.report.search_charts import fit_latency_to_flops
from densedisp_edge.report.search_report import find_pareto_front, render_csv, render_html
from densedisp_edge.search.candidates import Candidate, Measurement
from densedisp_edge.search.config import SearchConfig

MARKUP = "=1+<script>alert(1)</script>"
POINTS = [(10, 5, 1), (9, 9, 3), (11, 7, 2), (12, 6, 0.5), (None, 21, 9)]  # bad percent, milliseconds, GFLOP


def create_trials(points=POINTS):
    """Return one trial for each point, and a failed trial."""
    measurements = [
        Measurement(bad, ms, ms, int(gflop * 1e9), 1, operation_mix={"1x1": 1}) for bad, ms, gflop in points
    ]
    return [
        Candidate(number, number, EdgeGenotype(), measurement, 1, error_message=MARKUP).to_dict()
        | {"pareto": number == 1, "export": MARKUP}
        for number, measurement in enumerate([*measurements, None], 1)
    ]


@pytest.fixture
def summary():
    settings = SearchConfig.from_options(max_latency_ms=15, device_kind=MARKUP).to_dict()
    return {"device": MARKUP, "settings": settings, "pick": create_trials()[1], "trials": create_trials()}


def test_pareto_front_uses_three_objectives():
    assert find_pareto_front(create_trials()) == {1, 2, 4}


def test_latency_fit_recovers_a_line():
    fit = fit_latency_to_flops(create_trials([(1, 3 + 2 * gflop, gflop) for gflop in (1, 2, 4)])[:-1])
    assert (fit.slope, fit.intercept, fit.r_squared) == pytest.approx((2, 3, 1))


def test_html_is_self_contained_and_escaped(summary):
    page = render_html(summary, "FLOPs")
    assert page.count("<svg") == 4
    assert "Best trial: 2" in page
    assert "<script" not in page
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href|src)="([^"]*)', page))


def test_csv_has_a_row_per_trial_and_escapes_formulas(summary):
    rows = list(csv.DictReader(io.StringIO(render_csv(summary))))
    assert [row["bad_percent"] for row in rows] == ["10", "9", "11", "12", "", ""]
    assert rows[-1]["fault"] == f"'{MARKUP}"
