"""model.json: all that a stored model needs in order to predict by itself."""

from safetensors.numpy import save

from fedshift.data.schema import Schema
from fedshift.data.tables.options import AS_GUESSED, Reading
from fedshift.formats import Format
from fedshift.runs.folder import MODEL, MODEL_CARD
from fedshift.runs.store import Store
from fedshift.shift.rule import Rule
from fedshift.support.arrays import Weights


class ModelCard(Rule):
    format: int = Format.CARD.version
    model: str
    seed: int
    data_schema: Schema
    label: str | None
    id: str | None
    site: str | None = None
    time: str | None = None
    reading: Reading = AS_GUESSED
    trained_prior: list[float]  # what the raw output refers to; calibrated output, to uniform
    needs_site: bool  # the shared model lacks the layers that stay at each site
    histograms: list[list[list[float]]] | None = None  # by class, column and bin, over all sites

    def write(self, weights: Weights, store: Store) -> None:
        store.write(MODEL, save(weights))
        store.write(MODEL_CARD, self.model_dump_json(indent=2).encode())
