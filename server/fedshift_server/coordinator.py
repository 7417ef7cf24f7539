"""One run, from joining to the finished run folder, on any Flower grid."""

import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from flwr.serverapp import Grid

from fedshift import protocol, queries, report
from fedshift.data.schema.agreed import Schema
from fedshift.errors import FedshiftError
from fedshift.learning.schedule import cosine
from fedshift.methods.method import overrides
from fedshift.protocol import Instruction, Plan, Update
from fedshift.runs.checkpoint import Checkpoint, Progress
from fedshift.runs.defaults import method_of, resolve
from fedshift.runs.folder import CHECKPOINT, EVENTS, METRICS, SUMMARY, RunFolder
from fedshift.runs.records import Event, Listener, RoundRecord, Summary
from fedshift.runs.resuming import recorded
from fedshift.runs.store import FolderStore
from fedshift.settings import Settings
from fedshift.shift.cautions import lines
from fedshift.tracking import tracked
from fedshift_server.admission import Admission
from fedshift_server.estimation import Estimation
from fedshift_server.federation import MOST_TRIES, GivenUp, Member
from fedshift_server.preparing import checks
from fedshift_server.preparing.encoding import encoding, with_encoder, with_same_encoder
from fedshift_server.privacy.policy import Privacy
from fedshift_server.results import Results
from fedshift_server.roster import Roster
from fedshift_server.rounds import Rounds

LARGEST_WEIGHT = 1e4

ReportWriter = Callable[[RunFolder, Summary], None]


class Coordinator:
    """Runs the folder's settings, from its checkpoint if it has one."""

    def __init__(
        self,
        grid: Grid,
        folder: RunFolder,
        listener: Listener | None = None,
        roster: Roster | None = None,
        started: float | None = None,
    ) -> None:
        self.folder, self.listener, self.asked = folder, listener, folder.settings()
        self.roster, self.privacy = roster or Roster(), Privacy(self.asked)
        self.name, self.started = "", started or time.monotonic()
        self.federation = self.privacy.federation(grid, *self.roster.limits(self.asked), self._warn)
        self.admission = Admission(self.federation, self.roster, self.privacy)
        self._last_saved, self._given_up, self._until_the_end = -math.inf, 0, ExitStack()

    @property
    def phases(self) -> list[Callable[[], None]]:
        """A resumed run goes through them all, and each takes from the checkpoint what it has."""
        return [self._join, self._prepare, self._encode, self._train, self._calibrate, self._finish]

    def run(self, write_report: ReportWriter | None = None) -> Summary:
        try:
            with self._until_the_end:
                for phase in self.phases:
                    phase()
                if self.settings.report:
                    self._stage("Writing the report")
                    (write_report or report.write_run_report)(self.folder, self.summary)
                self.folder.write_record(SUMMARY, self.summary)
                return self.summary
        except BrokenPipeError:  # whoever read the output has gone
            raise
        except OSError as error:
            raise self._failed(self.folder.stopped_by(error)) from error
        except FedshiftError as error:
            self._failed(error)
            raise

    def _failed(self, error: FedshiftError) -> FedshiftError:
        with suppress(OSError):  # the disk may be full
            self._tell(Event(kind="failed", text=str(error), exit_status=error.exit_status))
        return error

    def _join(self) -> None:
        """Agree on the schema."""
        path, federation = self.folder.path / CHECKPOINT, self.federation
        self.saved = saved = Checkpoint.read(path) if path.exists() else None
        before = saved.progress if saved else None
        self.name = before.run if before else _new_name(self.folder)
        self.folder.rewind(before.round if before else 0)
        self._stage(f"Resuming after round {before.round}" if before else "Waiting for sites")
        if before:
            federation.members = {
                n: Member(n, None, digest, labelled=n in before.counted)
                for n, digest in before.nodes.items()
            }
        asked = self.asked
        self._announce(asked, before.data_schema if before else None)
        schema = self.admission.open(asked)
        schema = with_same_encoder(schema, asked) if before else with_encoder(schema, asked)
        self._announce(asked, schema)
        self.progress = before or Progress(run=self.name, data_schema=schema)
        self.progress.data_schema = schema

    def _prepare(self) -> None:
        """Count labels, choose what the settings left open, and build the model."""
        from fedshift_server.preparing.start import start_of

        federation, progress, saved = self.federation, self.progress, self.saved
        schema = progress.data_schema
        counting = self.privacy.counting(federation, progress)
        census = counting.census(early=False)
        sizes = len(federation.ranked()), int(census.counts.sum()), len(schema.classes)
        self.settings = settings = resolve(self.asked, schema.shape, *sizes)
        self.start = start = start_of(settings, schema, self.privacy, bool(saved), self._warn)
        progress.data_schema = schema = start.schema
        self.rounds = Rounds(method_of(settings), start.layout, start.weights, LARGEST_WEIGHT)
        checks.check_model(settings, self.rounds)
        self.folder.write_settings(settings)
        self._announce(settings, schema)
        progress.settings, progress.data = recorded(settings), self.roster.data
        if saved:
            self.started -= progress.seconds
            federation.bytes_received = progress.bytes_sent
            federation.dropped.update(progress.dropped)
            self.rounds.model = {name: saved.model[name] for name in start.weights}
            self.rounds.restore(saved.state, progress.accepted)
        else:
            self.roster.check(self.rounds, self.folder.path)
            usual = checks.warnings(self.rounds.method, census, schema.classes)
            for warning in (*self.privacy.warnings(census), *usual):
                self._warn(warning)
        self.estimation = Estimation(federation, self.rounds, progress, counting, self._stage)

    def _encode(self) -> None:
        if not (encoder := self.progress.data_schema.encoder):
            return
        if not self.federation.may_ask(queries.ENCODE):  # progress would count a site's rows
            return self._stage(f"The first round takes longer: it encodes with {encoder}")
        self._stage(f"Encoding with {encoder}")
        for share in encoding(self.federation):
            self._tell(Event(kind="stage", text=f"Encoding: {share:.0%}", share=share))

    def _train(self) -> None:
        settings, counts, stepped = self.settings, self.estimation.labels.counts, True
        self._stage(
            f"{settings.method} with {settings.model} on {settings.nodes} sites: "
            f"{int(counts.sum()):,} training rows of {len(counts)} classes"
        )
        tracking = tracked(self.folder, self.name, self.listener, self._warn)
        self.listener = self._until_the_end.enter_context(tracking)
        while self.progress.round < settings.rounds or not stepped:
            stepped = self._step()

    def _step(self) -> bool:
        """The next round, and what is due before it. False if it was given up."""
        settings, number, record = self.settings, self.progress.round + 1, None
        rounds = max(settings.rounds, number)
        self._roll_call()
        with self._going_on():
            if self.estimation.before_round(number):
                self._checkpoint()  # so that a resumed run asks for no ratio twice
        with self._going_on():
            record = self._round(number)
        self.progress.round = number
        if record is None:
            self._checkpoint()
            return False
        if settings.eval_every and (number == rounds or number % settings.eval_every == 0):
            record.accuracy, record.worst_node_accuracy = self.estimation.inquiry().accuracies()
        self.folder.append(METRICS, record)
        pause = self.roster.between_checkpoints(settings, self.privacy)
        if number == rounds or time.monotonic() - self._last_saved >= pause:
            self._checkpoint()
            self._last_saved = time.monotonic()
        self._tell(Event(kind="round", record=record, rounds=rounds))
        return True

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        """Past a total that is lost, unless that keeps happening."""
        try:
            yield
        except GivenUp as error:
            self._given_up += 1
            if self._given_up > MOST_TRIES:
                raise
            self._warn(f"{error} The run goes on without that total.")

    def _calibrate(self) -> None:
        self._roll_call()
        self._stage("Calibrating")
        while True:
            trained = self.rounds.model, self.rounds.accepted
            with self._going_on():
                if overrides(self.rounds.method, "after_training", "final_step"):
                    self._after_training()
                self.inquiry, self.request = self.estimation.conclude()
                return
            self.rounds.model, self.rounds.accepted = trained
            self._step()  # sites will answer again about another model

    def _after_training(self) -> None:
        """Its result is in no checkpoint, so a run that resumes or goes on takes it afresh."""
        rounds, members, query = self.rounds, self.federation.labelled(), queries.AFTER_TRAINING
        number, census = self.progress.round + 1, self.estimation.census.parts()
        told = Instruction(round=number, lr=self.settings.lr, census=census)
        kept = {member: rounds.kept(member) for member in members}
        total, senders = self.federation.total(
            self.federation.query(query, told, members, rounds.records(len(members)), kept),
            lambda _, content: query.checked(protocol.sums_of(content), {}, exact=True),
        )
        self.progress.concluded = [member.name for member in senders]
        self._checkpoint()  # for a site that misses the end
        rounds.conclude(number, total, senders, len(members))

    def _round(self, number: int) -> RoundRecord:
        begun, settings, rounds = time.perf_counter(), self.settings, self.rounds
        rate, members = settings.lr, self.federation.labelled()
        estimation = self.estimation
        if settings.schedule == "cosine":
            rate = cosine(rate, (min(number, settings.rounds) - 1) / settings.rounds)
        census, early = estimation.census.parts(), estimation.early
        told = Instruction(round=number, lr=rate, census=census, zeta=estimation.zeta, early=early)
        kept = {member: rounds.kept(member) for member in rounds.sample(number, members)}
        records = rounds.records(len(members))
        total, senders = self.federation.total(
            self.federation.query(queries.TRAIN, told, list(kept), records, kept),
            lambda member, content: rounds.checked(Update.read(content), member),
        )
        rounds.check_total(total, len(senders))
        rounds.advance(number, total, senders, len(members))
        loss, seconds = float(total["loss"]) / len(senders), time.perf_counter() - begun
        return RoundRecord(round=number, loss=loss, nodes=len(senders), seconds=seconds)

    def _roll_call(self) -> None:
        self.admission.admit_latecomers()
        names = [member.name for member in self.federation.labelled()]
        if not set(self.progress.counted) <= set(names):
            self.rounds.node_left()
        self.progress.counted = names

    def _finish(self) -> None:
        """Each node works out its own answer. The coordinator records what it may know of them."""
        settings, schema, request = self.settings, self.progress.data_schema, self.request
        self._stage("Evaluating" if settings.adapt == "none" else "Adapting and evaluating")
        total = self.inquiry.put(queries.FINISH, request, self.federation.ranked())
        total = self.privacy.results(total, self.roster.folder(self.folder.path))
        results = Results(total, self.progress, self.inquiry.census.counts, self.roster)
        card = request.card(settings, schema, self.rounds.own)
        general = card.cautions() if settings.adapt != "none" or schema.may_lack_classes else ()
        cautions = [*general, *results.cautions()]
        for line in lines(cautions):
            self._tell(Event(kind="caution", text=line))
        self._update_progress()
        card.write(self.start.frozen | self.rounds.model, FolderStore(self.folder.path))
        self.folder.write_nodes(results.nodes())
        self.folder.write_scores(results.scores(request.tallied))
        figures = results.figures(self.folder.rounds()) | self.privacy.spent()
        self.summary = Summary(
            method=settings.method, seed=settings.seed, warnings=cautions, **figures
        )

    def _announce(self, settings: Settings, schema: Schema | None) -> None:
        out = str(shared) if (shared := self.roster.folder(self.folder.path)) else None
        self.admission.schema = schema
        self.federation.announce(
            Plan(settings=settings, run=self.name, out=out, data_schema=schema)
        )

    def _update_progress(self) -> None:
        progress, federation = self.progress, self.federation
        progress.seconds = time.monotonic() - self.started
        progress.bytes_sent, progress.dropped = federation.bytes_received, dict(federation.dropped)
        progress.nodes = {name: str(member.digest) for name, member in federation.members.items()}
        progress.accepted = dict(self.rounds.accepted)

    def _checkpoint(self) -> None:
        self._update_progress()
        checkpoint = Checkpoint(self.progress, self.rounds.model, self.rounds.saved())
        checkpoint.write(self.folder.path / CHECKPOINT)
        self.folder.forget_replaced()
        # Only now may the nodes forget the state that the checkpoint before this one needs.
        self.rounds.pinned = dict(self.progress.accepted)

    def _warn(self, text: str) -> None:
        self._tell(Event(kind="warning", text=text))

    def _stage(self, text: str) -> None:
        self._tell(Event(kind="stage", text=text))

    def _tell(self, event: Event) -> None:
        event = self.roster.stamped(event, self.name)
        self.folder.append(EVENTS, event)
        if self.listener:
            self.listener(event)


def _new_name(folder: RunFolder) -> str:
    """Each site names its folder for the run with it, so it has the date, and is unique."""
    name = folder.path.name[:30]
    dated = name if name.startswith(time.strftime("%Y%m%d")) else f"{name}-{time.strftime('%F')}"
    return f"{dated}-{secrets.token_hex(4)}"
