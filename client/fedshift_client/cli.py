"""`fedshift client`: one site of a federation."""

from contextlib import suppress
from pathlib import Path

import click

from fedshift.cli.options import given_values, settings_options
from fedshift.data.tables.options import Reading
from fedshift.deployment.bundle import Bundle
from fedshift.deployment.processes import confine_flower, exclusive, interrupt_on_signals
from fedshift.settings import Settings, validated
from fedshift.support.files import file_stem, printable


@click.group()
def client() -> None:
    """Take part in a federation as a site."""


@client.command()
@click.argument("bundle_path", metavar="BUNDLE", type=click.Path(path_type=Path))
@click.option(
    "--data",
    required=True,
    type=click.Path(path_type=Path),
    help="The folder with this site's training and test rows, or with test rows alone.",
)
@click.option("--label", help="A table's label column.")
@click.option("--id", "id_column", help="A table's id column, copied to the predictions.")
@click.option("--time", help="A table's column of dates, timestamps or numbers.")
@click.option(
    "--test-from",
    help="With --time and one table: test on the rows from this time on, or after this share, as "
    "in 60%.",
)
@settings_options(without=Settings.model_fields.keys() - Reading.model_fields, config=False)
@click.option(
    "--dir",
    "path",
    type=click.Path(path_type=Path),
    help="The site's folder, for state, predictions and models.  [default: fedshift-NAME]",
)
@click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="Where this site trains.",
)
@click.option(
    "--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="CPU threads."
)
@click.option(
    "--allow",
    multiple=True,
    metavar="NAME",
    help="A model, plug-in or encoder that the coordinator may name, beyond fedshift's own. "
    "Repeat it for each.",
)
@click.option(
    "--pin",
    "pins",
    multiple=True,
    metavar="FINGERPRINT",
    help="Share secure sums only with these sites. Repeat it for each.",
)
def start(
    bundle_path: Path,
    data: Path,
    label: str | None,
    id_column: str | None,
    time: str | None,
    test_from: str | None,
    path: Path | None,
    device: str,
    threads: int,
    allow: tuple[str, ...],
    pins: tuple[str, ...],
    **flags: object,
) -> None:
    """Check the data, join with BUNDLE, and take part in every run until Ctrl-C."""
    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        bundle = Bundle.read(bundle_path)
        if bundle_path.stat().st_mode & 0o077:
            click.echo(f"Warning: others can read the key. Run chmod 600 {bundle_path}", err=True)
        folder = (path or Path(f"fedshift-{file_stem(bundle.name)}")).absolute()
        work = folder / ".work"
        confine_flower(work / "flower")
        from fedshift.deployment.signing import parse_fingerprint
        from fedshift_client.connection import Connection
        from fedshift_client.terms import Terms

        terms = Terms(allow=frozenset(allow), pins=frozenset(map(parse_fingerprint, pins)))
        connection = Connection(bundle_path, bundle, click.echo)
        table = {"label": label, "id": id_column, "time": time, "test_from": test_from}
        reading = Reading.of(validated(Settings, given_values(None, flags)))
        _check(data, bundle.name, table, reading, device)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with exclusive(work / "lock", f"Another site is using {folder}. Choose another --dir."):
            click.echo(f"Each run's predictions and models will be in {folder}")
            node_config: dict[str, str | int] = {
                "name": bundle.name,
                "data": str(data.absolute()),
                **{name: value or "" for name, value in table.items()},
                "reading": reading.model_dump_json(),
                "folder": str(folder),
                "device": device,
                "threads": threads,
                **terms.node_config(),
            }
            connection.keep(work, node_config)
    click.echo("This site has left the federation.")


def _check(
    data: Path, name: str, table: dict[str, str | None], reading: Reading, device: str
) -> None:
    """Find now what would otherwise fail in the middle of everyone's run."""
    from fedshift.data.findings import in_files
    from fedshift.data.sources import load_site

    site = load_site(data, name, **table, reading=reading)
    for finding in in_files(site.train, site.test):
        click.echo(f"Warning: {printable(str(finding))}", err=True)
    if device == "cuda":
        from fedshift.models.flat import choose_device

        choose_device(device, threads=1)
    click.echo(f"{name}: {len(site.train)} training rows and {len(site.test)} test rows.")
    if not len(site.train):
        click.echo("Without labels, it will not train, but gets predictions and a prevalence.")
