"""One run, from joining to the finished run folder, on any Flower grid."""

import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from flwr.serverapp import Grid

from fedshift import protocol, report
from fedshift.errors import FedshiftError
from fedshift.learning.schedule import cosine
from fedshift.protocol import Instruction, Plan, Update
from fedshift.runs import totals
from fedshift.runs.checkpoint import Checkpoint, Progress
from fedshift.runs.defaults import method_of, resolve
from fedshift.runs.folder import CHECKPOINT, EVENTS, METRICS, SUMMARY, RunFolder
from fedshift.runs.private_settings import check_private
from fedshift.runs.records import Event, NodeResults, RoundRecord, Summary
from fedshift.runs.resuming import recorded
from fedshift.runs.store import FolderStore
from fedshift.shift.cautions import gathered, lines
from fedshift.shift.weights import shares
from fedshift.support import stamps
from fedshift.tracking import tracked
from fedshift_server import checks
from fedshift_server.admission import Admission, Enrolled
from fedshift_server.counting import Counting
from fedshift_server.encoding import encoding, with_encoder, with_same_encoder
from fedshift_server.estimation import Estimation
from fedshift_server.federation import Federation, Member
from fedshift_server.rounds import Rounds
from fedshift_server.secure import SecureFederation
from fedshift_server.summary import summarise
from fedshift_server.survey import Survey

LARGEST_WEIGHT = 1e4

Listener = Callable[[Event], None]
ReportWriter = Callable[[RunFolder, Summary], None]


class Coordinator:
    """Runs the folder's settings, from its checkpoint if it has one."""

    def __init__(
        self,
        grid: Grid,
        folder: RunFolder,
        listener: Listener | None = None,
        enrolled: Enrolled | None = None,
        started: float | None = None,
        data: dict[str, str] | None = None,
    ) -> None:
        """`data` has simulated nodes' fingerprints. Real sites check their own."""
        self.data, self.name = data or {}, ""
        self.folder, self.listener, self.settings = folder, listener, folder.settings()
        self.simulated = enrolled is None
        self.started = started or time.monotonic()
        self.federation = (SecureFederation if self.settings.secure else Federation)(
            grid,
            timeout=None if self.simulated else self.settings.round_timeout,
            quorum=1.0 if self.simulated else self.settings.quorum,
            warn=lambda text: self._tell(Event(kind="warning", text=text)),
        )
        self.admission = Admission(self.federation, enrolled, self.settings.secure)

    def run(self, write_report: ReportWriter | None = None) -> Summary:
        try:
            self._join()
            run, warn = self.progress.run, self.federation.warn
            with tracked(self.folder, run, self.listener, warn) as self.listener:
                self._train()
                return self._finish(write_report or report.write_run_report)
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
        from fedshift_server.start import start_of

        path, federation = self.folder.path / CHECKPOINT, self.federation
        saved = Checkpoint.read(path) if path.exists() else None
        before = saved.progress if saved else None
        self.name = name = before.run if before else _new_name(self.folder)
        self.folder.rewind(before.round if before else 0)
        self._stage(f"Resuming after round {before.round}" if before else "Waiting for nodes")
        if before:
            self.admission.schema = before.data_schema
            federation.members = {
                n: Member(n, None, digest, labelled=n in before.counted)
                for n, digest in before.nodes.items()
            }
        if self.settings.epsilon is not None:
            check_private(self.settings)
            self.admission.survey = Survey(federation, self.settings, resumed=bool(before))
        self._announce(name)
        schema = self.admission.open(self.settings.round_timeout)
        schema = (with_same_encoder if before else with_encoder)(schema, self.settings)
        self.admission.schema = schema
        self._announce(name)
        censuses = before.censuses if before else {}
        kept = censuses if self.settings.secure else None
        counting = Counting(federation, len(schema.classes), kept)
        census = counting.census(early=False)
        nodes, rows = len(federation.ranked()), int(census.counts.sum())
        settings = resolve(self.settings, schema.shape, nodes, rows)
        self.start = start = start_of(settings, schema, bool(before), federation.warn)
        self.admission.schema = schema = start.schema
        self.rounds = Rounds(method_of(settings), start.layout, start.weights, LARGEST_WEIGHT)
        checks.check_model(settings, self.rounds, self.simulated)
        self.settings = settings
        self.folder.write_settings(settings)
        self._announce(name)
        self.progress = before or Progress(run=name, data_schema=schema)
        self.progress.censuses, self.progress.data_schema = censuses, schema
        self.progress.settings, self.progress.data = recorded(settings), self.data
        if saved:
            self.started -= self.progress.seconds
            federation.bytes_received = self.progress.bytes_sent
            federation.dropped.update(self.progress.dropped)
            self.rounds.model = {name: saved.model[name] for name in start.weights}
            self.rounds.restore(saved.state, self.progress.accepted)
        else:
            if self.simulated:
                checks.check_room(settings, self.rounds, self.folder.path)
            for warning in checks.warnings(self.rounds.method, census, schema.classes):
                federation.warn(warning)
        if schema.encoder and settings.epsilon is not None:  # progress would count a site's rows
            self._stage(f"The first round takes longer: it encodes with {schema.encoder}")
        elif schema.encoder:
            self._stage(f"Encoding with {schema.encoder}")
            for share in encoding(federation):
                self._tell(Event(kind="stage", text=f"Encoding: {share:.0%}", share=share))
        self.estimation = Estimation(federation, self.rounds, self.progress, counting, self._stage)
        self._stage(
            f"{settings.method} with {settings.model} on {nodes} nodes: "
            f"{rows:,} training rows of {len(schema.classes)} classes"
        )

    def _train(self) -> None:
        settings, rounds = self.settings, self.settings.rounds or 0
        last_saved = -math.inf
        # A resume must not go back: sites refuse to repeat a secure round with other sites, and a
        # private one spends again.
        pause = 0 if settings.withholds and not self.simulated else settings.checkpoint_seconds
        for number in range(self.progress.round + 1, rounds + 1):
            self._roll_call()
            if self.estimation.before_round(number):
                self._checkpoint()  # so that a resumed run asks for no ratio twice
            record = self._round(number)
            if settings.eval_every and (number == rounds or number % settings.eval_every == 0):
                record.accuracy, record.worst_node_accuracy = self.estimation.queries().accuracies()
            self.folder.append(METRICS, record)
            if number == rounds or time.monotonic() - last_saved >= pause:
                self._checkpoint()
                last_saved = time.monotonic()
            self._tell(Event(kind="round", record=record, rounds=rounds))

    def _round(self, number: int) -> RoundRecord:
        begun, settings, rounds = time.perf_counter(), self.settings, self.rounds
        rate, members = settings.lr or 0.0, self.federation.labelled()
        estimation = self.estimation
        if settings.schedule == "cosine":
            rate = cosine(rate, (number - 1) / (settings.rounds or 1))
        told = Instruction(number, rate, estimation.census, estimation.zeta, estimation.early)
        shared = told.config()
        configs = {m: {**shared, **rounds.kept(m)} for m in rounds.sample(number, members)}
        total, senders = self.federation.total(
            self.federation.question(
                protocol.TRAIN, f"round {number}", configs, rounds.records(len(members))
            ),
            lambda member, content: rounds.checked(Update.read(content), member),
        )
        if settings.secure:
            rounds.check_total(total, len(senders))
        rounds.advance(number, total, senders, len(members))
        self.progress.round = number
        loss, seconds = float(total["loss"]) / len(senders), time.perf_counter() - begun
        return RoundRecord(round=number, loss=loss, nodes=len(senders), seconds=seconds)

    def _roll_call(self) -> None:
        self.admission.admit_latecomers()
        names = [member.name for member in self.federation.labelled()]
        if not set(self.progress.counted) <= set(names):
            self.rounds.node_left()
        self.progress.counted = names

    def _finish(self, write_report: ReportWriter) -> Summary:
        settings, schema = self.settings, self.progress.data_schema
        self._roll_call()
        self._stage("Calibrating")
        queries, request = self.estimation.conclude()
        self._stage("Evaluating" if settings.adapt == "none" else "Adapting and evaluating")
        nodes, cautions = [], [] if settings.adapt == "none" else list(request.rule.cautions())
        looks_in = self.simulated and settings.epsilon is not None
        found = queries.outcomes(request, self.folder.path if looks_in else None)
        outcomes, scores, undisclosed = found.disclosed, found.scores, found.undisclosed
        for member, outcome in outcomes.items():
            estimated = self.progress.test_priors.get(member.name) or None
            own = {"node": member.name, "estimated_mix": estimated}
            nodes.append(outcome.result.model_copy(update=own))
        cautions += gathered({m.name: o.cautions for m, o in outcomes.items()}, self.simulated)
        cautions += totals.counted_cautions(undisclosed)
        for line in lines(cautions):
            self._tell(Event(kind="caution", text=line))
        self._update_progress()
        card = request.card(settings, schema, self.rounds.private)
        card.write(self.start.frozen | self.rounds.model, FolderStore(self.folder.path))
        results = NodeResults(
            classes=list(schema.classes),
            nodes=nodes or [totals.all_sites(undisclosed, queries.census.counts)],
            withheld=[member.name for member in found.withheld],
            totals_only=not nodes,
        )
        self.folder.write_nodes(results)
        scores.real_sites |= not self.simulated
        self.folder.write_scores(scores)
        pooled, rounds = shares(queries.census.counts), self.folder.rounds()
        summary = summarise(settings, self.progress, nodes, undisclosed, rounds, pooled, cautions)
        if settings.report:
            self._stage("Writing the report")
            write_report(self.folder, summary)
        self.folder.write_record(SUMMARY, summary)
        return summary

    def _announce(self, run: str) -> None:
        out = str(self.folder.path.resolve()) if self.simulated else None
        plan = Plan(settings=self.settings, run=run, out=out, data_schema=self.admission.schema)
        self.federation.common_config = {"plan": plan.model_dump_json()}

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

    def _stage(self, text: str) -> None:
        self._tell(Event(kind="stage", text=text))

    def _tell(self, event: Event) -> None:
        if not self.simulated:
            event = event.model_copy(update={"time": stamps.now(), "run": self.name})
        self.folder.append(EVENTS, event)
        if self.listener:
            self.listener(event)


def _new_name(folder: RunFolder) -> str:
    """Each site names its folder for the run with it, so it has the date, and is unique."""
    name = folder.path.name[:30]
    dated = name if name.startswith(time.strftime("%Y%m%d")) else f"{name}-{time.strftime('%F')}"
    return f"{dated}-{secrets.token_hex(4)}"
