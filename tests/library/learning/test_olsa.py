"""OLSA's mathematics, and its training loop on awkward sites."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import softmax
from torch import nn

from fedshift.errors import DivergedError
from fedshift.learning.batches import TrainingSet
from fedshift.learning.olsa import (
    OlsaSettings,
    class_weights,
    debiased_risk,
    fit_olsa,
    gamma_loss,
    keep_absent_classes,
    objective,
)
from fedshift.models.builders import build_model

SETTINGS = OlsaSettings(steps=5, lr=0.01, gamma=1.0, lam=1.0, beta=0.1, batch_size=64)


def simplex(rng, *shape):
    return torch.from_numpy(rng.dirichlet(np.ones(shape[-1]), shape[:-1]))


def test_gamma_loss_by_hand():
    log_probs = torch.tensor([0.25, 1.0]).log()
    assert gamma_loss(log_probs, 2).tolist() == pytest.approx([1, 0])  # 2(1 − √h)
    assert gamma_loss(log_probs, 0.5).tolist() == pytest.approx([3, 0])  # 1/h − 1


@pytest.mark.parametrize("side", [-1, 1])
def test_gamma_loss_tends_to_cross_entropy(side):
    logits = torch.from_numpy(np.random.default_rng(0).normal(size=(20, 4)))
    expected = nn.functional.cross_entropy(logits, torch.zeros(20).long(), reduction="none")
    for gap in (1e-2, 1e-4, 1e-8, 0):
        losses = gamma_loss(logits.log_softmax(1), 1 + side * gap)[:, 0]
        assert (losses - expected).abs().max() <= 20 * gap + 1e-14


@pytest.mark.parametrize("gamma", [0.8, 1, 2])
def test_expected_gamma_loss_is_least_at_the_posterior_to_the_power_gamma(gamma):
    posterior = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64)
    logits = (gamma * posterior.log()).requires_grad_()
    (posterior * gamma_loss(logits.log_softmax(0), gamma)).sum().backward()
    assert logits.grad.abs().max() < 1e-12


@pytest.mark.parametrize("gamma", [0.01, 0.5, 0.8, 0.9])
def test_gamma_below_one_stays_finite_on_confident_mistakes(gamma):
    logits = torch.tensor([[1e4, -1e4], [0.0, 0.1]], requires_grad=True)
    losses = gamma_loss(logits.log_softmax(1), gamma)
    losses.sum().backward()
    assert losses.isfinite().all() and logits.grad.isfinite().all()


@pytest.mark.parametrize("lam", [0, 0.1, 1, 10])
@pytest.mark.parametrize("seed", range(3))
def test_weights_are_feasible_and_solve_the_lower_level(lam, seed):
    rng = np.random.default_rng(seed)
    probs, prior, pull = simplex(rng, 7, 4), simplex(rng, 4) / 2 + 1 / 8, simplex(rng, 4)
    weights = class_weights(probs, prior, pull, lam).numpy()
    p, seen, wanted = prior.numpy(), (probs.mean(0) / prior).numpy(), (pull / prior).numpy()
    solved = minimize(
        lambda w: ((w - seen) ** 2).sum() + lam * ((w - wanted) ** 2).sum(),  # equation 12
        np.ones(4),
        bounds=[(0, None)] * 4,
        constraints={"type": "eq", "fun": lambda w: w @ p - 1},
        tol=1e-12,
    )
    assert weights.min() >= 0
    assert weights @ p == pytest.approx(1)
    assert weights == pytest.approx(solved.x, abs=1e-5)


def test_adm_os_by_hand():
    source = torch.zeros(1, 2, requires_grad=True)
    target = torch.tensor([[0.8, 0.2]]).log().requires_grad_()
    even = torch.tensor([0.5, 0.5])
    loss = objective(
        source, target, source_y=torch.tensor([0]), source_probs=even[None], source_prior=even,
        pull=even, settings=replace(SETTINGS, lam=0, adm=True),
    )  # fmt: skip
    loss.backward()
    # The weight of class 0 is 0.8 / 0.5, and the target's logits get only the entropy's gradient.
    entropy = -0.8 * np.log(0.8) - 0.2 * np.log(0.2)
    assert loss.item() == pytest.approx(1.6 * np.log(2) + 0.1 * entropy)
    assert source.grad[0].tolist() == pytest.approx([-0.8, 0.8])
    assert target.grad[0, 0].item() == pytest.approx(-0.08 * (np.log(0.8) + entropy), abs=1e-6)


def plain_objective(logits, y, s, p, u, settings, weights=None):
    """Equation 14 as printed, in NumPy. The first len(y) rows are the source's."""
    h, gamma = softmax(logits, 1), settings.gamma
    loss = -np.log(h) if gamma == 1 else gamma / (gamma - 1) * (1 - h ** (1 - 1 / gamma))
    source, target = range(len(y)), range(len(y), len(h))
    w = (h[target].mean(0) + settings.lam * u) / ((1 + settings.lam) * p)
    w = w if weights is None else weights
    labelled = np.mean([w[y[i]] * loss[i, y[i]] for i in source])
    on_target = np.mean([h[j] @ loss[j] for j in target])
    on_source = np.mean([(w * s[i]) @ loss[i] for i in source])
    return labelled + settings.beta * (on_target - on_source), w


@pytest.mark.parametrize("gamma", [0.8, 1, 2])
@pytest.mark.parametrize("lam", [0, 1])
def test_gradient_matches_finite_differences_through_the_weights(gamma, lam):
    rng = np.random.default_rng(1)
    settings = replace(SETTINGS, gamma=gamma, lam=lam)
    start, y = rng.normal(size=(9, 3)), torch.tensor([0, 0, 1, 2, 0])
    s, p, u = simplex(rng, 5, 3), torch.tensor([0.6, 0.2, 0.2]).double(), simplex(rng, 3)
    logits = torch.tensor(start, requires_grad=True)
    loss = objective(
        logits[:5], logits[5:], source_y=y, source_probs=s, source_prior=p, pull=u,
        settings=settings,
    )  # fmt: skip
    loss.backward()
    fixed = (y.numpy(), s.numpy(), p.numpy(), u.numpy(), settings)

    def differences(weights):
        def value(at):
            return plain_objective(at, *fixed, weights)[0]

        steps = 1e-6 * np.eye(27).reshape(27, 9, 3)
        return np.array([value(start + d) - value(start - d) for d in steps]) / 2e-6

    expected, weights = plain_objective(start, *fixed)
    gradient = logits.grad.numpy().ravel()
    assert loss.item() == pytest.approx(expected)
    assert gradient == pytest.approx(differences(None), abs=1e-7)
    assert np.abs(gradient - differences(weights)).max() > 1e-3  # w held fixed is another gradient


@pytest.mark.parametrize("gamma", [0.8, 1, 2])
def test_theorem_1_the_unlabelled_terms_cancel_at_the_true_weights(gamma):
    # Rows in exactly the proportions of P(x, y), so that a mean is an expectation.
    given_class = np.array([[5, 3, 1, 1], [1, 2, 6, 1], [2, 1, 1, 6]]).T
    source_counts, target_counts = given_class * [7, 2, 1], given_class * [1, 3, 6]
    losses = gamma_loss(simplex(np.random.default_rng(2), 4, 3).log(), gamma)

    def population(counts):
        x, y = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), 3)
        return losses[x], torch.tensor(y), torch.tensor(counts / counts.sum(1, keepdims=True))[x]

    source_losses, source_y, source_probs = population(source_counts)
    target_losses, target_y, target_probs = population(target_counts)

    def risk(weights, beta):
        return debiased_risk(
            source_losses=source_losses, source_y=source_y, source_probs=source_probs,
            target_losses=target_losses, target_probs=target_probs,
            weights=torch.tensor(weights, dtype=torch.float64), beta=beta,
        ).item()  # fmt: skip

    target_risk = target_losses[range(len(target_y)), target_y].mean().item()
    for beta in (0, 0.1, 0.9):
        assert risk([1 / 7, 3 / 2, 6], beta) == pytest.approx(target_risk, abs=1e-12)
    assert abs(risk([1, 1, 1], 0.9) - risk([1, 1, 1], 0)) > 1e-3


def adapt(model, source_x, source_y, target_x, settings=SETTINGS, seed=0, pull=None, offset=None):
    with torch.no_grad():
        probs = model.eval()(source_x).softmax(1).numpy()
    classes = probs.shape[1]
    data = TrainingSet.of(source_x.numpy(), np.array(source_y), classes, source_x.device)
    pull = np.ones(classes) if pull is None else pull
    rng = np.random.default_rng(seed)
    fit_olsa(model, data, target_x, probs, pull, settings, rng, offset=offset)
    return model


def line_model(slopes, biases):
    model = nn.Linear(1, len(slopes))
    model.load_state_dict({"weight": torch.tensor(slopes)[:, None], "bias": torch.tensor(biases)})
    return model


def blobs(rng, centres, counts):
    y = np.repeat(np.arange(len(counts)), counts)
    return torch.tensor(np.array(centres)[y] + rng.normal(size=len(y))).float()[:, None], y


def test_the_boundary_moves_to_the_targets_bayes_rule():
    rng = np.random.default_rng(3)
    source_x, source_y = blobs(rng, [-1, 1], [1800, 200])
    target_x, _ = blobs(rng, [-1, 1], [1000, 1000])
    model = line_model([-1.0, 1.0], [float(np.log(9)), 0.0])  # the source's rule: x > 1.1
    adapt(model, source_x, source_y, target_x, replace(SETTINGS, steps=150, lr=0.03, lam=10))
    assert abs(model.bias.diff() / model.weight[:, 0].diff()) < 0.2


def test_a_node_that_lacks_a_class_does_not_forget_it():
    rng = np.random.default_rng(4)
    source_x, source_y = blobs(rng, [-4, 0, 4], [50, 50, 0])
    target_x, target_y = blobs(rng, [-4, 0, 4], [30, 30, 30])
    model = line_model([-4.0, 0.0, 4.0], [-8.0, 0.0, -8.0])
    before = model(target_x).softmax(1).detach().numpy()
    offset = np.array([0, 0, -np.inf])
    adapt(model, source_x, source_y, target_x, replace(SETTINGS, steps=50), offset=offset)
    logits = model(target_x).detach().numpy() + offset
    after = keep_absent_classes(before, logits, np.array([True, True, False]))
    assert after[:, 2] == pytest.approx(before[:, 2])
    assert np.abs(after - before).max() > 1e-3
    assert (after.argmax(1) == target_y)[target_y == 2].mean() > 0.9


def test_held_classes_share_what_the_absent_ones_leave():
    logits = np.log([[1.0, 1e6, 3.0]])
    probs = keep_absent_classes(np.array([[0.5, 0.2, 0.3]]), logits, np.array([True, False, True]))
    assert probs[0] == pytest.approx([0.2, 0.2, 0.6])


def images(rows):
    return torch.from_numpy(np.random.default_rng(rows).normal(size=(rows, 1, 4, 4))).float()


@pytest.mark.parametrize(
    ("labels", "target_rows", "learns"),
    [([1], 5, False), ([2, 2, 2], 5, False), ([0, 2], 0, False), ([0, 2], 1, True)],
)
def test_tiny_sites_stay_finite_and_keep_batch_norm_statistics(labels, target_rows, learns):
    start, model = (build_model("cnn-bn", (1, 4, 4), 3, seed=0) for _ in range(2))
    settings, pull = replace(SETTINGS, gamma=0.8), np.array([0.0, 1.0, 0.0])
    adapt(model, images(len(labels)), labels, images(target_rows), settings, pull=pull)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert all(map(torch.equal, start.buffers(), model.buffers()))
    assert all(map(torch.equal, start.parameters(), model.parameters())) != learns


def test_batches_are_bounded_and_depend_on_the_generator_alone():
    sizes = set()

    def run(seed):
        model = build_model("mlp", (1, 4, 4), 3, seed=0)
        model.register_forward_hook(lambda _, __, out: sizes.add((out.requires_grad, len(out))))
        return adapt(model, images(300), np.arange(300) % 3, images(200), seed=seed)[1].weight

    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))
    assert {size for training, size in sizes if training} == {2 * SETTINGS.batch_size}


def test_divergence_is_named():
    model = build_model("mlp", (1, 4, 4), 3, seed=0)
    with pytest.raises(DivergedError, match="olsa-lr"):
        adapt(model, images(6), [0, 1, 2] * 2, images(4), replace(SETTINGS, lr=1e30))
