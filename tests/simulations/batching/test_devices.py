"""The GPU's code without a GPU: on PyTorch's `meta` device, whose tensors hold no values."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedshift.errors import InputError, RunError, explained
from fedshift.learning.training import Job, Recipe
from fedshift.models import flat
from fedshift.support import devices
from fedshift.support.process_state import borrowed
from fedshift_sim import simulate
from fedshift_sim.batching import merging
from fedshift_sim.batching.stacked import Trainer
from gpu_check import agreement
from gpu_check.federation import images
from random_images import CPU, SHAPE, rows
from tiny import ROOT

aten, META, CASES = torch.ops.aten, torch.device("meta"), dict(agreement.cases())
SLOW = (
    "resnet18",
    "a user's GRU, with OLSA",
    "a user's GRU, with noise",
)  # the device's operations are written in Python
LACKING = ["flwr", "ray", "pydantic", "pandas", "pyarrow", "scipy", "click", "safetensors"]


class AsAGpu(TorchDispatchMode):
    """Refuses mixed devices as CUDA does, and makes up the values that are read back."""

    steps = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if not any(tensor.is_meta for tensor in tensors):
            return function(*args, **kwargs)
        if function in (aten._local_scalar_dense.default, aten.equal.default):
            return True if function is aten.equal.default else self.made_up(args[0]).item()
        if function is aten._to_copy.default and kwargs.get("device", META).type == "cpu":
            return self.made_up(args[0]).to(kwargs.get("dtype") or args[0].dtype)
        moves = function in (aten.copy_.default, aten.index.Tensor) and args[0].is_meta
        if not moves and any(tensor.dim() and not tensor.is_meta for tensor in tensors):
            raise AssertionError(f"{function} got tensors on two devices")
        self.steps += function is aten._foreach_add_.List
        return function(*args, **kwargs)

    @staticmethod
    def made_up(tensor):
        return torch.ones(tensor.shape, dtype=tensor.dtype)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.drill] * (case in SLOW)) for case in CASES]
)
def test_no_tensor_is_on_the_wrong_device(case, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda *_: META)
    monkeypatch.setattr(flat, "check_same", lambda *_: None)  # frozen weights have no values there
    shortest = {"nodes": 2, "rounds": 2 if CASES[case].get("method") else 1}
    quiet = {"scenario": "iid", "eval_every": 0, "workers": 0, "report": False}
    data = images(agreement.ROWS, agreement.shape_for(CASES[case]), agreement.CLASSES)
    with AsAGpu() as gpu:
        simulate(data, out=tmp_path, **agreement.SHORT | quiet | CASES[case] | shortest)
    assert gpu.steps


def test_the_stand_in_notices_a_tensor_on_the_wrong_device():
    with AsAGpu(), pytest.raises(AssertionError, match="two devices"):
        torch.ones(3, device=META).index_select(0, torch.tensor([0]))


def test_the_gpu_check_notices_other_training(monkeypatch):
    outcome, rates = agreement.outcome, iter([0.011, 0.011, 0.01, 0.01, 0.0100001, 0.01])
    monkeypatch.setattr(agreement, "outcome", lambda _, *a: outcome({"lr": next(rates)}, *a))
    assert [agreement.verdict({}, CPU)[0] for _ in range(2)] == ["DIFFERS", "VARIES"]


def test_the_gpu_check_tries_every_method_with_little_more_than_pytorch():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({LACKING}))
from gpu_check import agreement, timing
for method in agreement.BUILT_IN:
    changes = dict(agreement.cases())[method] | dict(set=dict(samples=10))
    print(agreement.verdict(changes, agreement.CPU)[0])
"""
    places = os.pathsep.join(str(ROOT / at) for at in ("", "simulations"))
    command, environment = [sys.executable, "-c", script], os.environ | {"PYTHONPATH": places}
    said = subprocess.check_output(command, env=environment, text=True)
    assert said.split() == ["ok"] * len(agreement.BUILT_IN)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA must fail")
def test_a_gpu_that_pytorch_cannot_use_gives_way_to_the_cpu(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nSearch for more")

    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (3, 5))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75"])
    monkeypatch.setattr(devices, "_cuda_fault", devices._cuda_fault.__wrapped__)
    with pytest.warns(match="no kernel image is available.*Using the CPU"):
        assert devices.choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="Use --device cpu"):
        devices.choose_device("cuda")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "GET was unable to find an engine to execute this computation",
        "CUDA error: out of memory",
    ],
)
def test_a_library_that_lacks_memory_halves_the_stack(message, monkeypatch):
    model = flat.fresh_model("mlp", SHAPE, 3, 0, CPU)
    jobs, recipe = [Job(rows(n), n, model.read().clone()) for n in range(4)], Recipe(1, 4, 0.1)
    trainer, train_stack = Trainer(model, 4), Trainer._train_stack

    def fail(*_):
        raise RuntimeError(message)

    monkeypatch.setattr(
        Trainer, "_train_stack", lambda *a: (fail if len(a[1]) > 2 else train_stack)(*a)
    )
    assert [len(losses) for _, losses in trainer.train(jobs, recipe)] == [2, 2]
    one_step = {"local_steps": 1}
    monkeypatch.setattr(merging, "fused_step", fail)
    unfused, plain = (agreement.outcome(one_step, CPU, stack) for stack in (2, 1))
    assert max(agreement.gaps(unfused, plain)) < 1e-4
    assert "Lower --batch-size" in str(explained(RuntimeError(message)))


def test_another_fault_is_not_taken_for_want_of_memory():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        devices.if_room(lambda: torch.ones(2, 3) @ torch.ones(2, 3))
    assert devices.if_room(lambda: torch.empty(2**60)) is None
    assert str(explained(RunError("north ran out of memory."))) == "north ran out of memory."


def test_a_recurrent_model_is_never_stacked():
    assert Trainer(flat.FlatModel(torch.nn.GRU(2, 2), CPU), 4).stack == 1


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_a_gpu_is_made_repeatable_for_the_call_alone(precision, monkeypatch):
    def state():
        mode = torch.get_deterministic_debug_mode()
        return mode, cudnn.benchmark, cudnn.conv.fp32_precision, os.getenv(workspace)

    cudnn, workspace = torch.backends.cudnn, "CUBLAS_WORKSPACE_CONFIG"
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(devices, "_cuda_fault", lambda: None)
    monkeypatch.delenv(workspace, raising=False)
    with borrowed():
        cudnn.benchmark, cudnn.conv.fp32_precision = True, precision
        with borrowed():
            devices.choose_device("cuda")
            assert state() == (1, False, "none", ":4096:8")
            with pytest.warns(match="does not have a deterministic implementation"):
                assert torch.zeros(1).put_(torch.tensor([0]), torch.ones(1)) == 1
        assert state() == (0, True, precision, None)
    assert cudnn.allow_tf32 and torch.utils.deterministic.fill_uninitialized_memory
