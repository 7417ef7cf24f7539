"""Whether a site and its coordinator run the same fedshift."""

from functools import cache
from importlib.metadata import version

from fedshift.errors import RunError

PROTOCOL = 2  # raised by any change to the messages
CURE = "Install the same fedshift on both sides."
# All that a site of the first protocol says about a message that it cannot read.
FIRST_PROTOCOLS_FAULT = "It could not use its data or these settings; the site's own log says why."


@cache
def own_version() -> str:
    return f"fedshift {version('fedshift')} (protocol {PROTOCOL})"


def check_version(coordinators: object) -> None:
    """At a site, before it reads anything else of a message. The first protocol names none."""
    if coordinators != own_version():
        theirs = "an older one" if coordinators is None else str(coordinators)[:80]
        raise RunError(
            f"The versions differ: the site runs {own_version()}, and the coordinator {theirs}. "
            f"{CURE}"
        )


def explained_by_version(reason: str) -> str:
    """At the coordinator: the `reason` of a site's error, or what lies behind it."""
    if reason != FIRST_PROTOCOLS_FAULT:
        return reason
    return f"The versions differ: the site runs an older fedshift than {own_version()}. {CURE}"
