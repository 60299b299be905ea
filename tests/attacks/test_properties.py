"""What holds for every norm and goal, on drawn cases."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flashover import randomness
from flashover.goals import Classification
from flashover.threats import L1, L2, Domain, Linf, Space

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
norms, seeds, features = st.sampled_from([Linf(), L2(), L1()]), st.integers(0, 2**31), st.integers(1, 300)
ORDERS = {"linf": (torch.inf, 1), "l2": (2, 2), "l1": (1, torch.inf)}


def drawn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@quick
@given(norms, seeds, features, st.floats(1e-3, 5), st.booleans())
def test_a_projection_is_feasible_and_idempotent(norm, seed, count, eps, by_feature):
    low, width, share, step = drawn(seed, 4, 5, count)
    low, width = (
        (low[0], width[0].relu() + (torch.arange(count) == 0)) if by_feature else (low[0, 0], 0.1 + width[0, 0].abs())
    )
    space = Space(norm, eps, Domain(low, low + width))
    clean = space.domain.at(share.sigmoid())
    once = space.project(clean + step, clean)
    assert space.holds(once, clean).all()
    assert torch.allclose(space.project(once, clean), once, atol=1e-5)
    assert torch.equal(once[:, (width == 0).expand(count)], clean[:, (width == 0).expand(count)])


@quick
@given(norms, seeds, features)
def test_the_steepest_step_has_size_one_and_gains_the_dual_norm(norm, seed, count):
    gradient, (order, dual) = drawn(seed, 5, count), ORDERS[norm.name]
    step = norm.steepest(gradient)
    assert torch.allclose(step.norm(order, dim=1), torch.ones(5))
    assert torch.allclose((step * gradient).sum(1), gradient.norm(dual, dim=1), rtol=1e-4)
    assert torch.allclose(norm.dual_size(gradient)[:, 0], gradient.norm(dual, dim=1), rtol=1e-4)
    assert (
        norm.random_point(randomness.sample_keys(seed, torch.arange(5)), count).norm(order, dim=1) <= 1 + 1e-5
    ).all()


@quick
@given(st.sampled_from([Linf(), L2()]), seeds, st.floats(0.02, 0.3))
def test_snapping_stays_on_the_grid_and_uses_most_of_the_budget(norm, seed, eps):
    space, (start, step) = Space(norm, eps, Domain(-1.0, 2.0, 256)), drawn(seed, 2, 20, 30)
    clean = space.domain.round(start)
    snapped = space.snap(space.project(clean + step, clean), clean)
    assert space.holds(snapped, clean).all()
    assert space.distance(snapped, clean).min() > eps / 3


@quick
@given(seeds, st.integers(2, 12), st.booleans())
def test_a_margins_sign_is_the_verdict(seed, classes, targeted):
    logits, goal = drawn(seed, 20, classes), Classification(targeted)
    anchor = drawn(seed + 1, 20, classes).argmax(1, keepdim=True)
    met = (logits.argmax(1, keepdim=True) == anchor) == targeted
    assert torch.equal(goal.margin(logits, anchor) > 0, met)
    assert torch.equal(goal.met(logits, anchor), met)
    by_rival = [goal.toward(logits, anchor, rival[:, None]) for rival in goal.rivals(logits, anchor, 99).T]
    assert torch.equal(torch.stack(by_rival).amax(0), goal.margin(logits, anchor))
