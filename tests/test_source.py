"""Rules that hold over the whole source: what it imports, and that its examples run."""

import ast
import doctest
import importlib
import re
import sys
import tomllib
from collections import Counter
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tiny import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PROJECT = PYPROJECT["project"]
PACKAGES = [ROOT / p for p in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
SOURCE = {
    path.relative_to(package.parent).as_posix(): path.read_text("utf-8")
    for package in PACKAGES
    for path in sorted(package.rglob("*.py"))
}
FLOWERS_PUBLIC = ("flwr.app.", "flwr.clientapp.", "flwr.serverapp.")


def imports(text):
    """Full names, also of what a function imports."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_importing(wanted):
    return {file for file, text in SOURCE.items() if any(map(wanted, imports(text)))}


def test_the_internals_of_flower_and_ray_are_used_just_where_the_manual_says():
    flower = files_importing(
        lambda n: n.split(".")[0] == "flwr" and not n.startswith(FLOWERS_PUBLIC)
    )
    assert flower == {
        "fedshift/support/flower_constants.py",
        "fedshift/deployment/wire.py",
        "fedshift_client/site/supernode.py",
        "fedshift_server/deployment/grid.py",
        "fedshift_server/deployment/superlink.py",
        "fedshift_server/deployment/link.py",
        "fedshift_sim/flower_internals.py",
    }
    ray = {file for file, text in SOURCE.items() if "ray._private" in text}
    assert ray == {"fedshift_sim/pools/cluster.py"}
    manual = (ROOT / "docs/development.md").read_text("utf-8")
    assert [file for file in flower | ray if f"`{file}`" not in manual] == []


def test_only_the_edges_ask_whether_a_run_is_masked_or_noised():
    edges = re.compile(r"privacy/|settings/|report/|/cli[/.]|/options.py")
    asking = re.compile(r"(?i)epsilon|(?<!privacy\.)secure|settings\.(masked|noised|withholds)")
    assert {f for f, text in SOURCE.items() if asking.search(text) and not edges.search(f)} == {
        "fedshift/formats.py",  # a key of stored settings
        "fedshift/runs/records.py",  # a key of summary.json
        "fedshift_client/simulated.py",  # these two make the homes that a node is handed
        "fedshift_client/site/home.py",
    }


def test_no_folder_has_more_than_fifteen_files():
    sizes = Counter(Path(file).parent for file in SOURCE if not file.endswith("__init__.py"))
    assert max(sizes.values()) <= 15, sizes.most_common(1)


def test_no_test_tool_is_imported():
    assert files_importing(lambda name: name.startswith(("unittest", "pytest"))) == set()


def test_every_import_is_declared():
    extras = [group for name, group in PROJECT["optional-dependencies"].items() if name != "dev"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for group in (PROJECT["dependencies"], *extras)
        for line in group
    }
    imported = {name.partition(".")[0] for text in SOURCE.values() for name in imports(text)}
    others = imported - sys.stdlib_module_names - {package.name for package in PACKAGES}
    providers = metadata.packages_distributions()
    undeclared = [
        name
        for name in others
        if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ]
    assert "torch" in others and undeclared == []


def test_flower_has_a_ray_for_every_python_that_is_admitted():
    pins = [r.marker for r in map(Requirement, metadata.requires("flwr")) if r.name == "ray"]
    linux = {"sys_platform": "linux", "extra": "simulation"}
    for version in SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}.0" for n in range(30)):
        assert any(pin.evaluate(linux | {"python_full_version": version}) for pin in pins), version


@pytest.mark.parametrize("file", [file for file, text in SOURCE.items() if ">>> " in text])
def test_the_examples_in_docstrings(file):
    name = ".".join(Path(file).with_suffix("").parts).removesuffix(".__init__")
    assert doctest.testmod(importlib.import_module(name)).failed == 0
