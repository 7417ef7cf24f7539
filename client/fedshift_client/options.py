"""The flags that `client start` and `client check` share: the site's data, and its terms."""

from collections.abc import Callable
from functools import reduce
from typing import TYPE_CHECKING, Any

import click

from fedshift.cli.options import Command, settings_options
from fedshift.cli.shared import PATH
from fedshift.data.options import SITE_COLUMNS, Reading
from fedshift.settings import TEXT_ENCODER, Settings, with_absolute_paths

if TYPE_CHECKING:
    from fedshift_client.privacy.terms import Terms


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    return lambda command: reduce(lambda so_far, add: add(so_far), reversed(options), command)


data_options = _together(
    click.option(
        "--data",
        required=True,
        type=PATH,
        help="The folder with this site's training and test rows, or with test rows alone.",
    ),
    settings_options(
        Settings.model_fields.keys() - {*SITE_COLUMNS, *Reading.model_fields}, config=False
    ),
)
terms_options = _together(
    click.option(
        "--allow",
        multiple=True,
        metavar="NAME",
        help="A model or plug-in that the coordinator may name, beyond fedshift's own. Repeat "
        "it for each.",
    ),
    click.option(
        "--offer",
        multiple=True,
        metavar="COLUMN",
        help="A column that `fedshift server monitor` may name with --audit, --by or --weight. "
        "Repeat it for each.",
    ),
    click.option(
        "--encoder",
        metavar="NAME",
        help="The pretrained encoder that this site runs, by its Hugging Face name or folder. "
        f"It must be the run's.  [default with --text: {TEXT_ENCODER}]",
    ),
    click.option(
        "--pin",
        "pins",
        multiple=True,
        metavar="FINGERPRINT",
        help="Join only runs with --secure, and only with these sites. Repeat it for each.",
    ),
    click.option(
        "--allow-unmasked",
        is_flag=True,
        help="Also join runs with --unmasked, whose coordinator reads this site's own updates "
        "and counts, however small.",
    ),
    click.option("--require-secure", is_flag=True, help="Join only runs with --secure."),
    click.option(
        "--min-sites",
        type=click.IntRange(2),
        metavar="N",
        help="Join only runs with --secure, and sums of at least N sites.",
    ),
    click.option(
        "--max-epsilon",
        type=click.FloatRange(0.05, 1000),
        metavar="E",
        help="Join only runs with --epsilon, until all of them together have spent this much.",
    ),
    click.option(
        "--keep-results-private",
        is_flag=True,
        help="Send no prevalence, warning or score, not even toward a total.",
    ),
)


def take_terms(flags: dict[str, Any]) -> "Terms":
    """Takes the flags of `terms_options` out of `flags`."""
    from fedshift.deployment.signing import parse_fingerprint
    from fedshift_client.privacy.terms import Terms

    given = {name: flags.pop(name) for name in Terms.model_fields if name in flags}
    named = Settings(text=flags.get("text"), encoder=given["encoder"])
    given["encoder"] = with_absolute_paths(named).encoder
    return Terms.model_validate(given | {"pins": map(parse_fingerprint, given["pins"])})
