"""The tree stays small enough to find things in, and the dependencies match the imports."""

import ast
import re
import sys
import tomllib
from importlib.metadata import files, packages_distributions

from nightdesk.shared.settings.channel_registry import CHANNELS
from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE = list(PROJECT["tool"]["setuptools"]["package-dir"].values())
NOT_IMPORTED = {"litellm", "tzdata"}  # one is loaded by name, and the other by `zoneinfo`


def declared(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def imported(*folders):
    modules = set()
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                within = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                modules |= {tuple((within + alias.name).split(".")) for alias in node.names}
    ours, installed = sys.stdlib_module_names | {"nightdesk", "scripts", "tests"}, packages_distributions()
    found = {holder(module, installed[module[0]]) for module in modules if module[0] not in ours}
    return {name.lower().replace("_", "-") for name in found}


def holder(module, distributions):
    """Where several distributions share a namespace, the one whose files have the most of the module's path."""

    def depth(name):
        paths = [file.with_suffix("").parts for file in files(name)]
        return sum(any(path[:size] == module[:size] for path in paths) for size in range(1, len(module) + 1))

    return max(distributions, key=depth) if len(distributions) > 1 else distributions[0]


def test_no_package_has_more_than_15_entries():
    """The channels' own folders are not counted, so that there is always room for another. Nor are migrations."""
    packages = {path.parent for folder in (*SOURCE, "tests") for path in (ROOT / folder).rglob("__init__.py")}
    counted = packages - {ROOT / "router/channels" / name for name in CHANNELS}
    packages.remove(ROOT / "shared/db/migrations/versions")
    entries = {path: [each for each in path.glob("[!._]*") if each.is_file() or each in counted] for path in packages}
    sizes = {str(path.relative_to(ROOT)): len(found) for path, found in entries.items()}
    assert len(sizes) > 50
    assert not {name: size for name, size in sizes.items() if size > 15}, "group some of their files in a subpackage"


def test_the_default_install_holds_what_the_source_imports_and_nothing_else():
    project = PROJECT["project"]
    extras = {name: declared(listed) for name, listed in project["optional-dependencies"].items()}
    assert imported(*SOURCE) - extras["plot"] | NOT_IMPORTED == declared(project["dependencies"])
    assert imported("tests", "scripts") <= declared(project["dependencies"]) | extras["dev"]
