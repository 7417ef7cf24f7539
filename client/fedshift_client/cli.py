"""`fedshift client`: one site of a federation."""

from contextlib import suppress
from pathlib import Path

import click

from fedshift.cli.options import given_values
from fedshift.cli.shared import PATH, device_option, warn
from fedshift.data.options import SITE_COLUMNS, Layout, Reading
from fedshift.data.sites import Site
from fedshift.deployment.bundle import Bundle
from fedshift.deployment.processes import confine_flower, exclusive, interrupt_on_signals
from fedshift.errors import RunError
from fedshift.runs.folder import RunFolder, keep_private
from fedshift.settings import Settings, validated
from fedshift.support.files import file_stem, printable
from fedshift.support.stamps import stamped
from fedshift_client.options import data_options, take_terms, terms_options
from fedshift_client.site.folder import WORK, run_folder
from fedshift_client.site.own_key import keygen, with_key


@click.group()
def client() -> None:
    """Take part in a federation as a site."""


client.add_command(keygen)


@client.command()
@click.argument("bundle_path", metavar="BUNDLE", type=PATH)
@click.option(
    "--key",
    type=PATH,
    metavar="FILE",
    help="The key from `fedshift client keygen`.  [default: BUNDLE's name, with .key]",
)
@data_options
@click.option(
    "--dir",
    "path",
    type=PATH,
    help="The site's folder, for state, answers and models.  [default: fedshift-NAME]",
)
@device_option
@click.option(
    "--threads", type=click.IntRange(1, 1024), default=1, show_default=True, help="CPU threads."
)
@click.option(
    "--once",
    is_flag=True,
    help="Take part in one run only, and leave when it ends: with status 1 if without an answer.",
)
@terms_options
def start(
    bundle_path: Path,
    key: Path | None,
    data: Path,
    path: Path | None,
    device: str,
    threads: int,
    once: bool,
    **flags: object,
) -> None:
    """Check the data, join with BUNDLE, and take part in every run until Ctrl-C."""
    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        bundle = with_key(Bundle.read(bundle_path), bundle_path, key)
        folder = (path or _usual_folder(bundle)).absolute()
        work = folder / WORK
        confine_flower(work / "flower")
        from fedshift.privacy.dp.budget import check_opacus
        from fedshift.privacy.dp.ledger import Ledger
        from fedshift_client.site.connection import Connection

        terms = take_terms(flags)
        if terms.max_epsilon is not None:
            check_opacus()
            click.echo(Ledger.read(folder).balance(terms.max_epsilon, folder))
        connection = Connection(bundle_path, bundle, _say)
        settings = validated(Settings, given_values(None, flags))
        _check(data, bundle.name, settings, terms.encoder)
        if device == "cuda":
            from fedshift.support.devices import choose_device

            choose_device(device, threads=1)
        if terms.encoder:
            from fedshift.data.encoders.encoder import pinned

            click.echo(f"Its encoder is {pinned(terms.encoder)}.")
        keep_private(folder)
        with exclusive(work / "lock", f"Another site is using {folder}. Choose another --dir."):
            _say(f"Each run's predictions, prevalence, report and model will be in {folder}")
            node_config: dict[str, str | int] = {
                "name": bundle.name,
                "data": str(data.absolute()),
                **{name: getattr(settings, name) or "" for name in SITE_COLUMNS},
                "reading": Reading.of(settings).model_dump_json(),
                "folder": str(folder),
                "device": device,
                "threads": threads,
                **terms.node_config(),
            }
            connection.keep(work / "connected", node_config, once)
        if not (connection.run and RunFolder(run_folder(folder, connection.run)).finished):
            raise RunError(
                "The run ended with no answer for this site, which has left the federation. If it "
                "is resumed, or ended while this site was away, start again."
            )
    _say("This site has left the federation.")


@client.command()
@click.argument("bundle_path", metavar="[BUNDLE]", required=False, type=PATH)
@click.option(
    "--dir",
    "path",
    type=PATH,
    help="The site's folder.  [default: BUNDLE's, or the only one here]",
)
def status(bundle_path: Path | None, path: Path | None) -> None:
    """Show whether the site is connected, its runs, and its latest answer."""
    from fedshift_client.site.status import only_site_folder, status_lines

    folder = path or (
        _usual_folder(Bundle.read(bundle_path)) if bundle_path else only_site_folder()
    )
    click.echo("\n".join(status_lines(folder)))


@client.command()
@click.argument("bundle_path", metavar="[BUNDLE]", required=False, expose_value=False)
@click.option("--key", hidden=True, expose_value=False)
@data_options
@terms_options
def check(data: Path, **flags: object) -> None:
    """Show what joining would disclose, with the flags of `start`. No server is contacted."""
    from fedshift.node.inspection import on_its_own
    from fedshift_client.privacy.preview import preview

    terms = take_terms(flags)
    settings = validated(Settings, given_values(None, flags))
    site = _check(data, data.resolve().name, settings, terms.encoder)
    for finding in on_its_own(site):
        click.echo(f"Warning, by this site's rows alone: {printable(str(finding))}", err=True)
    for line in preview(site, terms):
        click.echo(printable(line))


def _say(text: str) -> None:
    click.echo(stamped(text))


def _usual_folder(bundle: Bundle) -> Path:
    return Path(f"fedshift-{file_stem(bundle.name)}")


def _check(data: Path, name: str, settings: Settings, encoder: str | None) -> Site:
    """Find now what would otherwise fail in the middle of everyone's run."""
    from fedshift.data.checks.findings import in_files
    from fedshift.data.sources import load_site

    site = load_site(data, name, Layout.of(settings), streamed=encoder is not None)
    warn(in_files(site.train, site.test))
    click.echo(f"{name}: {len(site.train)} training rows and {len(site.test)} test rows.")
    if not len(site.train):
        click.echo("Without labels, it will not train, but gets predictions and a prevalence.")
    return site
