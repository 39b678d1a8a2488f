"""Against the published formulas, written out again in NumPy."""

import numpy as np
import pytest
import torch

from seqmill.optim.optimiser import Optimiser, trained_parameters
from seqmill.parallel.group import ProcessGroup
from seqmill.recipe.schema import OptimSection

EPS, DECAY = 1e-6, 0.01


def bertadam(w, m, v, corrections, decay):
    return m / (np.sqrt(v) + EPS) + decay * w


def plain_lamb(w, m, v, corrections, decay):
    u, size = bertadam(w, m, v, corrections, decay), np.linalg.norm(w)
    return u * np.clip(size, 1e-3, 10) / np.linalg.norm(u) if size and u.any() else u


def corrected_lamb(w, m, v, corrections, decay):
    u = m / corrections[0] / np.sqrt(v / corrections[1] + EPS) + decay * w
    return u * np.linalg.norm(w) / np.linalg.norm(u) if w.any() and u.any() else u


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({"name": "bertadam"}, bertadam),
        ({"name": "lamb", "bias_correction": False}, plain_lamb),
        ({"name": "lamb"}, corrected_lamb),
    ],
)
@pytest.mark.parametrize("betas", [{}, {"beta1": 0.5, "beta2": 0.7}])
def test_updates_follow_the_formula(settings, formula, betas):
    beta1, beta2 = betas.get("beta1", 0.9), betas.get("beta2", 0.999)
    rng = np.random.default_rng(0)
    # Norms above, within and below the clamp; a zero bias; and one that gets no gradient.
    scales = {"large": 9, "usual": 0.3, "small": 1e-5, "zero": 0, "idle": 1}
    ws = {
        name: x * rng.normal(size=(4, 5) if x > 0.1 and x != 1 else 5) for name, x in scales.items()
    }
    model = torch.nn.ParameterDict({name: torch.tensor(w) for name, w in ws.items()})
    optimiser = Optimiser(
        model, trained_parameters(model), OptimSection(**settings, **betas), ProcessGroup()
    )
    ms, vs = dict.fromkeys(ws, 0), dict.fromkeys(ws, 0)
    for t, rate in enumerate([0.1, 0.03, 0.2, 0.01], 1):
        corrections = 1 - beta1**t, 1 - beta2**t
        for name, w in ws.items():
            g = rng.normal(size=w.shape) * 0.01 * (name != "idle")
            model[name].grad = torch.tensor(g)
            ms[name] = beta1 * ms[name] + (1 - beta1) * g
            vs[name] = beta2 * vs[name] + (1 - beta2) * g**2
            ws[name] = w - rate * formula(w, ms[name], vs[name], corrections, DECAY * (w.ndim > 1))
        optimiser.step(rate)
        for name, w in ws.items():
            np.testing.assert_allclose(model[name].detach(), w, rtol=1e-10)
