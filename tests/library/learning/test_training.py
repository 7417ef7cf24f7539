import copy

import numpy as np
import pytest
import torch

from fedshift.errors import explained
from fedshift.learning import batches
from fedshift.learning.metrics import macro_f1
from fedshift.learning.training import Job, Recipe, objective, train
from fedshift.models.flat import FlatModel, fresh_model
from fedshift.support.devices import choose_device
from fedshift_sim.batching import stacked
from random_images import CPU, DEVICES, SHAPE, rows, trained


def test_objective_by_hand():
    logits = torch.log(torch.tensor([[0.25, 0.75]]))
    loss = objective(Recipe(1, 1, 0, zeta=2.0), logits, torch.tensor([0]), torch.tensor([3.0, 1.0]))
    assert loss.item() == pytest.approx(3 * (1.386294 - 2 * 0.562335), abs=1e-5)


@pytest.mark.parametrize("adam", [False, True])
def test_steps_equal_pytorchs_optimisers(adam):
    model = fresh_model("lenet", SHAPE, 3, 0, CPU)
    reference = copy.deepcopy(model.module)
    recipe = Recipe(
        4, 8, 1e-3 if adam else 0.1, momentum=0.9, weight_decay=0.01, adam=adam, decay=adam
    )
    job = Job(rows(0), 1, model.read().clone())
    kind, extra = (torch.optim.Adam, {}) if adam else (torch.optim.SGD, {"momentum": 0.9})
    optimiser = kind(reference.parameters(), lr=recipe.lr, weight_decay=0.01, **extra)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, recipe.steps)
    for drawn in job.draw(model, recipe):
        optimiser.zero_grad()
        picked = drawn[batches.ROW]
        labels = torch.from_numpy(job.data.labels[picked])
        torch.nn.functional.cross_entropy(reference(job.data.features[picked]), labels).backward()
        optimiser.step()
        if adam:
            decay.step()
    expected = model.join(list(reference.parameters()))
    torch.testing.assert_close(train(model, job, recipe)[0], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["linear", "mlp", "mlp-bn", "lenet", "cnn", "cnn-bn"])
def test_a_stack_trains_as_the_plain_loop_does(name, device):
    model = fresh_model(name, SHAPE, 3, 0, choose_device(device))
    start = model.read().clone()
    jobs = [
        Job(
            rows(node, 10 + 5 * node, model.device),
            node,
            start * (1 + node / 100),
            sampling_weights=np.array([1.0, 2.0, 1.0 + node]),
            loss_weights=np.array([0.5, 1.0 + node / 4, 1.0]) if node != 1 else None,
            correction=torch.full_like(start[: model.trainable_size], node / 1000),
        )
        for node in range(5)
    ]
    recipe = Recipe(3, 8, 0.02, 0.9, 1e-3, zeta=0.2, mu=0.1, augment="shift-flip")
    plain, together = (trained(model, jobs, recipe, stack) for stack in (1, 3))
    assert (plain[0][0] - start).abs().max() > 1e-3
    torch.testing.assert_close(together, plain, atol=2e-5, rtol=1e-5)


def test_out_of_memory_halves_the_stack_and_then_gives_advice(monkeypatch):
    model = fresh_model("mlp", SHAPE, 3, 0, CPU)
    jobs, recipe = [Job(rows(n), n, model.read().clone()) for n in range(8)], Recipe(1, 4, 0.1)
    expected, take_steps, room = trained(model, jobs, recipe, 1), stacked.take_steps, 2

    def small_gpu(model, gradients, *rest):
        if len(gradients.parameters[0]) > room:
            raise torch.OutOfMemoryError
        return take_steps(model, gradients, *rest)

    monkeypatch.setattr(stacked, "take_steps", small_gpu)
    torch.testing.assert_close(trained(model, jobs, recipe, 8), expected)
    room = 0
    monkeypatch.setattr("fedshift.learning.training.take_steps", small_gpu)
    with pytest.raises(torch.OutOfMemoryError) as raised:
        trained(model, jobs, recipe, 8)
    assert "Lower --batch-size" in str(explained(raised.value))


def test_a_model_that_cannot_be_stacked_is_trained_in_turn():
    layers = torch.nn.Flatten(), torch.nn.Dropout(0.5), torch.nn.Linear(144, 3)
    model = FlatModel(torch.nn.Sequential(*layers), CPU)
    jobs = [Job(rows(node), node, model.read().clone()) for node in range(3)]
    results = [trained(model, jobs, Recipe(2, 4, 0.1), stack) for stack in (1, 3)]
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_rows_are_drawn_in_proportion_to_their_weights():
    data = rows(0, 60)
    drawn = batches.draw(data, np.array([0.0, 1.0, 3.0]), 200, 100, 0, seed=0)
    np.testing.assert_array_equal(data.labels[drawn[:, batches.ROW]], drawn[:, batches.LABEL])
    chance = np.array([0, 1, 3])[data.labels]
    seen = np.bincount(drawn[:, batches.ROW].ravel(), minlength=60) / 20_000
    np.testing.assert_allclose(seen, chance / chance.sum(), atol=0.005)


def test_augmentation_shifts_and_mirrors():
    image = torch.arange(2 * 3 * 4.0).view(1, 2, 3, 4)
    drawn = torch.tensor([[0], [0], [2], [1], [1]])  # one down, none across, mirrored
    expected = image[:, :, [1, 2, 2]].flip(-1)
    torch.testing.assert_close(batches.inputs(image, drawn, "shift-flip"), expected)
    torch.testing.assert_close(batches.inputs(image, drawn, "shift"), expected.flip(-1))


def test_macro_f1_counts_the_classes_that_occur_or_are_predicted():
    labels, predicted = np.array([0, 0, 1, 4]), np.array([0, 1, 1, 2])
    assert macro_f1(labels, predicted) == pytest.approx((2 / 3 + 2 / 3 + 0 + 0) / 4)
