"""Two clean sites, changes to their tables, and what a federation makes of them."""

import numpy as np
import pandas as pd

from fedshift.aggregation.sums import summed
from fedshift.data.schema.agreement import agree, notes
from fedshift.data.schema.description import by_name, describe
from fedshift.data.sources import load_sites
from fedshift.protocol import Plan
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift.shift.cautions import gathered
from fedshift_client.simulated import Simulation
from tables import model_inputs


def base(rows, seed):
    rng, y = np.random.default_rng(seed), np.arange(rows) % 2
    x, z = (50 + 20 * y + rng.normal(0, 5, rows)).round(2), rng.normal(size=rows).round(2)
    return pd.DataFrame({"id": [f"p{seed}-{n}" for n in range(rows)], "x": x, "z": z, "y": y})


def as_csv(table, path):
    table.to_csv(path.with_suffix(".csv"), index=False)


class Federation:
    """What sites make of their files, up to the first round."""

    def __init__(self, path, **given):
        values = Settings(dataset=str(path), **{"label": "y", "id": "id"} | given)
        self.sites = load_sites(values)
        told = {
            node.name: describe(node.site, telling=node.home.telling(node.privacy.telling))
            for node in self.nodes(values)
        }
        joined = {n: t[0] for n, t in told.items()}, summed(by_name(*t) for t in told.values())
        self.schema = agree(*joined)
        self.notes = " ".join(notes(*joined, self.schema))
        nodes = self.nodes(values.model_copy(update={"holdout": 0}), self.schema)
        self.cautions = gathered({n.name: n.home.cautions(n) for n in nodes}, simulated=True)
        self.columns = {column.name: column for column in self.schema.columns}

    def nodes(self, values, schema=None):
        plan = Plan(settings=values, run="run", data_schema=schema)
        simulation = Simulation(self.sites, CarriedStore())
        return [simulation.outbox(at, plan).node for at in range(len(self.sites))]

    @property
    def inputs(self):
        return model_inputs(self.sites, self.schema)

    @property
    def warning(self):
        [caution] = self.cautions
        return str(caution)


def labels(*names):
    return lambda table: table.assign(y=np.array(names, object)[table.y])


def cells(column, rows, value):
    def change(table):
        table = table.astype({column: object})
        table.loc[rows, column] = value
        return table

    return change


def coded(*codes):
    return lambda table: table.assign(x=np.resize(codes, len(table)))
