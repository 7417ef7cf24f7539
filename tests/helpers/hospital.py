"""One real site under --epsilon, and every question that a coordinator can put to it."""

import numpy as np
import torch
from flwr.app import ConfigRecord, Context, Message, Metadata, RecordDict

from fedshift import protocol, queries
from fedshift.aggregation.census import Census, census_sums
from fedshift.data.schema.agreed import Schema
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.models.flat import fresh_model
from fedshift.privacy.dp.ledger import Ledger
from fedshift.protocol import Instruction, Plan
from fedshift.queries.calibrate import CalibrationRequest
from fedshift.queries.encode import EncodingRequest
from fedshift.queries.join import Notice
from fedshift.queries.monitor import MonitorRequest
from fedshift.queries.survey import SurveyRequest
from fedshift.settings import Settings
from fedshift.shift.calibration import Calibrator
from fedshift.shift.rule import Rule
from fedshift_client.app import app
from fedshift_client.privacy.terms import Terms
from fedshift_sim.flower_internals import allow_messages

SETTINGS = {
    "epsilon": 1, "model": "linear", "rounds": 2, "local_steps": 2, "lr": 0.1, "clip": 1,
    "safeguards": True, "adapt": "prior", "device": "cpu", "unmasked": True, "skew": 0.8,
    "class_parts": "root", "predictor_steps": 1, "predictor_rounds": 1, "augment": "none",
    "momentum": 0, "weight_decay": 0, "server_lr": 1, "eval_every": 0, "weighting": "logits",
    "batch_size": 64,
}  # fmt: skip
COLUMNS = (
    ColumnEncoding(name="age", mean=50, scale=50),
    ColumnEncoding(name="sex", categories=("f", "m")),
)
SCHEMA = Schema(classes=("ill", "well"), shape=(3,), columns=COLUMNS)
RULE = Rule(calibrator=Calibrator(inverse_temperature=1, bias=[0, 0]), pooled_mix=[0.5, 0.5])
CENSUS = Census.of(census_sums(np.array([50, 50])))
ASKED = {"early": True, "trained_prior": [0.5, 0.5], "pooled_mix": [0.5, 0.5]}
LAST = protocol.FinishRequest(**ASKED, rule=RULE)
ROUND = Instruction(round=1, lr=0.1, census=CENSUS.parts(), early=True)
ANSWERED = {kind for kind, query in queries.BY_KIND.items() if query.sends is not None}
WITH_NOISE = {kind for kind, query in queries.BY_KIND.items() if query.sends_noised is not None}
QUESTIONS = [
    (queries.JOIN.kind, None),
    (queries.RANGES.kind, SurveyRequest(outline=SCHEMA)),
    (queries.MOMENTS.kind, SurveyRequest(outline=SCHEMA)),
    (queries.STATISTICS.kind, None),
    (queries.CENSUS.kind, protocol.Request(**ASKED)),
    (queries.TRAIN.kind, ROUND),
    (queries.AFTER_TRAINING.kind, ROUND),
    (queries.CALIBRATE.kind, CalibrationRequest(**ASKED, parameters=[1, 0, 0])),
    (queries.ASSESS.kind, protocol.RuleRequest(**ASKED, rule=RULE)),
    (queries.BACKTEST.kind, protocol.RuleRequest(**ASKED, rule=RULE)),
    (queries.RATIO.kind, protocol.RuleRequest(**ASKED, rule=RULE)),
    (queries.EVALUATE.kind, protocol.Request(**ASKED)),
    (queries.FINISH.kind, LAST),
    (queries.DELIVER.kind, LAST),
    (queries.NOTICE.kind, Notice(text="You are left out.")),
    (queries.ENCODE.kind, EncodingRequest(call="1", seconds=1)),
    *((query.kind, MonitorRequest(call="1", every="1")) for query in queries.MONITORING),
]


def content(plan, body=None):
    model = fresh_model(
        "linear", plan.data_schema.shape if plan.data_schema else (3,), 2, 0, torch.device("cpu")
    )
    config = {"plan": plan.model_dump_json(), **protocol.body_config(body or ROUND)}
    arrays = protocol.to_record(model.unpack(model.read()))
    return RecordDict({"arrays": arrays, "config": ConfigRecord(config)})


class Hospital:
    """A real site, answering in this process."""

    def __init__(self, path, rows=300, ages=(20, 90), more="", test_from="3", **terms):
        rng = np.random.default_rng(rows)
        lines = (
            f"{rng.choice(ages)},{rng.choice(['F', 'M'])},{row % 5},{rng.choice(SCHEMA.classes)}\n"
            for row in range(rows)
        )
        (path / "data").mkdir(parents=True)
        (path / "data" / f"{path.name}.csv").write_text(f"age,sex,day,y\n{''.join(lines)}{more}")
        self.folder = path / "site"
        self.config = {"name": "a", "data": str(path / "data"), "folder": str(self.folder)}
        self.config |= {"label": "y", "time": "day", "test_from": test_from}
        self.config |= Terms(allow_unmasked=True, **terms).node_config()

    def ask(self, kind, body=None, run="first", schema=SCHEMA, **settings):
        allow_messages()
        schema = (
            None
            if kind
            in (
                queries.JOIN.kind,
                queries.STATISTICS.kind,
                queries.RANGES.kind,
                queries.MOMENTS.kind,
            )
            else schema
        )
        plan = Plan(settings=Settings(**SETTINGS | settings), run=run, data_schema=schema)
        metadata = Metadata(1, "1", 1, 2, "", "", 0.0, 1e12, kind)
        message = Message(content(plan, body), metadata=metadata)
        return app(message, Context(1, 2, self.config, RecordDict(), {}))

    def whole_run(self, **settings):
        """Every field of every reply."""
        return [fields(self.ask(kind, body, **settings)) for kind, body in QUESTIONS]

    @property
    def ledger(self):
        return Ledger.read(self.folder)


def fields(reply):
    if reply.has_error():
        return {"error": (reply.error.code, reply.error.reason)}
    return {
        f"{record}/{name}": getattr(value, "data", value)
        for record, values in reply.content.items()
        for name, value in values.items()
    }
