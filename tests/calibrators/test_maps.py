from dataclasses import replace

import numpy as np
import pytest
import torch

from calibserve.calibrators import Approach, Shifted, Softplus, Spline, Temperature, is_more_homogenous, recalibrate
from calibserve.calibrators.fitting.objective import Objective
from calibserve.calibrators.fitting.parameterisations import (
    shift_search,
    softplus_search,
    spline_search,
    temperature_search,
)
from calibserve.calibrators.scores import entropy
from support.data import synthetic

SEEDS = range(5)


def homogenizing_maps(seed, c=1.0):
    random = np.random.default_rng(seed)
    softplus = Softplus(random.uniform(0.01, 3), random.uniform(-5, 12), c)
    spline = Spline(tuple(np.sort(random.uniform(-5, 10, 4))), tuple(c * random.uniform(0.01, 1, 5)))
    return [
        Temperature(c * random.uniform(0.1, 1)),
        softplus,
        spline,
        Shifted(softplus, tuple(0.1 * random.normal(size=8))),
    ]


def logits(seed, passes=1):
    return torch.tensor(6 * np.random.default_rng(seed).normal(size=(200, passes, 8)))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("approach", "passes"), [(1, 1), (2, 1), (3, 1), (3, 6)])
def test_order_is_kept_and_uncertainty_cannot_fall(seed, approach, passes):
    """Propositions 5 and 2, against the identity."""
    z = logits(seed, passes)
    before = recalibrate(z, Temperature(1), Approach(approach))
    for g in homogenizing_maps(seed):
        after = recalibrate(z, g, Approach(approach))
        assert torch.equal(after.probabilities.argsort(), before.probabilities.argsort())
        assert is_more_homogenous(after.probabilities, before.probabilities).all()
        assert (after.scores[:2] >= before.scores[:2] - 1e-12).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_map_no_steeper_than_t_is_more_homogenizing_than_t(seed):
    scaled = recalibrate(logits(seed), Temperature(0.7), Approach.DIRECT).probabilities
    for g in homogenizing_maps(seed, c=0.7):
        assert is_more_homogenous(recalibrate(logits(seed), g, Approach.DIRECT).probabilities, scaled).all()


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_meets_definition_1_is_more_uncertain(seed):
    before, after = torch.tensor(np.random.default_rng(seed).dirichlet(np.ones(3), (2, 2000)))
    meets = is_more_homogenous(after, before)
    assert 100 < meets.sum() < 1900
    assert (entropy(after) >= entropy(before))[meets].all()
    assert (after.amax(1) <= before.amax(1))[meets].all()


def test_the_papers_example_b1():
    p = torch.tensor(
        [[0.01, 0.15, 0.25, 0.59], [0.01, 0.01, 0.4, 0.58], [0.001, 0.2, 0.218, 0.581]], dtype=torch.float64
    )
    assert entropy(p).tolist() == pytest.approx([0.9885, 0.7746, 0.9764], abs=1e-4)
    assert not is_more_homogenous(p[1:], p[:-1]).any()


@pytest.mark.parametrize(
    ("t", "approach", "expected", "nats"),
    [
        (1, 1, (0.333, 0.333, 0.334), 1.0986),
        (0.5, 1, (0.341, 0.341, 0.319), 1.0981),
        (0.5, 2, (0.312, 0.312, 0.376), 1.0947),
    ],
)
def test_the_papers_example_b2_where_sampling_lowers_entropy(t, approach, expected, nats):
    draws = torch.quasirandom.SobolEngine(3, scramble=True, seed=0).draw(2**17, dtype=torch.float64)
    z = torch.special.ndtri(draws) * torch.tensor([1, 1, 3.98]) + torch.tensor([0, 0, -1])
    outcome = recalibrate(z[None], Temperature(t), Approach(approach))
    assert outcome.probabilities[0].tolist() == pytest.approx(expected, abs=1.5e-3)
    assert outcome.scores[0].item() == pytest.approx(nats, abs=2e-4)


def test_softplus_is_the_papers_formula():
    z = torch.linspace(-20, 30, 50, dtype=torch.float64)
    assert torch.allclose(Softplus(0.4, 9, 0.8)(z), -(0.8 / 0.4) * torch.log1p(torch.exp(-0.4 * (z - 9))), atol=1e-6)


def test_t_multiplies():
    assert Temperature(0.5)(torch.tensor([4.0])).item() == 2


def test_softplus_neither_overflows_nor_ties():
    g = Softplus(1, 0, 1)
    assert g(torch.tensor([-90.0, -500.0])).tolist() == pytest.approx([-90, -500])
    for approach in Approach:
        p = recalibrate(torch.tensor([[[40.0, 50.0, 45.0, -300.0]]]), g, approach).probabilities[0]
        assert p[1] > p[2] > p[0] > p[3]


def test_certainty_has_entropy_zero():
    scores = recalibrate(
        torch.tensor([[[200.0, 0.0]], [[2000.0, 0.0]]]), Temperature(1), Approach.EQUIVALENT_LOGIT
    ).scores
    assert scores.flatten().tolist() == pytest.approx([0] * 6, abs=1e-80)


def test_approach_3_survives_probabilities_that_underflow():
    z = torch.tensor([[[2000.0, 0.0], [2000.0, 0.0]]])
    p = recalibrate(z, Temperature(0.001), Approach.EQUIVALENT_LOGIT).probabilities[0]
    assert p.tolist() == pytest.approx(torch.tensor([2.0, 0.0]).softmax(0).tolist())


@pytest.mark.parametrize("approach", Approach)
def test_only_ts_and_approach_3_are_shift_invariant(approach):
    def is_invariant(g):
        z = logits(0, passes=4)
        return torch.allclose(
            recalibrate(z, g, approach).probabilities, recalibrate(z.log_softmax(-1), g, approach).probabilities
        )

    assert is_invariant(Temperature(0.6))
    assert is_invariant(Softplus(0.5, 5, 0.6)) == (approach == 3)


def test_mutual_information_is_of_recalibrated_passes_except_under_approach_3():
    z = logits(0, passes=4)

    def information(passes):
        return entropy(passes.softmax(-1).mean(1)) - entropy(passes.softmax(-1)).mean(1)

    expected = {1: information(z / 2), 2: information(z - z.mean(1, keepdim=True) / 2), 3: information(z)}
    for approach in Approach:
        assert torch.allclose(recalibrate(z, Temperature(0.5), approach).scores[2], expected[approach])


@pytest.mark.parametrize("seed", SEEDS)
def test_slopes_match_finite_differences(seed):
    z = logits(seed)
    for g in homogenizing_maps(seed)[:3]:
        assert torch.allclose(g.slope(z), (g(z + 1e-7) - g(z - 1e-7)) / 2e-7, atol=1e-5)


@pytest.mark.parametrize("approach", Approach)
@pytest.mark.parametrize("passes", [1, 4])
@pytest.mark.parametrize("kind", ["ts", "fixed c", "free c", "spline", "shift"])
def test_the_objective_is_what_is_served_and_its_gradient_is_right(kind, passes, approach):
    z, labels = map(torch.tensor, synthetic(200, passes))
    z = z.double()
    free = softplus_search(0.6, 2, None, Softplus(0.4, 5, 0.7))
    spline = spline_search(0.6, z[:, 0].amax(1))
    search = {
        "ts": temperature_search(0.5),
        "fixed c": softplus_search(0.6, 2, 0.6, Softplus(0.4, 5, 0.6)),
        "free c": free,
        "spline": replace(spline, start=0.8 * spline.start),
        "shift": shift_search(free, 0.6, z),
    }[kind]
    point = search.start + 0.05 * np.random.default_rng(0).normal(size=len(search.start))

    def served_nll(at):
        return -recalibrate(z, search.build(at), approach).probabilities[range(200), labels].log().mean().item()

    value, gradients = Objective(z, labels, approach)(search.build(point))
    differences = [(served_nll(point + step) - served_nll(point - step)) / 2e-6 for step in 1e-6 * np.eye(len(point))]
    assert value == pytest.approx(served_nll(point), abs=1e-10)
    assert gradients.mean(0) @ search.jacobian(point) == pytest.approx(differences, abs=1e-6)
