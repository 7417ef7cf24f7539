"""From `--dataset` to sites."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedshift.data.classes import check_classes
from fedshift.data.datasets import load_named
from fedshift.data.embedding import for_an_encoder
from fedshift.data.folders import (
    bare_name,
    entries,
    find_part,
    form_of,
    lone_table,
    read_archive,
    read_folder,
    refuse_time,
)
from fedshift.data.memory import Source
from fedshift.data.npz import holds_training_rows, holds_undivided_rows, read_npz, read_sites
from fedshift.data.partition_files import read_partition
from fedshift.data.partitioners import deal_by_partitioner
from fedshift.data.partitions import partitioned
from fedshift.data.scenarios import deal
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.data.splits import (
    TEST_SHARE,
    VALIDATION_SHARE,
    Cut,
    at_random,
    by_time,
    for_validation,
    labelled,
    without_labels,
    without_test_only_classes,
)
from fedshift.data.tables.columns import FeatureTable, NoLabelColumn
from fedshift.data.tables.options import AS_GUESSED, Reading
from fedshift.errors import InputError
from fedshift.settings import DATASETS, Settings, names_a_partitioner, suggestion, user_path
from fedshift.support import plugins
from fedshift.support.spelling import key, shown
from fedshift.support.threads import side_by_side


def load_sites(settings: Settings) -> list[Site]:
    """Every site of a simulation, in order of name."""
    return _with_images(_sites(settings), streamed=settings.encoder is not None)


def _sites(settings: Settings) -> list[Site]:
    cut = Cut.of(settings.time, settings.test_from)
    if settings.dataset in DATASETS:
        refuse_time(settings.time, settings.dataset)
        if settings.label or settings.id or settings.site:
            raise InputError("--label, --id and --site are for tables. Name one with --dataset.")
        Reading.of(settings).check_columns((), settings.dataset)
        return _dealt(*load_named(settings.dataset, settings.data_dir), settings)
    path = _source(settings)
    if not settings.dataset or not path.exists():
        raise InputError(
            f"There is no file, folder or data set called {settings.dataset}. The data sets are "
            f"{', '.join(DATASETS)}.{suggestion(settings.dataset.lower(), DATASETS)}"
        )
    if (settings.common_test or settings.partition) and holds_sites(settings):
        flag = "--partition" if settings.partition else "--common-test"
        raise InputError(f"{path} comes divided into sites, with their own rows. Leave {flag} out.")
    if form_of(path) == "table":
        sites = _sites_of_table(path, settings, cut)
    elif settings.site and form_of(path) == "arrays":
        sites = _sites_of_archive(path, settings.site, settings)
    elif settings.site:
        raise InputError(
            f"--site splits one table or .npz, and {path} is neither. Leave --site out."
        )
    elif form_of(path) == "arrays":
        refuse_time(settings.time, path)
        sites = _dealt_from_files(*_parts_of_archive(path, settings.seed), path, settings)
    elif holds_sites(settings):
        sites = _sites_of_folder(path, settings, cut)
    else:
        parts = read_folder(path, settings.label, settings.id, reading=Reading.of(settings))
        sites = _dealt_from_files(*parts, path, settings)
    _check_named_columns(sites, Reading.of(settings), path)
    if holds_sites(settings):
        sites = _ready(sites, path, settings)
    sites = [replace(site, wants_predictions=not settings.validation) for site in sites]
    return sorted(sites, key=lambda site: site.name)


def _source(settings: Settings) -> Source:
    if settings.dataset != plugins.DATA:
        return user_path(settings.dataset)
    held: Source = plugins.load(settings.dataset, "dataset", {})
    return held


def _parts_of_archive(path: Source, seed: int) -> tuple[Rows, Rows]:
    if not holds_undivided_rows(path):
        return read_archive(path)
    return labelled(read_npz(path, "train", alone=True)).split(TEST_SHARE, seed, "table")


def holds_sites(settings: Settings) -> bool:
    """Whether the data come divided into sites, so that no scenario deals them out."""
    path = _source(settings)
    if settings.dataset in DATASETS:
        return False
    if settings.time is not None:
        return True
    return find_part(path, "train") is None if path.is_dir() else settings.site is not None


def load_site(
    folder: Path,
    name: str,
    label: str | None,
    id: str | None,
    time: str | None = None,
    test_from: str | None = None,
    reading: Reading = AS_GUESSED,
    streamed: bool = False,
) -> Site:
    """The site whose rows lie in `folder`. Images for an encoder are `streamed`."""
    cut = Cut.of(time, test_from)
    _check_cut_applies([folder], folder, test_from)
    try:
        site = _site_of_folder(folder, name, label, id, time, cut, reading)
    except NoLabelColumn as error:
        raise InputError(f"{error} A site without labels has only a test file.") from None
    _check_named_columns([site], reading, folder)
    return _with_images([replace(site, wants_predictions=True, real=True)], streamed)[0]


def _check_named_columns(sites: Sequence[Site], reading: Reading, path: Source) -> None:
    pools = {id(rows.pool): rows.pool for site in sites for rows in (site.train, site.test)}
    tables = [pool for pool in pools.values() if isinstance(pool, FeatureTable)]
    reading.check_columns(dict.fromkeys(name for table in tables for name in table.header), path)


def _site_of_folder(
    folder: Source,
    name: str,
    label: str | None,
    id: str | None,
    time: str | None,
    cut: Cut,
    reading: Reading,
) -> Site:
    if time is None or (table := lone_table(folder)) is None:
        train, test = read_folder(folder, label, id, time, reading)
        return Site(name, labelled(train), test)
    from fedshift.data.tables.loading import read_one_table

    rows, _, start = read_one_table(table, label, id, None, time, cut.start, reading)
    return without_test_only_classes([by_time(name, rows, start, cut.share)])[0]


def _check_cut_applies(folders: Sequence[Source], path: Source, test_from: str | None) -> None:
    if test_from is not None and not any(map(lone_table, folders)):
        raise InputError(
            f"--test-from splits a site's one table, and in {path} the files' names already say "
            "which rows are test rows. Leave --test-from out."
        )


def _sites_of_folder(path: Source, settings: Settings, cut: Cut) -> list[Site]:
    folders = [entry for entry in entries(path) if entry.is_dir()]
    if settings.time is not None and (
        find_part(path, "train") or (not folders and lone_table(path))
    ):
        folders = [path.resolve()]
    if not folders:
        raise InputError(
            f"{path} holds no sites. Give each site a subfolder with train.csv and test.csv, or "
            "name one file with --dataset."
        )
    _check_cut_applies(folders, path, settings.test_from)
    columns = settings.label, settings.id, settings.time

    def read(folder: Source) -> Site | NoLabelColumn:
        try:
            return _site_of_folder(folder, folder.name, *columns, cut, Reading.of(settings))
        except NoLabelColumn as error:
            return error

    if settings.label is None:  # arrays or images, which need no parsing
        found = list(map(read, folders))
    else:
        from fedshift.data.tables.loading import release_text

        found = side_by_side(read, folders)
        release_text()
    sites = [each for each in found if isinstance(each, Site)]
    doubtful = {f: e for f, e in zip(folders, found, strict=True) if isinstance(e, NoLabelColumn)}
    pools = [site.train.pool for site in sites if len(site.train)]
    features = {
        name for pool in pools if isinstance(pool, FeatureTable) for name in map(key, pool.header)
    }
    for folder, doubt in doubtful.items():
        # A column that the other sites lack may hold the labels, under another name.
        if not doubt.features or doubt.features - features:
            raise doubt
        sites.append(_site_without_label_column(folder, settings))
        if sites[-1].test.classes:  # Its test file has what its training file forgot.
            raise doubt
    if pools or settings.test_from is None:
        files = [str(find_part(folder, "train") or folder) for folder in folders]
        source = ", ".join(files[:2]) + ", …" * (len(files) > 2)
        _check_classes([site.train for site in sites], source, settings)
    return sites


def _site_without_label_column(folder: Source, settings: Settings) -> Site:
    from fedshift.data.tables.loading import read_test_only

    table = find_part(folder, "test") or lone_table(folder)
    assert table is not None
    columns = settings.label, settings.id, settings.time
    return without_labels(folder.name, read_test_only(table, *columns, Reading.of(settings)))


def _with_images(sites: list[Site], streamed: bool) -> list[Site]:
    if streamed:
        return for_an_encoder(sites)
    if not any(site.test.files for site in sites):
        return sites
    from fedshift.data.images import in_memory

    return in_memory(sites)


def _sites_of_table(path: Source, settings: Settings, cut: Cut) -> list[Site]:
    from fedshift.data.tables.loading import read_one_table

    rows, positions, start = read_one_table(
        path,
        settings.label,
        settings.id,
        settings.site,
        settings.time,
        cut.start,
        Reading.of(settings),
    )
    _check_classes([rows], str(path), settings)
    if not holds_sites(settings):
        return _dealt(*labelled(rows).split(TEST_SHARE, settings.seed, "table"), settings)
    own = {name: rows.subset(picked) for name, picked in positions.items()} or {
        bare_name(path): rows
    }
    if settings.time is not None:
        return without_test_only_classes([by_time(*item, start, cut.share) for item in own.items()])
    return _split_at_random(own, path, settings.seed)


def _sites_of_archive(path: Source, site: str, settings: Settings) -> list[Site]:
    """The array `site` goes with x and y, and SITE_train and SITE_test with x_train and x_test."""
    refuse_time(settings.time, path)
    if not holds_training_rows(path):
        rows = read_npz(path, "train", alone=True)
        _check_classes([rows], str(path), settings)
        return _split_at_random(read_sites(path, site, rows), path, settings.seed)
    train, test = read_archive(path)
    _check_classes([train], str(path), settings)
    trains, tests = read_sites(path, f"{site}_train", train), read_sites(path, f"{site}_test", test)
    own_test = {key(name): rows for name, rows in tests.items()}
    sites = [
        Site(name, labelled(rows), own_test.pop(key(name), test.nothing()))
        for name, rows in trains.items()
    ]
    return sites + [Site(n, train.nothing(), tests[n]) for n in tests if key(n) in own_test]


def _split_at_random(own: dict[str, Rows], path: Source, seed: int) -> list[Site]:
    sites = [at_random(*item, seed) for item in own.items()]
    for site in (site for site in sites if not len(site.test)):
        raise InputError(
            f"{path}: site {shown(site.name)} has too few labelled rows to split, "
            f"{len(site.train)}. Correct its name or delete its rows, or check --site."
        )
    return without_test_only_classes(sites)


def _ready(sites: list[Site], path: Source, settings: Settings) -> list[Site]:
    """The sites as the run uses them. Some must have training rows, and some test rows."""
    cut = f"--test-from {settings.test_from}" if settings.test_from else "the test rows"
    if not any(len(site.train) for site in sites):
        raise InputError(f"No labelled row of {path} comes before {cut}. Set a later --test-from.")
    if settings.validation:
        sites = [for_validation(site, settings.seed) for site in sites if len(site.train)]
    if any(len(site.test) for site in sites):
        return [replace(site, real=not settings.validation) for site in sites]
    if not settings.validation and Cut.of(settings.time, settings.test_from).start:
        raise InputError(f"All rows of {path} come before {cut}. Set an earlier one.")
    raise InputError(
        f"At each site of {path}, the rows to split all have the same time. Check --time."
    )


def _dealt_from_files(train: Rows, test: Rows, path: Source, settings: Settings) -> list[Site]:
    _check_classes([train], str(path), settings)
    by_label = not (settings.validation or settings.common_test or settings.partition)
    if by_label and (test.labels == UNLABELLED).any():
        raise InputError(
            f"Test rows in {path} lack labels, so a scenario cannot deal them out. To run these "
            "rows as one site, put them in a subfolder of the folder that --dataset names."
        )
    return _dealt(labelled(train), test, settings)


def _dealt(train: Rows, test: Rows, settings: Settings) -> list[Site]:
    if settings.partition and not names_a_partitioner(settings.partition):
        return partitioned(read_partition(user_path(settings.partition)), train, test, settings)
    if settings.validation:
        train, test = train.split(VALIDATION_SHARE, settings.seed, "validation")
    if settings.partition:
        return deal_by_partitioner(settings.partition, train, test, settings)
    return deal(train, test, settings)


def _check_classes(parts: Sequence[Rows], files: str, settings: Settings) -> None:
    """The sites will check this again when they agree, but only here are the files known."""
    counts: Counter[str] = Counter()
    for rows in parts:
        held = np.bincount(rows.labels[rows.labels != UNLABELLED], minlength=len(rows.classes))
        counts.update(dict(zip(map(key, rows.classes), held.tolist(), strict=True)))
    column = f"Column {shown(settings.label)} of" if settings.label else "The training data of"
    tables = [rows.pool for rows in parts if isinstance(rows.pool, FeatureTable)]
    blanks = {name for table in tables for name in table.blank_labels if name}
    check_classes(counts, f"{column} {files}", blanks)
