"""The estimates and the search that choose what to try."""

import pytest
from faulty_models import layers, normal

import narrowcast as nc
from narrowcast.analysis.metrics import sample_error
from narrowcast.analysis.repair.ranking import ranked
from narrowcast.analysis.repair.search import Candidates, fewest
from narrowcast.analysis.repair.sensitivity import Rounding, roundings
from narrowcast.analysis.subject import Subject
from narrowcast.formats import BFLOAT16, as_format
from narrowcast.passes.assign import Narrowing


@pytest.mark.parametrize("operands", [None, as_format("e4m3fn")])
@pytest.mark.parametrize("kept", [(), (0, 1, 2), (1, 2, 3, 4, 5), (0, 1, 2, 3, 4)])
def test_the_estimate_is_near_the_measured_error(kept, operands):
    model, sample = nc.onnx.load(layers()), {"x0": normal(16, 32)}
    found = roundings(Subject(model), sample, Narrowing(BFLOAT16, operands=operands))
    estimate = sum(each.cost for each in found if not each.operations <= set(kept)) ** 0.5
    narrow = model.narrowed(Narrowing(BFLOAT16, operands=operands, kept_ids=frozenset(kept)))
    assert estimate == pytest.approx(sample_error(narrow(sample), model(sample), None), rel=0.4)


def test_a_neighbour_that_cannot_be_wide_makes_an_operation_worthless():
    found = [
        Rounding(frozenset(ids), cost) for ids, cost in [((0, 9), 100), ((1, 2), 5), ((3,), 1)]
    ]
    assert ranked(dict.fromkeys(range(4), 1), set(), found)[2:] == [3, 0]
    assert ranked(dict.fromkeys(range(4), 1), {9}, found)[0] == 0


def test_the_search_needs_no_good_estimates():
    needed, trials = {3, 150, 151}, set()

    def passes(kept):
        trials.add(frozenset(kept))
        return needed <= kept

    candidates = Candidates(set(), dict.fromkeys(range(200), 1), {200: 1}, list)
    assert fewest(set(), candidates, passes) == needed
    assert len(trials) < 50
