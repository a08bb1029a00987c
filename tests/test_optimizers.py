import itertools
import pickle

import pytest
import torch

from distill.optimizers import shaping
from distill.optimizers.adaptive_es import AdaptiveES
from distill.optimizers.calibration import calibrate
from distill.optimizers.cem import CEM
from distill.optimizers.es import AntitheticES
from distill.optimizers.nes import NES
from distill.optimizers.optimizer import generations

OPTIMISERS = {
    "es": AntitheticES(16, 0.1, 0.2),
    "es momentum": AntitheticES(16, 0.1, 0.05, momentum=0.9),
    "es adam": AntitheticES(16, 0.3, 0.2, adam=True, decay=0.97),
    "es ranks": AntitheticES(16, 0.3, 0.3, "ranks", decay=0.97),
    "es best pairs": AntitheticES(32, 0.3, 0.3, "standardised", top_pairs=8, decay=0.97),
    "es adaptive": AdaptiveES(16, 0.3, 1.0),
    "nes": NES(64, 0.3, 0.2, decay=0.97),
    "cem": CEM(64, 0.5, 16, floor=0.05),
}
TARGET = torch.tensor([1.0, -2.0, 0.5, 0.0, 1.5], dtype=torch.float64)
ZERO = torch.zeros_like(TARGET)


def bowl(params):
    return (params - TARGET).square().sum(-1) + 3


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def advance(optimizer, state, generator, count, objective=bowl):
    for _ in range(count):
        candidates = optimizer.ask(state, generator)
        state = optimizer.tell(state, candidates, objective(candidates))
    return state


@pytest.mark.parametrize("optimizer", OPTIMISERS.values(), ids=OPTIMISERS)
class TestContract:
    def test_it_finds_the_minimum(self, optimizer):
        state = advance(optimizer, optimizer.start(ZERO), seeded(), 300)
        assert torch.allclose(state.mean, TARGET, atol=1e-2)

    def test_its_randomness_is_the_generators_alone(self, optimizer):
        before = torch.get_rng_state()
        a, b, c = (optimizer.ask(optimizer.start(ZERO), seeded(seed)) for seed in (1, 1, 2))
        assert a.shape == (optimizer.population, 5)
        assert torch.equal(a, b) and not torch.equal(a, c)
        assert torch.equal(before, torch.get_rng_state())

    def test_a_saved_state_goes_on_identically(self, optimizer):
        state = advance(optimizer, optimizer.start(ZERO), seeded(), 5)
        saved = pickle.dumps(state)
        onward, restored = advance(optimizer, state, seeded(1), 5), pickle.loads(saved)
        assert torch.equal(advance(optimizer, restored, seeded(1), 5).mean, onward.mean)

    @pytest.mark.parametrize("level", [0.1, 0.0, float("nan")])
    def test_equal_losses_mean_no_step(self, optimizer, level):
        def flat(params):
            losses = torch.full((len(params),), level, dtype=torch.float64)
            losses[::3] *= 1 + 2e-16
            return losses

        state = advance(optimizer, optimizer.start(TARGET), seeded(), 3, flat)
        assert torch.equal(state.mean, TARGET)
        assert next(generations(optimizer, flat, TARGET, seeded())).update_ratio == 0

    def test_nan_counts_as_worst(self, optimizer):
        def cliff(params):
            return torch.where(params[:, 0] > 0, torch.nan, 1.0).double()

        state = advance(optimizer, optimizer.start(ZERO), seeded(), 1, cliff)
        assert state.mean.isfinite().all() and state.mean[0] < 0

    def test_it_stays_on_the_device_and_never_reads_a_value(self, optimizer):
        """Meta tensors have no values, so any host synchronisation would raise."""
        state = advance(
            optimizer, optimizer.start(ZERO.to("meta")), seeded(), 2, lambda p: p.sum(1)
        )
        assert state.mean.is_meta


def test_orthogonal_pairs_give_the_exact_gradient_and_report_the_step():
    step = next(generations(AntitheticES(10, 0.1, 0.5), bowl, 2 * TARGET, seeded()))
    assert torch.allclose(step.mean, TARGET, atol=1e-12)
    assert step.update_ratio == pytest.approx(1)


def test_l2_decay_gives_the_ridge_solution():
    optimizer = AntitheticES(10, 0.1, 0.2, l2=2.0)
    assert torch.allclose(advance(optimizer, optimizer.start(ZERO), seeded(), 50).mean, TARGET / 2)


def test_adaptive_noise_follows_a_narrow_valley():
    scales = torch.logspace(0, 6, 5, dtype=torch.float64)
    steps = generations(
        OPTIMISERS["es adaptive"], lambda p: (p - TARGET).square() @ scales, ZERO, seeded()
    )
    assert next(itertools.islice(steps, 250, None)).best_loss < 1e-8


def test_centred_ranks_average_ties_and_put_nan_last():
    ranks = shaping.centred_ranks(torch.tensor([2.0, torch.nan, 1.0, 2.0, 7.0]))
    assert ranks.tolist() == [-0.125, 0.5, -0.5, -0.125, 0.25]


def test_a_cem_update_by_hand():
    optimizer = CEM(3, 1.0, parents=2, floor=0.1)
    candidates = torch.tensor([[5.0], [1.0], [3.0]])
    state = optimizer.tell(
        optimizer.start(torch.zeros(1)), candidates, torch.tensor([9.0, 1.0, 2.0])
    )
    first, second = torch.tensor([3.0, 1.5]).log()
    assert state.mean.item() == pytest.approx((first + 3 * second) / (first + second))
    assert state.sigma.item() ** 2 == pytest.approx((1 + 9) / 2 + 0.1)
    assert state.best.item() == 1


def test_cem_runs_many_searches_at_once():
    targets, optimizer = torch.linspace(-1, 1, 14).view(7, 2), CEM(32, 0.5, 8, floor=0.01)
    start = optimizer.start(torch.zeros(7, 2))
    state = advance(
        optimizer, start, seeded(), 100, lambda c: (c - targets[:, None]).square().sum(-1)
    )
    assert torch.allclose(state.best, targets, atol=5e-3)


@pytest.mark.parametrize("target", [1e-4, 0.05, 0.8])
def test_calibrated_noise_hits_its_target_and_leaves_the_weights(target):
    params, noise, states = (torch.randn(*s, generator=seeded()) for s in ((3,), (20, 3), (50, 3)))
    original = params.clone()

    def act(many):
        return (many @ states.T).tanh()[..., None]

    found = calibrate(act, params, noise, target)
    measured = (act(params + found.sigma * noise) - act(params[None])).abs().mean()
    assert found.reached and measured.item() == pytest.approx(target, rel=0.02)
    assert torch.equal(params, original)
    beyond = calibrate(act, params, noise, 5.0)
    assert not beyond.reached and beyond.distance < 2 and beyond.sigma < 1e4
