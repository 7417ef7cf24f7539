"""`monitor`: what each kind of label may do, the flags, the files and the page."""

import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.special import softmax

import fedshift
from fedshift.__main__ import main
from fedshift.errors import InputError
from fedshift.monitoring.labels import Band, Labels
from fedshift.monitoring.track import Track
from fedshift.shift.cell import Cell
from fedshift.shift.safeguards.evidence import Evidence
from fedshift.shift.safeguards.history import History
from fedshift_sim import simulate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NOWCAST = ["nowcast", "nowcast_low", "nowcast_high"]
NAMED = {"label": "y", "site": "site", "time": "day"}
FLAGS = ["--scores", "p_ill", "--label", "y", "--site", "site", "--time", "day"]


def visits(shares, rows=200, sites="abc", seed=0, apart=3.0):
    """A month from January 2024 for each share. `p_ill` is right where 10% are ill."""
    rng, frames = np.random.default_rng(seed), []
    for month, share in enumerate(shares):
        ill = rng.random(count := rows * len(sites)) < share
        fever = rng.normal(apart * ill)
        logits = np.column_stack([0 * fever, apart * (fever - apart / 2) - np.log(9)])
        first = pd.Timestamp("2024-01-01") + pd.DateOffset(months=month)
        columns = {
            "site": np.repeat([*sites], rows),
            "day": first + pd.to_timedelta(rng.integers(28, size=count), "D"),
            "fever": fever.round(3),
            "sex": rng.choice([*"fm"], count),
            "p_ill": softmax(logits, axis=1)[:, 1].round(5),
            "y": np.where(ill, "ill", "well"),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def by_scores(rows, **more):
    found = fedshift.monitor(rows, scores="p_ill", **NAMED | more)
    return found[found["class"] == "ill"].set_index(["site", "period"])


def unlabelled_from(rows, day):
    return rows.assign(y=rows.y.where(rows.day < day))


def truth(rows):
    return (rows.y == "ill").groupby([rows.site, rows.day.dt.strftime("%Y-%m")]).mean()


def command(*words, status=0):
    result = CliRunner().invoke(main, ["monitor", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


ROWS = visits([0.1] * 9 + [0.12, 0.3, 0.3])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    quiet = {"workers": 0, "report": False, "rounds": 10, "ignore": "p_ill"}
    return simulate(
        ROWS, out=tmp_path_factory.mktemp("run"), test_from="2024-07-01", **NAMED | quiet
    )


def test_with_every_label_in_it_is_the_count_and_the_network_is_weighted_by_rows(run):
    rows = ROWS[(ROWS.site != "a") | (ROWS.index % 5 == 0)]
    found = run.monitor(rows)
    assert list(found) == [
        "site", "period", "class", "rows", "labelled", "prevalence", "low", "high", *NOWCAST,
        "change", "warnings",
    ]  # fmt: skip
    ill = found[found["class"] == "ill"].set_index(["site", "period"])
    everyone = truth(rows.assign(site=""))
    for name in ("prevalence", "low", "high"):
        np.testing.assert_allclose(ill[name], pd.concat([everyone, truth(rows)]), atol=1e-9)
    later = ill.dropna()
    assert later.index.get_level_values("period").min() == "2024-07"
    assert later.prevalence.between(later.nowcast_low, later.nowcast_high).mean() > 0.9
    assert (later.nowcast - later.prevalence).abs().mean() < 0.025


@pytest.mark.parametrize("with_a_run", [True, False])
def test_no_label_of_a_period_or_a_later_one_moves_its_nowcast(run, with_a_run):
    def nowcasts(rows):
        found = (
            run.monitor(rows, by="sex") if with_a_run else by_scores(rows, by="sex").reset_index()
        )
        return found[NOWCAST][found.period <= "2024-10"], found[NOWCAST][found.period > "2024-10"]

    flipped = ROWS.assign(y=ROWS.y.mask((ROWS.day >= "2024-10") & (ROWS.index % 3 == 0), "ill"))
    (before, after), others = nowcasts(ROWS), (flipped, unlabelled_from(ROWS, "2024-10"))
    for earlier, later in map(nowcasts, others):
        pd.testing.assert_frame_equal(earlier, before)
        assert not later.equals(after)


def test_without_a_new_label_the_first_nowcast_is_what_predict_gives(run):
    new = unlabelled_from(ROWS[ROWS.day >= "2024-07"], "2024-07")
    found, predicted = run.monitor(new).query("site != ''"), run.prevalence_of(new, every="month")
    for name in ("prevalence", "low", "high"):
        apart = np.abs(found[name].to_numpy() - predicted[name].to_numpy())
        assert apart[found.period == "2024-07"].max() < 1e-9 < apart.max() < 0.02


def test_a_track_steadies_the_estimate_until_the_rows_contradict_it():
    # Nine rows are certain, and the tenth gets the prior: s = (ill + (k·0.3 + 10s)/(k + 10))/10.
    def followed(ill):
        probs = np.array([[1.0, 0]] * ill + [[0, 1.0]] * (9 - ill) + [[0.5, 0.5]])
        last, blank = np.array([0.3, 0.7]), History.stored({}, 2)
        found = Evidence.of(Cell(probs), probs, last, 100, blank, None)
        track = Track(last, 100).doubted(probs, found)
        return track.rows, track.shares(probs, found)[0]

    assert followed(3) == pytest.approx((75, (3 + 75 * 0.3 / 85) / (10 - 10 / 85)), abs=1e-3)
    # All nine are ill: each gains log(1/0.3), and chance explains 1/20 of a nat a row.
    rows = 1 / (1 / 75 + 2 * (0.9 * np.log(1 / 0.3) - 1 / 20))
    share = (9 + rows * 0.3 / (rows + 10)) / (10 - 10 / (rows + 10))
    assert followed(9) == pytest.approx((rows, share), abs=2e-3)


@pytest.mark.parametrize("timed", [True, False])
def test_rows_that_the_run_trained_on_are_no_evidence(run, timed, tmp_path):
    known = ROWS[ROWS.day < "2024-07"]
    if not timed:
        settings = {"label": "y", "site": "site", "ignore": "p_ill,day", "rounds": 4, "workers": 0}
        run = simulate(known, out=tmp_path / "run", report=False, **settings)
    for rows, verdict in ((known, "Not known yet."), (ROWS, "reusing old labels.")):
        rows.to_csv(tmp_path / "rows.csv", index=False)
        command(run.folder, tmp_path / "rows.csv", "--time", "day", "--out", tmp_path / "out")
        page = (tmp_path / "out" / "report.html").read_text()
        assert verdict in page and ">2024-06</td>" not in page


def test_late_labels_mend_a_model_that_has_gone_stale():
    rows = visits([0.1] * 3 + [0.4] * 7, apart=0.5)
    errors = [
        (by_scores(each).nowcast.drop("") - truth(rows)).abs().xs("2024-10", level=1).mean()
        for each in (rows, unlabelled_from(rows, "2024-04"))
    ]
    assert errors[0] < 0.06 and errors[1] > 0.15


def test_labels_that_are_no_sample_only_bound_the_share():
    rows = visits([0.1] * 4 + [0.25], apart=1.5)
    only_ill = rows.assign(y=rows.y.where((rows.day < "2024-05") | (rows.y == "ill")))
    found, true = (each.xs("2024-05", level=1) for each in (by_scores(only_ill), truth(rows)))
    assert (found.low.drop("") <= true + 1e-9).all() and (found.high.drop("") >= true).all()
    assert found.prevalence.max() < 0.35 and (found.high > found.low).all()


def test_an_audit_by_hand():
    """Against a nowcast that knows nothing, it is the prediction-powered estimate."""
    probs = np.repeat([[0.8, 0.2], [0.4, 0.6]], 500, axis=0)
    labels, drawn = np.full(1000, -1), np.arange(1000) % 10 == 0
    labels[drawn] = [1] * 20 + [0] * 30 + [1] * 40 + [0] * 10
    vague = Band(np.array([0.5, 0.5]), np.zeros(2), np.ones(2))
    found = Labels(labels, drawn, np.ones(1000)).answer(vague, probs)
    assert found.share[1] == pytest.approx(0.4 + (0.6 - 0.4), abs=0.003)
    misses = (labels[drawn] - probs[drawn, 1]) ** 2
    reach = 2.1 * np.sqrt(0.9 * misses.mean() / 100)
    assert (found.high - found.low)[1] == pytest.approx(2 * reach, rel=0.05)


def test_the_rows_to_label_come_back_as_an_audit(tmp_path):
    rows = visits([0.1] * 4 + [0.4], rows=400, apart=0.8)
    rows.loc[rows.site == "c", "p_ill"] = np.where(rows.y == "ill", 0.999, 0.001)[rows.site == "c"]
    blank, out, file = unlabelled_from(rows, "2024-05"), tmp_path / "out", tmp_path / "rows.csv"
    blank.to_csv(file, index=False)
    command(file, *FLAGS, "--out", out, "--to-label", 120)
    drawn = pd.read_csv(out / "to-label.csv")
    assert len(drawn) == 120 and (drawn.day >= "2024-05").all() and drawn.y.isna().all()
    assert (drawn.site == "c").sum() < (drawn.site == "a").sum()
    assert drawn.fever.tolist() == rows.fever[drawn.row - 2].tolist()

    marked = rows.index.isin(drawn.row - 2)
    audited = blank.assign(y=blank.y.mask(marked, rows.y), audit=np.where(marked, "Yes", ""))
    before, after = (
        by_scores(*given, **flag).xs("2024-05", level=1).loc[["a", "b"]]
        for *given, flag in ((blank, {}), (audited, {"audit": "audit"}))
    )
    true = truth(rows).xs("2024-05", level=1)[["a", "b"]]
    assert (after.prevalence - true).abs().sum() < (before.prevalence - true).abs().sum() / 2
    assert true.between(after.low, after.high).all()

    (out / "to-label.csv").write_text("typed in by hand")
    command(file, *FLAGS, "--out", out, "--to-label", 5)
    assert (out / "to-label-1.csv").read_text() == "typed in by hand"


@pytest.mark.parametrize("labelled_until", ["2024-04", "2030"])
def test_without_a_change_few_periods_are_flagged(labelled_until):
    rows = unlabelled_from(visits([0.1] * 12, rows=300, sites="abcdefghij"), labelled_until)
    assert (by_scores(rows).change != "").mean() <= 0.05


def test_a_doubling_is_flagged_in_its_first_period():
    flags = [
        by_scores(
            unlabelled_from(visits([0.1] * 6 + [0.2], 500, seed=seed, apart=3.5), "2024-07")
        ).change
        for seed in range(5)
    ]
    assert (pd.concat(flags).xs("2024-07", level=1) == "up").mean() >= 0.9


def test_without_labels_scores_are_taken_at_their_word():
    rows = visits([0.1, 0.2, 0.2]).assign(y=None)
    rows = pd.concat([rows[rows.day >= "2024-02"], rows.head(1).assign(p_ill=0.001)])
    means = rows.groupby(["site", rows.day.dt.strftime("%Y-%m")]).p_ill.mean()
    assert (by_scores(rows).prevalence.drop("") - means).abs().max() < 0.05


def test_a_slip_among_the_labels_is_named_and_wrong_columns_are_refused():
    rows = ROWS[:1800].assign(y=ROWS.y.mask(ROWS.index == 7, "wel"))
    with pytest.warns(UserWarning, match="unknown-labels.*'wel'"):
        assert len(by_scores(rows)) == 12
    rows = rows.assign(p_0=1 - rows.p_ill, p_1=rows.p_ill, y=np.where(rows.y == "ill", 2, 1))
    with pytest.raises(InputError, match="do not match the columns"):
        fedshift.monitor(rows, scores="p_0,p_1", **NAMED)


def test_an_audit_of_one_month_does_not_stand_for_its_quarter():
    probs, times = np.full((900, 2), 0.5), np.repeat([1.0, 2, 3], 300)
    drawn = (times == 3) & (np.arange(900) % 3 == 0)
    nowcast = Band(np.array([0.7, 0.3]), np.array([0.5, 0.1]), np.array([0.9, 0.5]))
    found = Labels(np.where(drawn, 1, -1), drawn, np.ones(900), times).answer(nowcast, probs)
    assert found.share[1] == pytest.approx((0.3 + 0.3 + 1) / 3, abs=0.02)
    assert found.low[1] < 0.42 and found.high[1] > 0.65


def test_a_stray_label_does_not_confirm_an_outbreak(tmp_path):
    rows = visits([0.1] * 5 + [0.5])
    strays = rows[(rows.day >= "2024-06") & (rows.y == "ill")].groupby("site").head(1).index
    rows = rows.assign(y=rows.y.where((rows.day < "2024-06") | rows.index.isin(strays)))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    said = command(tmp_path / "rows.csv", *FLAGS, "--out", tmp_path / "out").stdout
    assert "Changes: At 3 sites. Next: Label some rows." in said


def test_subgroups_and_weights_are_estimated_for_themselves():
    rows = visits([0.3] * 6, rows=900, sites="a")
    rows = rows[(rows.sex == "f") | (rows.y == "well") | (rows.index % 6 == 0)]
    rows, last = rows.assign(w=np.where(rows.sex == "f", 1, 9.0)), rows.day >= "2024-06"
    found = by_scores(unlabelled_from(rows, "2024-06"), by="sex").loc["a", "2024-06"]
    true = (rows.y == "ill")[last].groupby(rows.sex).mean()
    assert found.set_index("group").prevalence[true.index].tolist() == pytest.approx(
        true.tolist(), abs=0.04
    )
    weighted = np.average((rows.y == "ill")[last], weights=rows.w[last])
    counted, estimated = (
        by_scores(each, weight="w").loc["a", "2024-06"]
        for each in (rows, unlabelled_from(rows, "2024-06"))
    )
    assert counted.prevalence == pytest.approx(weighted)
    assert estimated.prevalence == pytest.approx(weighted, abs=0.03)
    assert weighted < (rows.y == "ill")[last].mean() - 0.07


def test_gaps_late_sites_single_rows_and_strange_labels_get_an_answer(run):
    rows = ROWS[(ROWS.day < "2024-08") | (ROWS.day >= "2024-09")]
    late = visits([0.1] * 12, sites="z").query("day >= '2024-11'")
    rows = pd.concat([rows, late, visits([0.1] * 13, rows=1, sites="a").tail(1).assign(y=None)])
    rows.iloc[-5, rows.columns.get_loc("y")] = "measles"
    with pytest.warns(UserWarning, match="unknown-labels: 1 rows? .*'measles'"):
        found = run.monitor(rows)
    assert (
        "2024-08" not in set(found.period) and found.prevalence.between(found.low, found.high).all()
    )
    assert found[found.site == "z"].period.unique().tolist() == ["2024-11", "2024-12"]
    alone = found[found.period == "2025-01"]
    assert set(alone.rows) == {1} and (alone.high - alone.low).min() > 0.3


@pytest.mark.parametrize(
    ("every", "time", "first"), [("day", "day", "2024-01-01"), (30, "number", "0")]
)
def test_periods_may_be_days_or_steps_as_in_predict(run, every, time, first):
    rows = ROWS[:1200].assign(number=(ROWS.day - ROWS.day.min()).dt.days)
    assert by_scores(rows, every=every, time=time).index[0] == ("", first)
    assert run.prevalence_of(rows, every=every, time=time).period[0] == first


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"every": 7}, "holds dates, so --every needs one of day"),
        ({"time": "fever"}, "give --every a number"),
        ({"audit": "sex"}, "Mark the audited rows with 1 or yes"),
        ({"weight": "fever"}, "needs a weight from 0"),
        ({"by": "fever"}, "--by takes up to 100"),
        ({"label": "absent"}, "no column 'absent'"),
    ],
)
def test_bad_input_names_its_cause(given, said):
    with pytest.raises(InputError, match=said):
        by_scores(ROWS, **given)


def test_a_spreadsheets_file_gives_the_same_answer_and_names_stay_text(tmp_path):
    name = "=cmd|<script>x</script>"
    rows = unlabelled_from(ROWS[:3000].replace({"site": {"a": name}}), "2024-05")
    rows.to_csv(tmp_path / "clean.csv", index=False)
    saved = rows.rename(columns=str.upper).to_csv(
        index=False, sep=";", decimal=",", date_format="%d.%m.%Y"
    )
    (tmp_path / "saved.csv").write_text(f"Visits;;;;;\n{saved};;;;;\n", "utf-8-sig")
    for stem in ("clean", "saved"):
        command(tmp_path / f"{stem}.csv", *FLAGS, "--out", tmp_path / stem, "--to-label", 30)
    clean, saved = ((tmp_path / stem / "prevalence.csv").read_text() for stem in ("clean", "saved"))
    assert clean == saved and f"'{name}" in set(pd.read_csv(io.StringIO(clean)).site)
    assert f"'{name}" in set(pd.read_csv(tmp_path / "clean" / "to-label.csv").site)
    assert "<script>" not in (tmp_path / "clean" / "report.html").read_text()


def test_it_replaces_only_its_own_files_and_needs_no_pytorch(tmp_path):
    ROWS[:1800].to_csv(file := tmp_path / "rows.csv", index=False)
    (tmp_path / "report.html").write_text("mine")
    assert "is not the monitor's" in command(file, *FLAGS, "--out", tmp_path, status=2).stderr
    words = ["monitor", str(file), *FLAGS, "--out", str(tmp_path / "out")]
    code = f"from fedshift.__main__ import main; import sys; main({words}, standalone_mode=False)"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
    first = (tmp_path / "out" / "prevalence.csv").read_bytes()
    command(*words[1:])
    assert (tmp_path / "out" / "prevalence.csv").read_bytes() == first


def test_the_rows_of_other_sites_say_nothing_about_the_one_that_is_picked(run, tmp_path):
    rows = ROWS.assign(y=ROWS.y.mask(ROWS.site == "b", "measles"), w=1 * (ROWS.site != "c"))
    rows[rows.day >= "2024-11"].to_csv(file := tmp_path / "rows.csv", index=False)
    words = run.folder, file, "--weight", "w", "--out", tmp_path / "out", "--site"
    said = command(*words, "a").output
    assert "measles" not in said and "Train again" not in said
    assert "400 rows have a label that is no class" in command(*words, "b").stderr
    assert "a weight above 0" in command(*words, "c", status=2).stderr


def test_another_time_column_does_not_make_training_rows_new(run):
    later = ROWS.assign(billed=ROWS.day + pd.Timedelta(days=365))
    found = run.monitor(later, time="billed").query("site == 'a'")
    assert set(found.dropna(subset="nowcast").period) == {f"2025-{m:02}" for m in range(7, 13)}


def test_a_run_on_a_folder_of_sites_takes_the_column_of_sites(tmp_path):
    folder = tmp_path / "sites"
    for name, rows in ROWS.groupby("site"):
        (folder / name).mkdir(parents=True)
        rows[["fever", "day", "y"]].to_csv(folder / name / "rows.csv", index=False)
    quiet = {"workers": 0, "report": False, "rounds": 3, "out": tmp_path / "run"}
    run = simulate(folder, label="y", time="day", test_from="2024-07-01", **quiet)
    assert set(run.monitor(ROWS, site="site").site.dropna()) >= set("abc")
    with pytest.warns(UserWarning, match="Add --site"):
        run.monitor(ROWS)


def test_rows_without_weight_are_not_drawn_and_odd_labels_mark_their_cell(tmp_path):
    rows = unlabelled_from(ROWS, "2024-12-01").assign(w=np.arange(len(ROWS)) % 2)
    rows.loc[1, "y"] = "il"
    rows.to_csv(file := tmp_path / "rows.csv", index=False)
    command(file, *FLAGS, "--weight", "w", "--to-label", 20, "--out", out := tmp_path / "out")
    assert pd.read_csv(out / "to-label.csv").w.tolist() == [1] * 20
    marked = pd.read_csv(out / "prevalence.csv").query("warnings == 'unknown-labels'")
    assert set(marked.dropna(subset="site").site + marked.dropna(subset="site").period) == {
        "a2024-01"
    }
