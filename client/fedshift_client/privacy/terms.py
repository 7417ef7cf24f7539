"""What a real site agrees to, whatever the coordinator asks. It checks every message."""

import json
import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict

from fedshift import methods, queries
from fedshift.data.sites import Site
from fedshift.errors import InputError, Refusal
from fedshift.privacy.small_counts import FEWEST_ROWS
from fedshift.protocol import Plan, read_plan
from fedshift.queries.query import Query
from fedshift.settings import ESTIMATORS, Settings
from fedshift.support import plugins
from fedshift.support.spelling import key

KEY = "terms"  # of the node config


class Terms(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    allow: frozenset[str] = frozenset()  # code that the coordinator may name
    offer: frozenset[str] = frozenset()  # columns that it may name for the monitor
    encoder: str | None = None  # the site's own copy of the one encoder that it runs
    pins: frozenset[str] = frozenset()  # the only peers to share a secure sum with, if any
    allow_unmasked: bool = False
    require_secure: bool = False
    min_sites: int | None = None  # in any sum that it joins
    keep_results_private: bool = False
    max_epsilon: float | None = None  # over all runs; the ledger holds each release to it

    @classmethod
    def of(cls, node_config: Mapping[str, Any]) -> "Terms":
        return cls.model_validate_json(node_config.get(KEY, "{}"))

    def node_config(self) -> dict[str, str]:
        return {KEY: self.model_dump_json()}

    @contextmanager
    def applied(self, plan_text: str) -> Iterator[Plan]:
        """The plan, if it meets the terms, for a block in which only allowed code can be loaded."""
        with plugins.allowing(self.allow | {self.encoder} if self.encoder else self.allow):
            # As text, since validating a setting may look at what it names.
            for kind, name in _foreign_names(json.loads(plan_text)["settings"]):
                plugins.permit(name, kind)
            plan = read_plan(plan_text)
            self.check(plan)
            yield self._with_own_encoder(plan)

    def _with_own_encoder(self, plan: Plan) -> Plan:
        """The coordinator's name for the encoder is never fetched or opened."""
        if not (self.encoder and (schema := plan.data_schema) and schema.encoder):
            return plan
        try:
            encoder = schema.encoder.found_at(self.encoder)
        except InputError as error:
            logging.getLogger("flwr").warning("%s", error)  # it names this site's paths
            raise Refusal(
                f"It lacks the run's encoder, {schema.encoder}. Its operator can name that, or a "
                "copy of it, with `fedshift client start --encoder`."
            ) from None
        schema = schema.model_copy(update={"encoder": encoder})
        return plan.model_copy(update={"data_schema": schema})

    def check(self, plan: Plan) -> None:
        """Raises a `Refusal`, which the coordinator sees, for a run that breaks a term."""
        if plan.settings.encoder and not self.encoder:
            raise _not_agreed("It has agreed to no encoder.", "--encoder", plan.settings.encoder)
        if self.max_epsilon is not None and plan.settings.epsilon is None:
            raise Refusal("It sends nothing without noise (--max-epsilon). Run with --epsilon.")
        if plan.settings.secure:
            return
        for flag in self.secure_flags():
            raise Refusal(f"It discloses no result of its own (--{flag}). Run with --secure.")
        if plan.settings.unmasked and not self.allow_unmasked:
            raise Refusal(
                "It sends no unmasked sums. Run without --unmasked, or have its operator add "
                "--allow-unmasked to `fedshift client start`."
            )

    def check_columns(self, named: Iterable[str]) -> None:
        """Weights or marks from a column of the coordinator's choice would give its cells away."""
        for column in named:
            if key(column) not in map(key, self.offer):
                raise _not_agreed("It has not offered that column.", "--offer", column)

    def keeps(self, settings: Settings, site: Site, query: Query[Any]) -> bool:
        """Its sums stay at home too, or the others' own results would give these back."""
        few = not settings.noised and 0 < len(site.test) < FEWEST_ROWS
        private = self.keep_results_private and not (settings.secure and query is queries.RATIO)
        return bool(query.Own and (few or private))

    def secure_flags(self) -> list[str]:
        """Those that only a secure run can honour."""
        flags = {"require-secure": self.require_secure, "min-sites": self.min_sites}
        return [flag for flag, given in (flags | {"pin": self.pins}).items() if given]


def check_text(offered: str | None, asked: str | None) -> None:
    """A site alone decides which of its columns an encoder may read."""
    if asked and key(asked) != key(offered or ""):
        raise _not_agreed("It has not offered that column's text.", "--text", asked)
    if offered and not asked:
        raise Refusal(f"It has a column of text. Run with --text {shlex.quote(offered)}.")


def _not_agreed(fault: str, flag: str, value: str) -> Refusal:
    added = shlex.join([flag, value])
    return Refusal(f"{fault} Its operator can, by adding {added} to `fedshift client start`.")


def _foreign_names(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """What the settings name that is no part of fedshift, each with its kind."""
    ours = {"method": methods.BUILT_IN, "estimator": ESTIMATORS}
    for kind, name in settings.items():
        if kind in ours and name is not None and str(name).lower() not in ours[kind]:
            yield kind, str(name)
        elif kind in (*plugins.OBJECT_SETTINGS, "partition") and ":" in str(name):
            yield kind.replace("_", " "), str(name)
