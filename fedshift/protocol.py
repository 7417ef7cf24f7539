"""Every message between server and node. None of them holds a row.

What the server works with comes as sums, of which it gets the total. A body of JSON in a reply is a
disclosure: what is one site's by nature. `train` and `query.ratio` use Flower's usual records too,
so that a plain ClientApp can answer them. Under --secure and --epsilon, disclosures other than
names are withheld: see the client's `outbox`.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from io import BytesIO
from typing import Annotated, Any, Literal

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from fedshift.aggregation.census import Census
from fedshift.aggregation.sums import prefixed
from fedshift.data.description import Disclosure
from fedshift.data.schema import Schema
from fedshift.data.tables.options import Reading
from fedshift.errors import DivergedError, FedshiftError, InputError, RunError
from fedshift.runs.card import ModelCard
from fedshift.runs.records import Alone, NodeResult
from fedshift.runs.store import Kept
from fedshift.settings import Model, Settings
from fedshift.shift.cautions import Caution
from fedshift.shift.rule import Rule
from fedshift.support.arrays import Floats, Weights
from fedshift.support.flower_constants import SType
from fedshift.support.versions import own_version

JOIN = "query.join"  # → Introduction, and sums until the schema stands
STATISTICS = "query.statistics"  # → those sums, under --secure
SURVEY = "query.survey"  # SurveyRequest → noised sums in their place, under --epsilon
CENSUS = "query.census"  # → sums
ENCODE = "query.encode"  # EncodingRequest → sums
RATIO = "query.ratio"  # RuleRequest → sums, and a Ratio
CALIBRATE = "query.calibrate"  # CalibrationRequest → sums
ASSESS = "query.assess"  # RuleRequest → sums
TRAIN = "train"  # Instruction → Update
EVALUATE = "evaluate"  # → Score
FINISH = "evaluate.finish"  # FinishRequest → Outcome, and sums if the test rows have labels
DELIVER = "evaluate.deliver"  # FinishRequest → nothing: for a site that was away at the end
NOTICE = "query.notice"  # Notice → nothing

HOPELESS_LOSS = 1e6  # a mean cross-entropy this large does not recover, though it is finite

Config = Mapping[str, Any]
Hex = Annotated[str, Field(pattern="^([0-9a-f]{2})*$", max_length=1024)]
ERROR_CODES: dict[int, type[FedshiftError]] = {100: InputError, 101: DivergedError, 102: RunError}


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Plan(Body):
    """Sent with every instruction, because a real site starts a new process for each."""

    settings: Settings
    run: str
    version: str = Field(default_factory=own_version)
    out: str | None = None  # the run folder, told to simulated nodes only
    data_schema: Schema | None = None  # None until the nodes have joined


class Voucher(Body):
    """A site's public key for this run. A real site signs it with the key that it enrolled with."""

    key: Annotated[Hex, Field(min_length=64, max_length=64)]
    identity: Hex = ""
    signature: Hex = ""

    def signed_text(self, run: str) -> bytes:
        return f"fedshift secure sums {self.key} {run}".encode()


class Introduction(Body):
    name: str
    disclosure: Disclosure
    federation_size: int | None = None  # known to simulated nodes
    voucher: Voucher | None = None  # under --secure, with the shapes of its sums, which come later
    shapes: dict[str, tuple[NonNegativeInt, ...]] = {}


class Notice(Body):
    """Why a real site is left out, for its own log."""

    text: str = Field(max_length=2000)


class SurveyRequest(Body):
    purpose: Literal["ranges", "moments"]
    outline: Schema  # as far as it is known


class Request(Body):
    round: int = 0
    early: bool = False  # leave out the rows that the backtest will try
    trained_prior: list[float] = []


class EncodingRequest(Body):
    call: str  # never the same twice
    seconds: float = Field(gt=0)  # after which to reply, with the rows that are done by then


class CalibrationRequest(Request):
    parameters: list[float]


class RuleRequest(Request):
    rule: Rule | None = None  # None for a local predictor
    nodes: int = 1
    histograms: bool = False


class Score(Body):
    accuracy: Annotated[float, Field(ge=0, le=1)] | None

    def sums(self) -> Weights:
        return {} if self.accuracy is None else {"accuracy": np.array([self.accuracy, 1])}


class FinishRequest(Request):
    rule: Rule
    histograms: list[list[list[float]]] | None = None
    tallied: list[int] = []  # the classes to count by name
    pooled_mix: list[float] = []  # of all training rows

    def card(self, settings: Settings, schema: Schema, private: Collection[str]) -> ModelCard:
        return ModelCard(
            **dict(self.rule),
            **settings.model_dump(include={"model", "seed", "label", "id", "site", "time"}),
            reading=Reading.of(settings),
            data_schema=schema,
            trained_prior=self.trained_prior,
            needs_site=bool(private),
            histograms=self.histograms,
        )


class Outcome(Body):
    result: NodeResult
    cautions: list[Caution] = Field(max_length=16)
    real: bool = False  # as `Site.real`
    alone: Alone | None = None


@dataclass(frozen=True)
class Ratio:
    """A node's one ratio r̂, and the prior that it refers to."""

    ratio: Floats
    prior: Floats

    @property
    def test_prior(self) -> Floats:
        product = self.ratio * self.prior
        return product / float(product.sum())

    def content(self) -> RecordDict:
        return RecordDict({"metrics": MetricRecord({k: v.tolist() for k, v in vars(self).items()})})

    @classmethod
    def read(cls, content: RecordDict, classes: int | None) -> "Ratio":
        metrics = content.metric_records["metrics"]
        values = np.array([metrics["ratio"], metrics["prior"]], float)
        if values.ndim != 2 or classes not in (None, values.shape[1]):
            raise ValueError("its ratio has the wrong number of classes")
        ratio, prior = values
        if not (np.isfinite(values).all() and (values >= 0).all()):
            raise ValueError("its ratio is negative or not finite")
        if abs(prior.sum() - 1) > 1e-3 or abs(ratio @ prior - 1) > 1e-3:
            raise ValueError("its ratio does not give a distribution")
        return cls(ratio, prior)


@dataclass(frozen=True)
class Instruction:
    """The config of a `train` message. The records are `arrays`, and the method's `broadcast`."""

    server_round: int
    lr: float
    census: Census
    zeta: float = 0.0
    early: bool = False

    def config(self) -> Config:
        census = [None if part is None else part.tolist() for part in vars(self.census).values()]
        return {"instruction": json.dumps(vars(self) | {"census": census}), "mergeable": True}

    @classmethod
    def read(cls, config: Config) -> "Instruction":
        values = json.loads(config["instruction"])
        census = Census(*(part and np.array(part) for part in values["census"]))
        return cls(**values | {"census": census})


@dataclass(frozen=True)
class Update:
    """A reply to `train`, of one node or several.

    The model travels as a mean with its weight, which halves a site's bytes.
    """

    arrays: Weights
    weight: float
    loss: float  # the sum over the nodes
    contributed: Weights = field(default_factory=dict)

    def content(self) -> RecordDict:
        content = sums_content(self.contributed)
        content["arrays"] = to_record(self.arrays)
        content["metrics"] = MetricRecord({"num-examples": self.weight, "loss": self.loss})
        return content

    @classmethod
    def read(cls, content: RecordDict) -> "Update":
        metrics: Config = content.metric_records.get("metrics", {})
        weight, loss = float(metrics.get("num-examples", 1)), float(metrics.get("loss", 0))
        return cls(to_weights(content.array_records["arrays"]), weight, loss, sums_of(content))

    def sums(self) -> Weights:
        weighted = {name: np.float64(self.weight) * array for name, array in self.arrays.items()}
        figures = {"weight": np.array(self.weight), "loss": np.array(self.loss)}
        return prefixed("model", weighted) | prefixed("method", self.contributed) | figures


class MergedReply(Message):
    """One reply for several nodes. It cannot come over the wire, so no site speaks for others."""

    message_ids: Sequence[str]


def to_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: _encode(np.asarray(array)) for name, array in weights.items()})


def sums_content(sums: Weights) -> RecordDict:
    return RecordDict({"sums": to_record(sums)} if sums else {})


def sums_of(content: RecordDict) -> Weights:
    sums = to_weights(content.array_records["sums"]) if "sums" in content else {}
    if not all(array.dtype.kind in "biuf" and np.isfinite(array).all() for array in sums.values()):
        raise ValueError("its sums are not finite numbers")
    return sums


def to_weights(record: ArrayRecord) -> Weights:
    return {name: _decode(array) for name, array in record.items()}


def _encode(array: NDArray[Any]) -> Array:
    dtype = array.dtype.name
    data = _npy_header(dtype, array.shape) + array.astype(dtype, copy=False).tobytes()
    return Array(dtype, array.shape, SType.NUMPY, data)


def _decode(array: Array) -> NDArray[Any]:
    if array.stype == SType.NUMPY and array.dtype in ("float32", "float64", "uint64"):
        header = _npy_header(array.dtype, tuple(array.shape))
        if array.data.startswith(header):
            values = np.frombuffer(array.data, array.dtype, offset=len(header))
            return values.reshape(array.shape).copy()
    return array.numpy()


@lru_cache(maxsize=1024)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """Writing and parsing one for each layer took a tenth of a small federation's round."""
    file = BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


def kept_config(kept: Kept) -> Config:
    return {"state-round": kept.accepted, "pinned-round": kept.pinned}


def kept_of(config: Config) -> Kept:
    return Kept(config.get("state-round", 0), config.get("pinned-round", 0))


def body_config(body: BaseModel) -> dict[str, Any]:
    return {"body": body.model_dump_json()}


def body_content(body: BaseModel) -> RecordDict:
    return RecordDict({"config": ConfigRecord(body_config(body))})


def config_of(content: RecordDict) -> Config:
    # `config_records` would copy and check every record, for each node in each round.
    record = content["config"]
    if not isinstance(record, ConfigRecord):
        raise TypeError("config is not a ConfigRecord")
    return record


def body_of(content: RecordDict, model: type[Model]) -> Model:
    return model.model_validate_json(config_of(content)["body"])


@lru_cache(maxsize=2)
def read_plan(text: str) -> Plan:
    return Plan.model_validate_json(text)


def to_error(error: FedshiftError) -> Error:
    code = next(code for code, kind in ERROR_CODES.items() if isinstance(error, kind))
    return Error(code, str(error))
