"""How far narrow outputs are from the wide ones. Each metric is one record in this table."""

from collections.abc import Callable, Sequence

from narrowcast.analysis.measure.boxes import BOXES
from narrowcast.analysis.measure.default import DEFAULT
from narrowcast.analysis.measure.metric import Metric, Outputs
from narrowcast.analysis.measure.ranking import RANKING
from narrowcast.analysis.measure.spectrum import SPECTRUM
from narrowcast.analysis.measure.vectors import COSINE, KL, L2, users_metric
from narrowcast.errors import ArgumentError
from narrowcast.formats import Format

METRICS = {each.name: each for each in (DEFAULT, L2, BOXES, SPECTRUM, KL, RANKING, COSINE)}
"""Where the outputs suit several, the earliest is suggested."""

MetricLike = str | Callable[..., float] | None


def metric_of(metric: MetricLike) -> Metric:
    if callable(metric):
        return users_metric(metric)
    if metric is None:
        return DEFAULT
    if not isinstance(metric, str) or metric.lower() not in METRICS:
        raise ArgumentError(
            f"expected a function, or one of the metrics {', '.join(METRICS)}; got {metric!r}"
        )
    return METRICS[metric.lower()]


def task_of(wide: Outputs) -> Metric | None:
    return next((metric for metric in METRICS.values() if metric.suits(wide)), None)


def default_tolerance(metric: Metric, formats: Sequence[Format], is_quantized: bool) -> float:
    if metric.tolerance is not None:
        return metric.tolerance
    bits = 0 if is_quantized else min((fmt.mantissa_bits for fmt in formats), default=23)
    return 0.01 if bits >= 10 else 0.05 if bits >= 7 else 0.1
