"""What a run records. A value that does not apply is None."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from fedshift.settings import FORMAT


class Summary(BaseModel):
    """summary.json. Scores are means over the nodes that have test labels."""

    format: int = FORMAT
    method: str
    nodes: int
    rounds: int
    seed: int
    accuracy: float | None
    macro_f1: float | None
    worst_node_accuracy: float | None
    adapted_accuracy: float | None
    adapted_macro_f1: float | None
    true_prior_accuracy: float | None  # prior correction by the true mix: a bound, for evaluation
    prior_error: float | None
    federation_prior_error: float | None
    prevalence_error: float | None  # as prior_error, for the estimate from the final model
    seconds: float
    seconds_per_round: float
    bytes_sent: int  # by nodes to the server, as separate sites would send them
    dropped: dict[str, int]  # how often each node's reply was missing or refused


class RoundRecord(BaseModel):
    """A line of metrics.jsonl. Scores are there for the rounds that were evaluated."""

    round: int
    loss: float
    nodes: int
    seconds: float
    accuracy: float | None = None
    worst_node_accuracy: float | None = None


class NodeResult(BaseModel):
    """One node of nodes.json and nodes.csv. Lists follow the run's classes."""

    model_config = ConfigDict(allow_inf_nan=False)

    node: str
    train_rows: int
    test_rows: int
    accuracy: float | None = None
    macro_f1: float | None = None
    adapted_accuracy: float | None = None
    adapted_macro_f1: float | None = None
    true_prior_accuracy: float | None = None
    train_mix: list[float]
    true_mix: list[float] | None = None
    estimated_mix: list[float] | None = None  # from the one ratio that the node sent
    prevalence: list[float] | None = None  # from the final model, with its 95% interval
    prevalence_low: list[float] | None = None
    prevalence_high: list[float] | None = None
    class_rows: list[int] | None = None  # labelled test rows of each class
    class_correct: list[int] | None = None  # how many of them the shared model got right


class NodeResults(BaseModel):
    format: int = FORMAT
    classes: list[str]
    nodes: list[NodeResult]


class Event(BaseModel):
    """A line of events.jsonl: progress, for whoever watches the run."""

    kind: Literal["stage", "warning", "round", "failed"]
    text: str = ""
    record: RoundRecord | None = None
    rounds: int | None = None
    exit_status: int | None = None
