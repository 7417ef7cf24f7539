"""From flags and a settings file to the list of a comparison's runs. Nothing here writes."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from fedshift.data.schema.description import describe
from fedshift.data.sources import holds_sites, load_sites
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.methods import BASELINE, DEFAULT, registry, title_of
from fedshift.report.comparison.rows import is_called, row_label
from fedshift.runs.compared import (
    COMPARISON,
    DATA_SETTINGS,
    Average,
    ComparedRun,
    Comparison,
    data_key,
)
from fedshift.runs.defaults import check_plugins, method_of, own_option_names, resolve
from fedshift.runs.defaults.usual import usual_defaults
from fedshift.settings import (
    Settings,
    dashed,
    option_table,
    overridden,
    suggestion,
    validated,
    with_absolute_paths,
)
from fedshift.support.plugins import OBJECT_SETTINGS, check_handed
from fedshift.support.spelling import listed
from fedshift_sim.comparing.folder import folder_name
from fedshift_sim.comparing.own_code import code_digest
from fedshift_sim.comparing.sweeps import check_total, combinations, items
from fedshift_sim.comparing.trials import with_trials

DEFAULT_METHODS = (BASELINE, DEFAULT)


def _listed(key: str) -> BeforeValidator:
    return BeforeValidator(partial(items, key))


class Choice(BaseModel):
    """Which rows a comparison has, and how its tables score them."""

    methods: Annotated[list[str], _listed("methods")] | None = None
    variants: dict[str, dict[str, Any]] = {}
    select: Literal["validation", "none"] = "none"
    baseline: str | None = None
    average: Average = "sites"


class Repeats(BaseModel):
    """How often a row is run."""

    nodes: Annotated[list[int], _listed("nodes")] = [Settings().nodes]
    seed: Annotated[list[int], _listed("seed")] = [Settings().seed]
    seeds: int = Field(1, ge=1, le=1000)


@dataclass(frozen=True)
class _Row:
    name: str
    settings: Settings
    repeats: Repeats
    swept: list[str]


def plan(
    stored: Mapping[str, Any], flags: Mapping[str, Any] | None = None, defaults: int | None = None
) -> Comparison:
    """A setting comes from `flags`, else from the row's variant, else from `stored`.

    The others have the defaults of the settings format `defaults`, or else today's. With --select,
    the runs are those of every candidate, until `selected` narrows them.
    """
    defaults = defaults or Format.SETTINGS.version
    stored, flags = _underscored(stored), _underscored(flags or {})
    if isinstance(stored.get("method"), list) and "methods" not in stored:
        stored["methods"] = stored.pop("method")
    choice = validated(Choice, _only(Choice, stored | flags))
    chosen_by_flag = "methods" in flags
    stored, flags = _without(Choice, stored), _without(Choice, flags)
    variants = {name.strip(): _underscored(values) for name, values in choice.variants.items()}
    names = choice.methods or ([] if variants else list(DEFAULT_METHODS))
    shared = _rows("", _merged(stored, flags), defaults)[0].settings
    named = partial(_named_rows, variants=variants, stored=stored, flags=flags, defaults=defaults)
    rows: list[_Row] = []
    for name in _distinct(names if chosen_by_flag else [*names, *variants]):
        rows += named(name)
        check_total(sum(map(_count, rows)))
    rows = list(_with_baselines(_with_own_options(rows), named(BASELINE)))
    check_total(sum(map(_count, rows)))
    # A list may hold one value twice, as 0.1 and 0.10.
    runs = list({run.model_dump_json(): run for row in rows for run in _runs(row)}.values())
    for folder, count in Counter(run.folder for run in runs).items():
        if count > 1:
            raise InputError(f"Two rows would share the folder {folder}. Rename one of them.")
    scoring = choice.model_dump(include={"baseline", "average"})
    comparison = Comparison(defaults=defaults, shared=shared, runs=runs, **scoring)
    comparison = with_trials(comparison) if choice.select == "validation" else comparison
    _check_baseline(comparison)
    return comparison


def _check_baseline(comparison: Comparison) -> None:
    name, runs = comparison.baseline, comparison.runs
    if name is not None and not any(is_called(run, name) for run in runs):
        labels = listed(dict.fromkeys(map(row_label, runs)))
        raise InputError(f"--baseline {name} is none of the rows, {labels}. Add it to --methods.")


def _named_rows(
    name: str,
    variants: Mapping[str, dict[str, Any]],
    stored: dict[str, Any],
    flags: dict[str, Any],
    defaults: int,
) -> list[_Row]:
    """A method, a variant, or a method as the variant of the same name changes it."""
    key = name.lower()
    variant = next((other for other in variants if other.lower() == key), None)
    method = key if key in registry() else name if ":" in name and not variant else None
    if variant is None and method is None:
        known = [*registry(), *variants]
        raise InputError(
            f"There is no method or variant called {name}. "
            f"Choose from {', '.join(known)}, or give module:Name.{suggestion(key, known)}"
        )
    if not key:
        raise InputError("A variant has an empty name. Give it one.")
    layers = stored, {"method": method} if method else {}, variants.get(variant or "", {}), flags
    try:
        return _rows(title_of(method) if method else variant or key, _merged(*layers), defaults)
    except InputError as error:
        raise InputError(f"In the variant {variant}: {error}" if variant else error) from None


def _merged(*layers: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for layer in layers:
        if not isinstance(table := option_table(layer.get("set", {})), dict):
            raise InputError(f"set cannot be {table!r}: it should be a table of keys and values.")
        options |= table
    return reduce(overridden, layers) | {"set": options}


def _rows(name: str, values: dict[str, Any], defaults: int) -> list[_Row]:
    """One for each combination of the lists in `values`."""
    known = [*Settings.model_fields, *Repeats.model_fields]
    for key in sorted(values.keys() - known):
        hint = suggestion(key, [other for other in (*known, *Choice.model_fields) if other != key])
        raise InputError(dashed(f"There is no setting called {key}.{hint}"))
    repeats, rows = validated(Repeats, _only(Repeats, values)), []
    for one, swept in combinations(_without(Repeats, values)):
        # The upgrade steps fill in the defaults of that time. What the user gave stands.
        given = validated(Settings, one).model_dump(include=set(one))
        filled = upgraded(Format.SETTINGS, given | {"format": defaults}, Path(COMPARISON))
        del filled["format"]
        settings = with_absolute_paths(validated(Settings, filled))
        if len(set(repeats.nodes)) > 1 and holds_sites(settings):
            raise InputError(f"{settings.dataset} fixes the sites. Leave out --nodes.")
        if len(set(repeats.nodes)) > 1 and Path(settings.partition or "").is_file():
            raise InputError(f"{settings.partition} fixes the sites. Leave out --nodes.")
        check_handed(settings, OBJECT_SETTINGS, "fedshift_sim.compare({})")
        rows.append(_Row(name, settings, repeats, swept))
    return rows


def _with_own_options(rows: list[_Row]) -> list[_Row]:
    """A key of --set goes to the rows that have it, and is refused if none has."""
    names = [own_option_names(row.settings) for row in rows]
    anywhere, chosen = set().union(*names), []
    for row, own in zip(rows, names, strict=True):
        options = {k: v for k, v in row.settings.set.items() if k in own or k not in anywhere}
        chosen.append(replace(row, settings=row.settings.model_copy(update={"set": options})))
        check_plugins(chosen[-1].settings)
    return chosen


def _with_baselines(rows: list[_Row], baselines: list[_Row]) -> Iterator[_Row]:
    """Before a method that has a default model of its own goes the baseline on that model."""
    covered = {
        (data_key(row.settings), row.settings.model)
        for row in rows
        if row.settings.method == BASELINE
    }
    models: dict[object, str | None] = {}  # finding one loads the data
    for row in rows:
        like = data_key(row.settings), row.settings.method, row.settings.model
        if like not in models:
            models[like] = _own_default_model(row.settings)
        if not (model := models[like]):
            yield row
            continue
        plain = row.name == title_of(row.settings.method)
        if (data_key(row.settings), model) not in covered:
            covered.add((data_key(row.settings), model))
            same = row.settings.model_dump(include=set(DATA_SETTINGS)) | {"model": model, "set": {}}
            name = f"{title_of(BASELINE)} ({model}{'' if plain else f', for {row.name}'})"
            for baseline in baselines:
                swept = [key for key in row.swept if key in DATA_SETTINGS]
                swept += [key for key in baseline.swept if key not in same]
                yield _Row(name, baseline.settings.model_copy(update=same), row.repeats, swept)
        name = f"{row.name} ({model})" if plain else row.name
        yield replace(row, name=name, settings=row.settings.model_copy(update={"model": model}))


def _own_default_model(settings: Settings) -> str | None:
    usual = usual_defaults(settings, shape=(1,), nodes=1, rows=1)
    if settings.model or "model" not in method_of(settings).defaults(usual):
        return None
    site = max(load_sites(settings), key=lambda site: len(site.train))
    return resolve(settings, describe(site)[0].shape, 1, len(site.train)).model


def _count(row: _Row) -> int:
    return len(row.repeats.nodes) * len(row.repeats.seed) * row.repeats.seeds


def _runs(row: _Row) -> Iterator[ComparedRun]:
    """Runs write no report of their own, unless `fedshift report` is asked for one."""
    values, sites, repeats = row.settings.model_dump(), holds_sites(row.settings), row.repeats
    code = code_digest(row.settings)
    for nodes in [row.settings.nodes] if sites else repeats.nodes:
        for seed in (first + step for first in repeats.seed for step in range(repeats.seeds)):
            settings = validated(Settings, values, {"nodes": nodes, "seed": seed, "report": False})
            run = ComparedRun(
                name=row.name, folder="", settings=settings, dealt=not sites, swept=row.swept
            )
            yield run.model_copy(update={"folder": f"runs/{folder_name(run)}", "code": code})


def _distinct(names: list[str]) -> list[str]:
    return list({name.lower(): name for name in names}.values())


def _underscored(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): v for key, v in values.items() if v is not None}


def _only(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in model.model_fields}


def _without(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in model.model_fields}
