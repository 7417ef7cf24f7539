"""A key that the site makes itself, so that the coordinator never sees its private half."""

from pathlib import Path

import click

from fedshift.deployment import signing
from fedshift.deployment.bundle import PRIVATE, Bundle, read_small
from fedshift.errors import InputError
from fedshift.support.files import file_stem, write_atomically


@click.command()
@click.argument("name")
def keygen(name: str) -> None:
    """Make this site's key: NAME.key stays here, and NAME.pub goes to the coordinator."""
    private, public = (Path(f"{file_stem(name)}.{suffix}") for suffix in ("key", "pub"))
    for path in filter(Path.exists, (private, public)):
        raise InputError(f"{path} exists. To replace the key, move both its files away first.")
    key = signing.new_key()
    write_atomically(private, signing.private_text(key), PRIVATE)
    write_atomically(public, signing.public_bytes(key.public_key()))
    click.echo(f"Keep {private} here. Send {public} to the coordinator, who returns a bundle.")
    click.echo(f"Fingerprint: {signing.fingerprint(public.read_bytes())}")


def with_key(bundle: Bundle, bundle_path: Path, key_path: Path | None) -> Bundle:
    """`bundle`, holding the site's private key wherever that lies."""
    if bundle.key is not None:
        if key_path:
            raise InputError(
                f"{bundle_path} holds a key that the coordinator made. Leave out --key, or ask to "
                "be enrolled with your public key."
            )
        _warn_if_readable(bundle_path)
        return bundle
    path = key_path or bundle_path.with_suffix(".key")
    text = read_small(path, "this site's key", " Name it with --key.")
    try:
        key = signing.read_private(text)
    except ValueError:
        raise InputError(
            f"{path} is damaged, or is not the .key file that `fedshift client keygen` wrote."
        ) from None
    own = signing.fingerprint(signing.public_bytes(key.public_key()))
    if own != bundle.fingerprint:
        raise InputError(
            f"{bundle_path} is for the key {bundle.fingerprint}, and {path} is {own}. Name the "
            "right one with --key, or ask the coordinator which was enrolled."
        )
    _warn_if_readable(path)
    return bundle.model_copy(update={"key": signing.private_text(key)})


def _warn_if_readable(path: Path) -> None:
    if path.stat().st_mode & 0o077:
        click.echo(f"Warning: others can read the key. Run chmod 600 {path}", err=True)
