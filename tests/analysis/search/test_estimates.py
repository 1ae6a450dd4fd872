"""The estimates and the search that choose what to try."""

import pytest
from faulty_models import layers, normal

import narrowcast as nc
from narrowcast.analysis.cluster.workers import silent
from narrowcast.analysis.search.fewest import Search
from narrowcast.analysis.search.ranking import ranked
from narrowcast.analysis.search.sensitivity import RoundingCost
from narrowcast.analysis.verdict.examination import Examination, comparison_of, workbench
from narrowcast.api.program import program_of
from narrowcast.formats import BFLOAT16, as_format
from narrowcast.transforms.precision.narrowing import Narrowing


@pytest.mark.parametrize("operands", [None, as_format("e4m3fn")])
@pytest.mark.parametrize("kept", [(), (0, 1, 2), (1, 2, 3, 4, 5), (0, 1, 2, 3, 4)])
def test_the_estimate_is_near_the_measured_error(kept, operands):
    model, sample = nc.onnx.load(layers()), {"x0": normal(16, 32)}
    comparison = comparison_of(
        program_of(model), Narrowing(BFLOAT16, operands=operands), "l2", None, None
    )
    with workbench(comparison, sample, None, silent) as (samples, map_):
        found = Examination(comparison, samples, 1, map_, silent).experiments([0]).roundings
    estimate = sum(each.cost for each in found if not each.operations <= set(kept)) ** 0.5
    names = [model.source.body.nodes[at].source.name for at in kept]
    measured = nc.verify(model, sample, "bf16", metric="l2", keep=names, operands=operands).error
    assert estimate == pytest.approx(measured, rel=0.4)


def test_a_neighbour_that_cannot_be_wide_makes_an_operation_worthless():
    found = [
        RoundingCost(frozenset(ids), cost) for ids, cost in [((0, 9), 100), ((1, 2), 5), ((3,), 1)]
    ]
    assert ranked(dict.fromkeys(range(4), 1), set(), found)[2:] == [3, 0]
    assert ranked(dict.fromkeys(range(4), 1), {9}, found)[0] == 0


def searched(error, target, estimates, can_refine=True, **options):
    trials = set()

    def trial(kept):
        trials.add(frozenset(kept))
        return error(kept)

    search = Search(trial, target, lambda: can_refine, lambda: estimates, **options)
    return search.fewest(set(), set(), dict.fromkeys(range(200), 1), {200: 1}), len(trials)


def test_the_search_needs_no_good_estimates():
    needed = {3, 150, 151}
    kept, trials = searched(lambda kept: float(not needed <= kept), 0.5, [])
    assert kept == needed
    assert trials < 50


@pytest.mark.parametrize(
    ("miss", "takes_chances", "needs_product"),
    [(0.9, True, False), (1.1, True, True), (0.9, False, True)],
)
def test_a_near_miss_need_not_cost_a_product(miss, takes_chances, needs_product):
    def error(kept):
        return 0 if 200 in kept or len(kept) == 150 else miss

    assert (200 in searched(error, 0.5, [], takes_chances=takes_chances)[0]) == needs_product


def test_good_estimates_make_a_search_of_few_trials():
    costs = [1e-4 * 0.97**at for at in range(200)]

    def error(kept):
        return sum(cost for at, cost in enumerate(costs) if at not in kept) ** 0.5

    estimates = [RoundingCost(frozenset([at]), 7 * cost) for at, cost in enumerate(costs)]
    kept, trials = searched(error, 0.02, estimates, can_refine=False)
    assert error(kept) <= 0.02 < error(set(range(len(kept) - 4)))
    assert trials == 2
