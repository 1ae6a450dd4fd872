"""The metrics for tasks, each against a formula or a case that is worked out here."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from faulty_models import F32, normal
from onnx_models import model_of, node

import narrowcast as nc


def judged(metric, *samples, **feeds):
    """Each sample is a pair of dicts: the narrow outputs and the wide ones."""

    def narrow(narrow, wide, feeds):
        return narrow

    given = [(*pair, feeds) for pair in samples]
    return nc.verify(narrow, given, reference=lambda narrow, wide, feeds: wide, metric=metric)


def one(metric, narrow, wide, name="y", **feeds):
    return judged(metric, ({name: F32(narrow)}, {name: F32(wide)}), **feeds)


def test_kl_is_the_mean_over_rows():
    wide = 3 * normal(2, 5, 50)
    narrow = wide + normal(2, 5, 50, seed=1) / 10
    p, q = (scipy.special.softmax(x.astype("f8"), -1) for x in (wide, narrow))
    report = one("kl", narrow, wide)
    assert report.error == pytest.approx(scipy.stats.entropy(p, q, axis=-1).mean())
    assert (report.metric, report.tolerance, report.passed) == ("kl", 0.01, True)
    assert report.figures["top-1 agreement"] == np.mean(p.argmax(-1) == q.argmax(-1))
    assert one("kl", q, p).error == pytest.approx(report.error, rel=1e-2)


def test_kl_with_masks():
    wide = np.where(np.arange(8) < 5, normal(3, 8), -np.inf)
    assert one("kl", np.maximum(wide, -65504), wide).error == pytest.approx(0, abs=1e-12)
    assert one("kl", np.where(np.arange(8) < 4, wide, -np.inf), wide).error is None


def test_cosine_is_of_the_worst_pooled_embedding():
    wide, mask = normal(3, 6, 16), np.int64(np.arange(6) < [[6], [2], [4]])
    narrow = wide + normal(3, 6, 16, seed=1) / 20
    narrow[1, 2:] = 99
    a, b = ([x[at, :n].mean(0, "f8") for at, n in enumerate(mask.sum(1))] for x in (narrow, wide))
    expected = max(map(scipy.spatial.distance.cosine, a, b))
    report = one("cosine", narrow, wide, attention_mask=mask)
    assert (report.error, report.tolerance) == (pytest.approx(expected), 0.01)
    assert one("cosine", 2 * wide[0], wide[0]).error == pytest.approx(0, abs=1e-12)
    assert one("cosine", 0 * wide[0], wide[0]).error == 1


def test_ranking_weighs_the_top():
    wide = np.arange(50.0)[::-1]

    def swapped(at):
        return np.r_[wide[:at], wide[at + 1], wide[at], wide[at + 2 :]]

    top, bottom = one("ranking", swapped(0), wide), one("ranking", swapped(48), wide)
    assert top.error == pytest.approx(1.5 / sum(1 / np.arange(1, 51)))
    assert (top.passed, bottom.passed) == (False, True)
    assert top.figures == bottom.figures == {"scores": 50, "tied": 0, "reordered": 2}
    assert one("ranking", np.exp(wide / 9) - 40, wide).error == 0


def test_ranking_counts_new_ties_only():
    assert one("ranking", [3, 2, 2, 1], [3, 2, 2, 1]).error == 0
    report = one("ranking", [[3], [2], [2], [1]], [[3], [2.1], [2], [1]])
    assert (report.passed, report.figures["tied"], report.figures["reordered"]) == (False, 2, 0)


def test_samples_of_one_score_are_ranked_together_and_repaired():
    nodes = [node("Abs", "x", "size"), node("Add", "size offset", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [1, 1])}, weights={"offset": F32(-11)}))
    samples = [{"x": F32([[x]])} for x in (0.01, 0.02, 5, 9, 0.03)]
    report = nc.verify(model, samples, "bf16", metric="ranking")
    assert (report.figures["tied"], report.findings[0].node) == (3, "y")
    assert list(nc.convert(model, samples, "bf16", metric="ranking").kept) == ["y"]
    with pytest.raises(nc.Error, match="expected several scores"):
        nc.verify(model, samples[0], "bf16", metric="ranking")


CORNERS = F32([[10, 10, 110, 110], [200, 50, 300, 250], [0, 0, 5, 5], [7, 7, 9, 9]])
SCORES, LABELS = F32([0.9, 0.8, 0.01, 0.02]), np.array([1, 2, 0, 0])


def as_detr(corners, scores, labels):
    shares = np.full((len(scores), 4), 1e-9)
    shares[np.arange(len(scores)), labels], shares[:, 3] = scores, 1 - scores
    junk = np.log([[1e-9, 1e-9, 1e-9, 1]] * 6)
    boxes = np.hstack([corners[:, :2] + corners[:, 2:], 2 * (corners[:, 2:] - corners[:, :2])])
    boxes = np.vstack([boxes / 640, [[0.5, 0.5, 0.1, 0.1]] * 6])
    return {"logits": F32([np.vstack([np.log(shares), junk])]), "pred_boxes": F32([boxes])}


def as_lists(corners, scores, labels):
    return {"boxes": corners, "labels": labels, "scores": scores}


def as_rows(corners, scores, labels):
    return {"detections": F32(np.column_stack([corners, scores, labels]))}


def as_anchors(corners, scores, labels):
    output = np.zeros((1, 7, 100), F32)
    output[0, :4] = [[320], [320], [8], [8]]
    sizes = corners[:, 2:] - corners[:, :2]
    output[0, :4, : len(scores)] = np.hstack([corners[:, :2] + sizes / 2, sizes]).T
    output[0, 4 + labels, np.arange(len(scores))] = scores
    return {"output0": output}


@pytest.mark.parametrize("layout", [as_detr, as_lists, as_rows, as_anchors])
def test_boxes(layout):
    def error(corners=CORNERS, scores=SCORES, labels=LABELS):
        report = judged("boxes", (layout(corners, scores, labels), layout(CORNERS, SCORES, LABELS)))
        assert report.figures["detections"] == 2
        return report.error

    assert judged(None, (layout(CORNERS, SCORES, LABELS),) * 2).suggested_metric == "boxes"
    assert error(CORNERS[::-1], SCORES[::-1], LABELS[::-1]) == pytest.approx(0, abs=1e-6)
    assert error(CORNERS[:3], SCORES[:3], LABELS[:3]) == pytest.approx(0, abs=1e-6)
    assert error(CORNERS * F32([[1], [1], [9], [3]])) == pytest.approx(0, abs=1e-6)
    assert error(CORNERS + F32([[10, 0, 10, 0], *[[0] * 4] * 3])) == pytest.approx(20 / 110, 1e-4)
    assert error(scores=F32([0.9, 0.7, 0.01, 0.02])) == pytest.approx(0.1, 1e-4)
    assert error(scores=F32([0.9, 0.8, 0.95, 0.02])) > 0.9
    assert error(labels=np.array([1, 1, 0, 0])) >= 0.79


def chirp(phase=0.0, length=22_050):
    time = np.arange(length) / 22_050
    return np.sin(2 * np.pi * (200 + 300 * time) * time + phase) * np.hanning(length)


def test_a_spectrum_ignores_phase_and_timing():
    wide = chirp()
    assert not one(None, chirp(2.0), wide).passed
    assert one(None, chirp(2.0), wide).suggested_metric == "spectrum"
    for narrow in (chirp(2.0), -wide, np.roll(wide, 100), chirp(length=22_306)):
        assert one("spectrum", narrow, wide).passed


@pytest.mark.parametrize(
    "narrow",
    [chirp() / 2, chirp()[::2], chirp()[::-1], chirp() + normal(22_050) / 30, 0 * chirp()],
    ids=["quiet", "fast", "backward", "hiss", "silent"],
)
def test_a_spectrum_hears_the_rest(narrow):
    assert not one("spectrum", narrow, chirp()).passed


def test_the_report_suggests_a_metric_and_gives_its_figures():
    shapes = {"logits": (2, 9), "last_hidden_state": (2, 3, 384), "scores": (5, 1), "y": (3, 4)}
    reports = [one(None, normal(*shape), normal(*shape), name) for name, shape in shapes.items()]
    assert [each.suggested_metric for each in reports] == ["kl", "cosine", "ranking", None]
    assert "mean KL 0, " in str(reports[0])
    assert "use the metric kl" in str(reports[0])


@pytest.mark.parametrize("metric", ["kl", "cosine", "ranking", "boxes", "spectrum"])
def test_a_metric_refuses_outputs_that_it_cannot_read(metric):
    with pytest.raises(nc.Error, match=rf"expected .*{metric}.*; got the outputs output 0 bool\[3"):
        nc.verify(lambda x: x > 0, normal(3), "f16", metric=metric)


def test_an_unknown_metric():
    with pytest.raises(nc.Error, match=r"one of the metrics .*kl.*; got 'bleu'"):
        nc.verify(np.abs, normal(3), "f16", metric="bleu")


def test_a_function_may_take_the_sample():
    def against_labels(narrow, wide, sample):
        return abs(np.asarray(narrow) - sample).max()

    def with_an_option(narrow, wide, scale=7):
        return scale

    report = nc.verify(np.abs, F32([1, -2]), "f16", metric=against_labels, tolerance=9)
    assert (report.error, report.metric) == (4, "against_labels")
    assert nc.verify(np.abs, F32([1, -2]), "f16", metric=with_an_option, tolerance=9).error == 7


def test_the_search_aims_at_the_chosen_metric():
    nodes = [node("Add", "x offset", "shifted"), node("Neg", "shifted", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": (F32, [4, 128])}, weights={"offset": F32(500)}))
    sample = {"x": normal(4, 128)}
    assert nc.convert(model, sample, "bf16", metric="cosine").kept == {}
    assert list(nc.convert(model, sample, "bf16", metric="kl").kept) == ["shifted", "y"]
    assert [x.passed for x in nc.sweep(model, sample, ["bf16", "e8m16"], metric="kl").values()] == [
        False,
        True,
    ]
