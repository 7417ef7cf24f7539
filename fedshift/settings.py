"""One typed model behind the flags, settings files and Flower's run config."""

import difflib
import json
import os
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args, get_origin

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from fedshift import methods
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.support import plugins

DATASETS = ("digits", "fashion-mnist", "mnist", "cifar10", "cifar100")

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"

ESTIMATORS = (
    "vrls", "oracle", "mlls", "bbse", "bbse-soft", "rlls", "rlls-soft", "cml", "scml", "mapls",
    "cpmcn",
)  # fmt: skip

Options = dict[str, bool | int | float | str]
Scenario = Literal[
    "opposed", "mirrored", "dirichlet", "tweak-one", "iid", "dirichlet-split", "few-classes",
    "all-rows",
]  # fmt: skip
# Each holds names with commas between them, and its flag may be repeated.
NAME_LISTS = ("categorical", "numeric", "ignore", "keep_label")
Calibration = Literal["bcts", "temperature", "none"]
Augment = Literal["none", "shift", "shift-flip"]
Weighting = Literal["resample", "loss"]
ServerOptimizer = Literal["sgd", "adam"]


def option(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


class Settings(BaseModel):
    """Everything that defines a run. None is "chosen for the data": see `runs.defaults`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    dataset: str = option("digits", "digits, fashion-mnist, mnist, cifar10, cifar100, or a path.")
    data_dir: str = option("~/.cache/fedshift", "Where a named data set lies or is downloaded to.")
    label: str | None = option(None, "A table's label column.")
    id: str | None = option(None, "A table's id column, copied to the predictions.")
    site: str | None = option(None, "Split one table or .npz into sites by this column or array.")
    time: str | None = option(None, "A table's column of dates, timestamps or numbers.")
    text: str | None = option(None, "A table's column of text, for a pretrained encoder to read.")
    test_from: str | None = option(
        None, "With --time: test on the rows from this time on, or after this share, as in 60%."
    )
    categorical: str | None = option(None, "Columns to read as categories, as in zip,ward.")
    numeric: str | None = option(None, "Columns to read as numbers; their words become blanks.")
    ignore: str | None = option(None, "Columns to leave out.")
    keep_label: str | None = option(None, "Labels such as NA that are classes, not blanks.")
    header: bool | None = option(
        None, "Whether tables have a header. With --no-header, columns are called 1, 2, 3, …"
    )
    encoding: str | None = option(None, "The encoding of CSV files, such as cp1250, if not found.")
    thresholds: Literal["total", "site"] = option(
        "total", "Where a column needs 10 numbers, and a category 5 rows: in total, or at one site."
    )
    scenario: Scenario = option("opposed", "How classes are dealt to nodes; all-rows for a table.")
    skew: float | None = option(None, "The dominant class's share: 0.95; digits 0.8.", gt=0, le=1)
    train_alpha: float = option(0.5, "Dirichlet concentration for training rows.", gt=0)
    test_alpha: float = option(0.5, "Dirichlet concentration of test mixes.", gt=0)
    classes_per_node: int = option(2, "Classes that a node holds in few-classes.", ge=1)
    common_test: bool = option(False, "Test every node on all test rows, not on a mix of its own.")
    partition: str | None = option(
        None, "In place of a scenario: a file of each node's rows, or a partitioner as module:name."
    )
    holdout: float = option(0.1, "Share of training rows kept for calibration.", ge=0, le=0.5)
    validation: bool = option(False, "For tuning: score on training rows set aside, not test rows.")

    method: str = option(methods.DEFAULT, "The training method.")
    estimator: str = option("vrls", "How a node estimates its class mix.")
    set: Options = option({}, "A setting of the method's or the estimator's own.")
    predictor: Literal["local", "shared"] = option("shared", "Whose model gives a node's ratio.")
    safeguards: bool | None = option(
        None,
        "Each site's own bias, and an estimate that starts at its last mix. Off, all is as "
        "published. On, except with --predictor local.",
    )
    weighting: Weighting = option("resample", "Draw rows by weight, or weight their loss.")
    adapt: Literal["prior", "none", "olsa"] | None = option(
        None, "Adaptation at each node after training: prior for iw-erm, otherwise none."
    )
    calibration: Calibration = option("bcts", "Calibration of the shared model, across nodes.")
    zeta: float = option(0.2, "Weight of VRLS's entropy term.", ge=0)
    predictor_model: str = option("mlp", "The local predictor's model.")
    predictor_steps: int | None = option(None, "The local predictor's Adam steps.", ge=1)
    predictor_share: float = option(1.0, "Share of rows that train a local predictor.", gt=0, le=1)
    predictor_rounds: int | None = option(None, "Rounds that train the shared predictor.", ge=0)
    mu: float = option(0.01, "Weight of FedProx's proximal term.", ge=0, le=1e30)
    olsa_pull: Literal["estimate", "uniform"] = option(
        "estimate", "What OLSA pulls toward: the node's own estimate, or uniform as published."
    )
    olsa_steps: int = option(30, "OLSA's steps at each node.", ge=1)
    olsa_lr: float = option(1e-5, "OLSA's Adam learning rate.", gt=0)
    olsa_gamma: float = option(1.0, "γ of OLSA's loss.", gt=0)
    olsa_lambda: float = option(10.0, "λ, the strength of OLSA's pull.", ge=0)
    olsa_beta: float = option(0.1, "β, the weight of OLSA's unlabelled term.", ge=0)

    model: str | None = option(
        None,
        "mlp, lenet or cnn, each also with -bn for batch norm; linear, edges or resnet18; or "
        "module:function.",
    )
    encoder: str | None = option(
        None,
        "A pretrained model that turns text or images into features, by its Hugging Face name or "
        f"folder; --model is then the head. With --text: {TEXT_ENCODER}.",
    )
    tune_layers: int | None = option(None, "Also train the encoder's last N blocks.", ge=0)
    augment: Augment | None = option(None, "Random shifts and flips of training images.")
    nodes: int = option(5, "Nodes that a scenario deals rows to.", ge=1, le=100_000)
    nodes_per_round: int = option(10, "Nodes that train in a round; all, if fewer.", ge=1)
    rounds: int | None = option(None, "Training rounds.", ge=1)
    local_steps: int | None = option(None, "SGD steps of a node in a round.", ge=1, le=100_000)
    local_epochs: int | None = option(
        None, "In place of steps: a node's passes over its rows in a round.", ge=1, le=1000
    )
    batch_size: int = option(64, "Rows in a step.", ge=1, le=65_536)
    lr: float | None = option(None, "The nodes' learning rate.", gt=0, le=1e30)
    momentum: float | None = option(None, "The nodes' momentum, reset each round.", ge=0, lt=1)
    weight_decay: float | None = option(None, "The nodes' weight decay.", ge=0, le=1e30)
    schedule: Literal["cosine", "constant"] = option("cosine", "The nodes' rate over the rounds.")
    one_gradient: bool = option(False, "Each node contributes one gradient; the server steps.")
    server_optimizer: ServerOptimizer = option("sgd", "How the server applies the mean update.")
    server_lr: float | None = option(None, "The server's rate: 1 for sgd, 0.001 for adam.", gt=0)
    server_weight_decay: float = option(0.0, "The server's weight decay.", ge=0, le=1e30)
    eval_every: int | None = option(None, "Rounds between evaluations; 0 for the last only.", ge=0)
    seed: int = option(0, "Fixes partitions, weights and batches.", ge=0, lt=2**62)

    secure: bool = option(False, "Secure aggregation: the coordinator gets only sums over sites.")
    epsilon: float | None = option(
        None, "Differential privacy: the most ε that a site's rows spend in a run.", ge=0.05, le=1e3
    )
    delta: float = option(1e-5, "The δ that goes with --epsilon.", ge=1e-10, le=0.01)
    clip: float | None = option(
        None, "With --epsilon: the longest that one row's gradient may be.", ge=1e-3, le=1e6
    )
    public_schema: str | None = option(
        None, "With --epsilon: a TOML file of the classes, categories and ranges that are public."
    )

    workers: int | None = option(None, "Ray actors; 0 runs in this process.", ge=0, le=1024)
    threads: int = option(1, "CPU threads of each worker or site.", ge=1, le=1024)
    device: Literal["auto", "cpu", "cuda"] = option("auto", "Where nodes train.")
    stack: int | None = option(None, "Most nodes trained as one stacked model; 1 for none.", ge=1)
    ray_address: str | None = option(None, "Join this Ray cluster instead of starting one.")
    round_timeout: float = option(600.0, "Seconds to wait for real sites' replies.", gt=0)
    quorum: float = option(1.0, "Share of the nodes asked that must reply.", gt=0, le=1)
    checkpoint_seconds: float = option(10.0, "Least time between checkpoints.", ge=0)
    report: bool = option(True, "Write report.html.")
    track: Literal["none", "tensorboard", "mlflow"] = option(
        "none", "Copy the run's figures to a tracker, in its folder or at MLFLOW_TRACKING_URI."
    )

    @field_validator("test_from", "label", "id", "site", "time", mode="before")
    @classmethod
    def _as_typed(cls, value: object) -> object:
        """TOML has dates and numbers of its own."""
        return str(value) if isinstance(value, date | int | float) else value

    @field_validator(*NAME_LISTS, mode="before")
    @classmethod
    def _as_one_text(cls, value: object) -> object:
        return joined_names(value)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        return name and known_encoding(name)

    @model_validator(mode="before")
    @classmethod
    def _suits_a_table(cls, values: Any) -> Any:
        """The other scenarios keep only as many rows as a table's rarest class allows."""
        table = isinstance(values, dict) and values.get("label") and not values.get("skew")
        return {"scenario": "all-rows"} | values if table else values

    @field_validator("method")
    @classmethod
    def _known_method(cls, name: str) -> str:
        return name if name in methods.BUILT_IN else _known(name, "method", methods.registry())

    @field_validator("estimator")
    @classmethod
    def _known_estimator(cls, name: str) -> str:
        return known_estimator(name)

    @field_validator("set", mode="before")
    @classmethod
    def _as_table(cls, value: object) -> object:
        return option_table(value)

    @model_validator(mode="before")
    @classmethod
    def _text_has_an_encoder(cls, values: Any) -> Any:
        lacking = isinstance(values, dict) and values.get("text") and not values.get("encoder")
        return values | {"encoder": TEXT_ENCODER} if lacking else values

    @model_validator(mode="after")
    def _can_tune(self) -> Self:
        if self.tune_layers and not self.encoder:
            raise InputError("--tune-layers trains part of an encoder. Name one with --encoder.")
        if self.tune_layers and self.epsilon is not None:
            raise InputError("Under --epsilon only the head is trained. Leave --tune-layers out.")
        return self

    @model_validator(mode="after")
    def _counts_steps_one_way(self) -> Self:
        if self.local_epochs and (self.one_gradient or self.local_steps):
            other = "--one-gradient" if self.one_gradient else "--local-steps"
            raise InputError(
                f"--local-epochs and {other} both say how much a node trains. Leave one out."
            )
        return self

    @property
    def withholds(self) -> bool:
        """Whether each site's own ratio and results stay at home."""
        return self.secure or self.epsilon is not None

    def to_toml(self) -> str:
        values = {"format": Format.SETTINGS.version} | self.model_dump(exclude_none=True)
        if not self.set:
            del values["set"]
        return tomli_w.dumps({dashed(key): value for key, value in values.items()})


Model = TypeVar("Model", bound=BaseModel)


def dashed(name: str) -> str:
    return name.replace("_", "-")


def suggestion(word: str, known: Collection[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    nearest = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def known_estimator(name: str) -> str:
    if name in ESTIMATORS:
        return name
    return _known(name, "estimator", [*ESTIMATORS, *plugins.installed("estimators")])


def known_encoding(name: str) -> str:
    try:
        " ".encode(name)
    except (LookupError, ValueError):
        raise InputError(
            f"There is no encoding called {name}. Give one such as utf-8, cp1250 or shift-jis."
        ) from None
    return name


def joined_names(value: object) -> object:
    """Repeated flags, lists and a column's number, as one text."""
    names = [value] if type(value) is int else value
    if isinstance(names, list | tuple) and all(isinstance(name, str | int) for name in names):
        return ",".join(map(str, names)) or None
    return value


def _known(name: str, kind: str, registered: Collection[str]) -> str:
    if ":" not in name and name.lower() not in registered:
        raise InputError(
            f"There is no {kind} called {name}. Choose from {', '.join(registered)}, or give "
            f"module:name.{suggestion(name.lower(), registered)}"
        )
    return name if ":" in name else name.lower()


def option_table(value: object) -> object:
    """Flags give KEY=VALUE pairs, and Flower's run config one text of them with commas."""
    value = value.split(",") if isinstance(value, str) else value
    if isinstance(value, list | tuple):
        value = dict(map(_pair, value))
    if isinstance(value, Mapping):
        return {str(key).strip().replace("-", "_"): each for key, each in value.items()}
    return value


def _pair(text: object) -> tuple[str, object]:
    key, equals, value = str(text).partition("=")
    if not (key and equals):
        raise InputError(f"--set takes KEY=VALUE, not {text!r}.")
    with suppress(ValueError):
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    return key, value


def overridden(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """`earlier | given`, where given steps or epochs also take the place of the other."""
    rivals = {"local_steps", "local_epochs"}
    displaced = rivals if rivals & given.keys() else set()
    return {name: earlier[name] for name in earlier if name not in displaced} | dict(given)


def merged_options(*layers: Mapping[str, Any]) -> Options:
    """The `set` of each layer of settings, later keys winning."""
    tables = (validated(Settings, {"set": layer.get("set", {})}).set for layer in layers)
    return {key: value for table in tables for key, value in table.items()}


def own_options(defaults: Mapping[str, Any], given: Options) -> dict[str, Any]:
    """A method's or an estimator's own settings: `defaults`, as --set changes them."""
    chosen = dict(defaults)
    for key in defaults.keys() & given.keys():
        kind, value = type(defaults[key]), given[key]
        fits = {bool: (bool,), int: (int, float), float: (int, float)}.get(kind, (type(value),))
        if type(value) not in fits:
            raise InputError(f"{key} cannot be {value!r}: it should be like {defaults[key]!r}.")
        chosen[key] = kind(value) if kind in (str, float) else value
    return chosen


def validated(model: type[Model], *layers: Mapping[str, Any]) -> Model:
    """Build `model` from layers of values, later ones winning. Keys take dashes or underscores."""
    values = {key.lower().replace("-", "_"): v for layer in layers for key, v in layer.items()}
    for key in sorted(values.keys() - model.model_fields.keys()):
        hint = suggestion(dashed(key), [dashed(name) for name in model.model_fields])
        raise InputError(f"There is no setting called {dashed(key)}.{hint}")
    for key, value in values.items():
        if isinstance(value, str) and value.lower() in _choices(model.model_fields[key].annotation):
            values[key] = value.lower()
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), InputError):
            raise cause from None
        name = dashed(str(first["loc"][0])) if first["loc"] else "A setting"
        rule = first["msg"].replace("Input should", "it should")
        raise InputError(f"{name} cannot be {first['input']!r}: {rule}.") from None


def _choices(kind: Any) -> list[Any]:
    members = get_args(kind)
    if get_origin(kind) is Literal:
        return list(members)
    return [choice for member in members for choice in _choices(member)]


def user_path(text: str) -> Path:
    """`Path.expanduser` would raise for a name such as ~data."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def names_a_partitioner(partition: str) -> bool:
    """module:name, as against a file."""
    return ":" in partition and "/" not in partition and not user_path(partition).exists()


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a stored config.toml reruns or resumes from any working folder."""
    paths = {"data_dir": settings.data_dir}
    if settings.dataset not in DATASETS and user_path(settings.dataset).exists():
        paths["dataset"] = settings.dataset
    if settings.partition and not names_a_partitioner(settings.partition):
        paths["partition"] = settings.partition
    if settings.public_schema:
        paths["public_schema"] = settings.public_schema
    if settings.encoder and user_path(settings.encoder).is_dir():
        paths["encoder"] = settings.encoder
    return settings.model_copy(
        update={key: str(user_path(path).absolute()) for key, path in paths.items()}
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}.") from None


def read_settings(path: Path) -> dict[str, Any]:
    """A settings file's values, keyed with underscores. One without a version is current."""
    values = {key.lower().replace("-", "_"): value for key, value in read_toml(path).items()}
    kind = Format.STUDY_SETTINGS if "study" in values else Format.SETTINGS
    values = upgraded(kind, {"format": kind.version} | values, path)
    del values["format"]
    return values
