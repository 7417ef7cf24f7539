"""Joining: a site's names, the sums from which the schema follows, and why a site is left out."""

from pydantic import Field

from fedshift.aggregation.sums import Shapes
from fedshift.data.schema.description import Disclosure, by_name, describe
from fedshift.data.sites import Site
from fedshift.node.node import Node
from fedshift.privacy.dp import survey
from fedshift.privacy.noise import Noise
from fedshift.protocol import Body, Content, Introduction
from fedshift.queries.query import Query, Reply
from fedshift.settings import DATASETS
from fedshift.support.arrays import Weights
from fedshift.support.randomness import Randomness


class Join(Query[Body]):
    """The sums follow the order of the names. A masking site keeps them for `Statistics`."""

    kind, topic, doing = "query.join", "joining", "Joining"
    sends = ""  # `client check` shows the reply itself
    sends_noised = (
        "The site's name, and its column names or the shape of its arrays. The class names, "
        "category names and image size that many rows share, chosen by noised counts."
    )
    takes, purpose = Body, "names"

    def answer(self, node: Node, request: Body, content: Content) -> Reply:
        site = Site(node.name, node.part().training, node.site.test)
        late, telling = node.plan.data_schema is not None, node.home.telling(node.privacy.telling)
        told, sums = describe(site, late, telling)
        return Reply(sums, _introduction(node, told))

    def noised(self, node: Node, request: Body, content: Content, noise: Noise) -> Reply:
        def names(deviation: float, random: Randomness) -> object:
            chance = noise.account.budget.stray_chance
            told = survey.introduce(node.site, deviation, chance, random, noise.guarded)
            return told.model_dump(mode="json")

        told = Disclosure.model_validate(noise.once("names", names))
        if node.settings.dataset in DATASETS:  # everyone knows their classes
            told = told.model_copy(update={"classes": node.site.train.classes})
        return Reply(own=_introduction(node, told))


class Statistics(Query[Body]):
    """Its shapes are all that the sites named on joining."""

    kind, topic, sends = "query.statistics", "joining", ""
    takes, wide, padded = Body, True, True

    def answer(self, node: Node, request: Body, content: Content) -> Reply:
        return Reply(named(Join().answer(node, request, content)))

    def checked(self, sums: Weights, shapes: Shapes, exact: bool) -> Weights:
        return sums  # as `by_name` has


class Notice(Body):
    text: str = Field(max_length=2000)


class Notify(Query[Notice]):
    kind, topic, sends, sends_noised = "query.notice", "a notice", "", ""
    takes = Notice

    def answer(self, node: Node, request: Notice, content: Content) -> Reply:
        cure = "Once that is mended, this site joins at the next round."
        node.home.log("failed", f"{request.text} {cure}")
        return Reply()

    def noised(self, node: Node, request: Notice, content: Content, noise: Noise) -> Reply:
        return self.answer(node, request, content)


def named(joined: Reply) -> Weights:
    """The sums of a reply to `Join`, under names that hold at every site."""
    return by_name(joined.own.disclosure, joined.sums) if joined.sums else {}


def _introduction(node: Node, told: Disclosure) -> Introduction:
    return Introduction(name=node.name, disclosure=told, federation_size=node.home.federation_size)
