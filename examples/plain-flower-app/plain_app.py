"""`IWERM` in a plain Flower app, in NumPy. Nodes train on 10% positives and meet 80%."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from scipy.special import expit

from fedshift import estimate_prior
from fedshift_server import IWERM

server = ServerApp()
client = ClientApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    result = IWERM(weighting="loss").start(grid, ArrayRecord([np.zeros(2)]), num_rounds=3)
    print(f"Test accuracy: {result.evaluate_metrics_clientapp[3]['accuracy']:.3f}")


@client.query("ratio")
def ratio(message: Message, context: Context) -> Message:
    (x, y), (test_x, _) = rows(context)
    predictor = fit(np.zeros(2), x, y, np.ones(2), steps=300)
    estimate = estimate_prior(probs(predictor, test_x), probs(predictor, x), y)
    counts = np.bincount(y)
    prior = counts / counts.sum()
    values = {"ratio": estimate.prior / prior, "prior": prior, "label-counts": counts}
    metrics = MetricRecord({key: value.tolist() for key, value in values.items()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@client.train()
def train(message: Message, context: Context) -> Message:
    (x, y), _ = rows(context)
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    class_weights = np.array(message.content["config"]["class-weights"])
    arrays = ArrayRecord([fit(model, x, y, class_weights, steps=30)])
    return Message(RecordDict({"arrays": arrays}), reply_to=message)


@client.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    _, (x, y) = rows(context)
    (model,) = message.content["arrays"].to_numpy_ndarrays()
    accuracy = float(np.mean(probs(model, x).argmax(axis=1) == y))
    return Message(RecordDict({"metrics": MetricRecord({"accuracy": accuracy})}), reply_to=message)


def rows(context: Context):
    rng = np.random.default_rng(int(context.node_config["partition-id"]))
    labels = [rng.binomial(1, share, 2000) for share in (0.1, 0.8)]
    return [(np.column_stack([rng.normal(2 * y - 1), np.ones(len(y))]), y) for y in labels]


def probs(model, x):
    return np.column_stack([expit(-x @ model), expit(x @ model)])


def fit(model, x, y, class_weights, steps):
    for _ in range(steps):
        model = model - x.T @ (class_weights[y] * (expit(x @ model) - y)) / len(y)
    return model
