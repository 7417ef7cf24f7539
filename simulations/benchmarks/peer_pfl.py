"""The work on Apple's pfl. One of these processes runs for each PFL_WORKER_RANK."""

import os
from dataclasses import replace
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from work import BATCH_SIZE, LEARNING_RATE, Work, counted_model, draw_rows, node_data

WORK = Work.received()


class TrainingOnly(FederatedAveraging):
    """pfl evaluates in its first round, whatever the evaluation frequency."""

    def get_next_central_contexts(self, *args: Any) -> Any:
        contexts, model, metrics = super().get_next_central_contexts(*args)
        return contexts and [replace(c, do_evaluation=False) for c in contexts], model, metrics


class RoundEnds(TrainingProcessCallback):
    def after_central_iteration(self, *args: Any, **kwargs: Any) -> tuple[bool, Metrics]:
        if os.environ["PFL_WORKER_RANK"] == "0":
            WORK.end_round()
        return False, Metrics()


def main() -> None:
    module, counter = counted_model(WORK)
    module.loss = lambda features, labels: torch.nn.functional.cross_entropy(
        module(features), labels
    )
    module.metrics = None  # required, but used only to evaluate
    data, rows = node_data(WORK), WORK.local_steps * BATCH_SIZE
    nodes = FederatedDataset(
        lambda node: Dataset(draw_rows(module, data[node], rows)),
        get_user_sampler("minimize_reuse", list(range(WORK.nodes))),
    )
    TrainingOnly().run(
        NNAlgorithmParams(
            central_num_iterations=WORK.rounds,
            evaluation_frequency=WORK.rounds,
            train_cohort_size=WORK.nodes,
            val_cohort_size=None,
        ),
        SimulatedBackend(nodes, None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=LEARNING_RATE, local_batch_size=BATCH_SIZE
        ),
        callbacks=[RoundEnds()],
        send_metrics_to_platform=False,
    )
    WORK.add_counts(*counter.take())
    torch.distributed.barrier()
    os._exit(0)  # in an orderly exit, gloo's threads may abort the process


if __name__ == "__main__":
    main()
