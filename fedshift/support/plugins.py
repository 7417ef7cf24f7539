"""Users' own code and data: named as module:Name, registered by a package, or handed over.

Settings hold only names. A Python object gets one from `name_of`, and is found under it while
`handing` lasts. It is never stored, so whoever opens its run later must hand it over again.
"""

import os
import pkgutil
import shlex
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from fedshift.errors import InputError, Refusal

Objects = Mapping[str, Any]  # by the names that settings hold

CODE_SETTINGS = ("model", "predictor_model", "method", "estimator")
OBJECT_SETTINGS = ("dataset", *CODE_SETTINGS)
DATA = "<data in memory>"
AT_SITES = "<data at the sites>"  # in a deployment
UNIMPORTABLE = "<object>"
SIMULATE = "fedshift_sim.simulate({})"
RESUME = "fedshift_sim.resume(RUN, {})"
LOAD = "fedshift.load(RUN, {})"

_handed: ContextVar[Objects] = ContextVar("handed")
_allowed: ContextVar[Collection[str] | None] = ContextVar("allowed", default=None)


@cache
def installed(group: str) -> dict[str, str]:
    """The entry points of `fedshift.GROUP`, as module:Name by their names."""
    return {point.name.lower(): point.value for point in entry_points(group=f"fedshift.{group}")}


def load(name: str, kind: str, registry: Mapping[str, str]) -> Any:
    """What `name` stands for. A module is installed, or lies in the working folder."""
    if not registry.get(name, "").startswith("fedshift."):
        permit(name, kind)
    if name in handed():
        return handed()[name]
    if _is_lost(name):
        raise _lost({kind: name}, LOAD if kind in ("model", "estimator") else SIMULATE)
    if name not in registry and os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        return pkgutil.resolve_name(registry.get(name, name))
    except Exception as error:
        raise InputError(
            f"Cannot load the {kind} {name}: {type(error).__name__}: {error}. Its module must be "
            "installed or lie in the working folder, on every machine that takes part."
        ) from error


@contextmanager
def allowing(names: Collection[str]) -> Iterator[None]:
    """At a real site, names come from the coordinator. While this lasts, only `names` pass."""
    token = _allowed.set(names)
    try:
        yield
    finally:
        _allowed.reset(token)


def permit(name: str, kind: str) -> None:
    """Call this before importing, reading or fetching anything that a setting names."""
    allowed = _allowed.get()
    if allowed is not None and name not in allowed:
        raise Refusal(
            f"It has not allowed the {kind} {name}. Its operator can, by adding "
            f"--allow {shlex.quote(name)} to `fedshift client start`."
        )


def name_of(code: object, taken: Objects) -> str:
    """module:Name if that finds `code`, and otherwise a name that no other in `taken` has."""
    own = getattr(code, "func", code)  # a partial
    short = getattr(own, "__name__", type(own).__name__).strip("<>")
    name = f"{getattr(code, '__module__', '')}:{getattr(code, '__qualname__', '')}"
    if _find(name) is code:
        return name
    name, number = f"{UNIMPORTABLE}:{short}", 1
    while taken.get(name, code) is not code:
        number += 1
        name = f"{UNIMPORTABLE}:{short}-{number}"
    return name


def handed() -> Objects:
    return _handed.get({})


@contextmanager
def handing(objects: Objects) -> Iterator[None]:
    token = _handed.set({**handed(), **objects})
    try:
        yield
    finally:
        _handed.reset(token)


def code_of(settings: object, needed: Collection[str] = CODE_SETTINGS) -> Objects:
    """Of the code that `settings` name, what another process could not import."""
    names = [name for setting in needed if (name := getattr(settings, setting))]
    found = {name: _find(name) for name in names if name.startswith("__main__:")}
    found |= {name: handed()[name] for name in names if name in handed()}
    return {name: code for name, code in found.items() if code is not None}


def _is_lost(name: str | None) -> bool:
    """Whether it names an object of some program, and this one does not have it."""
    if name is None or name in handed():
        return False
    own = name.startswith("__main__:") and _find(name) is None
    return own or name == DATA or name.startswith(f"{UNIMPORTABLE}:")


def check_handed(settings: object, needed: Collection[str], call: str) -> None:
    """`call` is the one that takes the objects, with {} for them."""
    if missing := {key: name for key in needed if _is_lost(name := getattr(settings, key))}:
        raise _lost(missing, call)


def _lost(names: Mapping[str, str], call: str) -> InputError:
    things = [key if name == DATA else f"{key} {name}" for key, name in names.items()]
    return InputError(
        f"This program lacks the {' and the '.join(things)}, and a run folder stores no Python "
        f"objects. Hand {'them' if len(names) > 1 else 'it'} over in Python, with "
        f"{call.format(arguments(names))}."
    )


def arguments(settings: Collection[str]) -> str:
    return ", ".join(f"{setting}=..." for setting in settings)


def _find(name: str) -> object:
    """Among the modules that are loaded already."""
    if name.partition(":")[0] in sys.modules:
        with suppress(AttributeError, ValueError):
            return pkgutil.resolve_name(name)
    return None
