import numpy as np
import pytest

from lightning_sampling.adaptive.curve import Span, extend_curve, fit
from lightning_sampling.adaptive.policy import Policy


def curve_of(loss, spans):
    curve = []
    for begin in range(1000, 1000 + 100 * spans, 100):
        curve = extend_curve(curve, Span(begin, begin + 100, loss(begin + 50), 1))
    return curve


def test_a_long_noisy_curve_stays_small_and_gives_its_law():
    noise = np.random.default_rng(0)
    curve = curve_of(lambda n: 0.5 + 20 * n**-0.3 + noise.normal(0, 0.02), 3000)
    assert len(curve) == 128 and sum(span.weight for span in curve) == 3000
    assert [span.begin for span in curve[1:]] == [span.end for span in curve[:-1]]
    assert fit(curve) == pytest.approx((0.5, 20, 0.3), rel=0.1)
    assert fit(curve).fall(300_000) == pytest.approx(0.3 * 20 * 300_000**-1.3, rel=0.05)


@pytest.mark.parametrize("loss", [lambda n: 0, lambda n: 3 + 1e-12 / n, lambda n: n / 1000])
def test_a_loss_that_is_flat_or_rises_has_no_fall(loss):
    assert fit(curve_of(loss, 9)).fall(2000) == 0


def test_updates_at_every_step_follow_the_published_formulas():
    names, rng = list("abcd"), np.random.default_rng(0)
    prior = mean = recent = shares = np.array([0.1, 0.2, 0.3, 0.4])
    policy, weights = Policy({}), dict(zip(names, 50 * prior, strict=True))
    for update in range(1, 30):
        falls = rng.random(4) ** 6
        recent = 0.9 * recent + 0.1 * shares
        rho = prior * np.sqrt(recent) * falls
        rho = np.maximum(rho / rho.sum(), 0.01)
        rho /= rho.sum()
        named = (dict(zip(names, numbers, strict=True)) for numbers in (shares, falls))
        policy = policy.update(weights, *named, steps=1)
        shares, mean = 0.1 * rho + 0.9 * mean, mean + (rho - mean) / (update + 1)
        weights = policy.weights
        assert list(weights.values()) == pytest.approx(50 * shares)


def settled(weights, falls):
    policy = Policy({})
    for _ in range(200):
        shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        policy = policy.update(weights, shares, falls, steps=100)
        weights = policy.weights
    return weights


def test_the_floors_of_many_sources_leave_most_of_the_mixture_to_give():
    names = list(map(str, range(200)))
    weights = settled(dict.fromkeys(names, 1), dict.fromkeys(names, 0) | {"7": 1})
    assert weights.pop("7") > 0.9 * 200 and min(weights.values()) > 0.09


def test_without_evidence_a_source_keeps_its_weight():
    given = {"a": 1, "b": 3, "c": 2}
    assert settled(given, dict.fromkeys(given, 0)) == pytest.approx(given)
    assert settled(given, {"a": 1, "b": 1})["c"] == pytest.approx(2)
