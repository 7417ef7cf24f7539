"""The one way out of a node. Here alone is it decided what is noised, held back and masked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import RecordDict

from fedshift import protocol, queries
from fedshift.data.deal.splits import Cut
from fedshift.errors import InputError, Refusal, RunError
from fedshift.node.node import Home, Masked, Node, Privacy
from fedshift.privacy.dp.budget import Budget
from fedshift.privacy.dp.ledger import SeededAccount, SiteAccount
from fedshift.privacy.noise import Noise
from fedshift.privacy.secure import steps
from fedshift.protocol import Body, Plan
from fedshift.queries.join import named
from fedshift.queries.query import Query, Reply
from fedshift.runs.defaults import check_plugins
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift_client.privacy.keyring import site_masker
from fedshift_client.privacy.masker import Masker, simulated_masker
from fedshift_client.privacy.terms import Terms


@dataclass
class Outbox:
    node: Node
    masker: Masker | None
    keeps: Callable[[Query[Any]], bool] = lambda query: False  # its whole answer, at home
    _last: dict[object, Reply] = field(default_factory=dict)

    def answer(self, kind: str, asked: RecordDict) -> RecordDict:
        if kind in steps.STEPS:
            if not self.masker:
                raise Refusal("This run has no secure sums.")
            return self.masker.step(kind, protocol.config_of(asked))
        query = queries.BY_KIND[kind]
        request = query.request_of(asked)
        if not self.masker or query is queries.PAGE:  # which has no sums
            return self._reply(query, request, asked).content()
        if query is queries.PERIODS:
            own, key = self._reply(query, request, asked).own, {"voucher": self.masker.voucher()}
            return protocol.content_of({}, own and own.model_copy(update=key))
        if query is queries.JOIN:
            return _with_key(self._reply(query, request, asked), self.masker)
        config, shapes = protocol.config_of(asked), query.shapes(request, self.node.plan)
        # A sum in parts asks again, and a site's own result takes long.
        digest = query.Own and steps.asked_digest(kind, config, asked.array_records, "")
        reply = self._last.get(digest) or self._reply(query, request, asked)
        self._last = {digest: reply} if digest else {}
        if not (reply.sums or reply.own or steps.is_step(config)):
            return RecordDict()
        try:  # since no one else can
            query.checked(reply.sums, shapes, exact=not isinstance(self.node.privacy, Noise))
        except ValueError as error:
            raise RunError(str(error)) from None
        return self.masker.mask(query, asked, reply)

    def _reply(self, query: Query[Any], request: Body, asked: RecordDict) -> Reply:
        if isinstance(noise := self.node.privacy, Noise):
            if query.sends_noised is None:
                raise Refusal(f"Under --epsilon it does not answer {query.kind}: it has no noise.")
            reply = query.noised(self.node, request, asked, noise)
        elif query.sends is None:
            raise Refusal(f"It answers {query.kind} only under --epsilon.")
        else:
            reply = query.answer(self.node, request, asked)
        if self.keeps(query):
            return Reply()
        if not (self.masker and query.Own and reply.own) or query is queries.PERIODS:
            return reply
        own = None if self.node.settings.withholds else query.coarse(self.node, reply.own)
        return Reply(reply.sums | query.totals(request, reply.own), own)


def exact_privacy(settings: Settings) -> Privacy:
    return Masked() if settings.masked else Privacy()


def simulated_outbox(home: Home, plan: Plan) -> Outbox:
    settings, name, privacy = plan.settings, home.site.name, exact_privacy(plan.settings)
    if settings.epsilon is not None:
        account = SeededAccount(Budget(settings.epsilon, settings.delta), settings.seed, name)
        privacy = Noise(account, queries.sharing, guarded=False)
    masker = simulated_masker(plan.run, name) if settings.secure else None
    return Outbox(Node(home, plan, privacy), masker)


def site_outbox(home: Home, plan: Plan, config: Mapping[str, Any]) -> Outbox:
    """The plan has met the site's terms."""
    settings, terms, privacy = plan.settings, Terms.of(config), exact_privacy(plan.settings)
    if settings.epsilon is not None:
        _check_noise_holds(home, plan)
        budget, folder = Budget(settings.epsilon, settings.delta), Path(config["folder"])
        account = SiteAccount(budget, plan.run, folder, terms.max_epsilon)
        privacy = Noise(account, queries.sharing, guarded=True)
    node, masker = Node(home, plan, privacy), None
    if node.settings.masked:
        assert isinstance(home.store, FolderStore)
        masker = site_masker(home.store.root, plan.run, config, terms)
    return Outbox(node, masker, partial(terms.keeps, settings, home.site))


def _with_key(joined: Reply, masker: Masker) -> RecordDict:
    """Names, and the shapes of the sums to come. A digest of counts would give them back."""
    told = {
        "voucher": masker.voucher(),
        "shapes": {name: np.shape(array) for name, array in named(joined).items()},
        "disclosure": joined.own.disclosure.model_copy(update={"digest": ""}),
    }
    return protocol.content_of({}, joined.own.model_copy(update=told))


def _check_noise_holds(home: Home, plan: Plan) -> None:
    """Every refusal here follows from settings alone, so the coordinator may read it."""
    settings, site = plan.settings.model_copy(update=home.own_settings), home.site
    try:
        check_plugins(settings)
    except InputError as error:
        raise Refusal(str(error)) from None
    cut_by_share = settings.time and not Cut.of(settings.time, settings.test_from).start
    if cut_by_share and site.train.pool is site.test.pool:
        raise Refusal(
            "--epsilon cannot hold: it splits its rows at a share, so one row can move others "
            "across the split. It must start with a time as --test-from."
        )
    if plan.data_schema and plan.data_schema.encoder:
        plan.data_schema.encoder.check()  # now, and not once a row needs it
