"""Which files describe a project's environment. The service finds them in a repository, and a daemon in a folder."""

import hashlib
import re
from collections.abc import Iterable, Mapping

SETTINGS = ".nightdesk.toml"
DEVCONTAINERS = (".devcontainer/devcontainer.json", ".devcontainer.json")
MAX_BYTES = 64 * 1024  # of a settings file

_NAMED_DEVCONTAINER = re.compile(r"\.devcontainer/[^/]+/devcontainer\.json")
# Manifests count too, since many projects commit no lock file.
_LOCK_FILE = re.compile(
    r"""(.*/)?(
        [^/]*[.-]lock(b|file|\.json|\.ya?ml|\.toml|\.hcl)? | pylock\.[^/]*toml
        | [^/]*(requirements|constraints)[^/]*\.(txt|in) | requirements/[^/]+\.(txt|in) | pyproject\.toml
        | setup\.(py|cfg) | Pipfile | environment\.ya?ml | pixi\.toml | package\.json | npm-shrinkwrap\.json
        | pnpm-workspace\.yaml | \.npmrc | \.yarnrc(\.yml)? | deno\.jsonc? | go\.(mod|sum|work) | Cargo\.toml
        | rust-toolchain(\.toml)? | Gemfile | [^/]+\.gemspec | composer\.json | mix\.exs | pom\.xml
        | [^/]+\.gradle(\.kts)? | libs\.versions\.toml | gradle-wrapper\.properties | build\.sbt | [^/]+\.[cf]sproj
        | Directory\.Packages\.props | Package\.(swift|resolved) | pubspec\.yaml | vcpkg\.json | conanfile\.(txt|py)
        | \.tool-versions | \.?mise\.toml | \.(python|node|ruby)-version | \.nvmrc | \.gitmodules
    )""",
    re.VERBOSE,
)


def settings_paths(paths: Iterable[str]) -> list[str]:
    """Return the one file among a project's paths that holds its settings, or none."""
    present = set(paths)
    named = sorted(filter(_NAMED_DEVCONTAINER.fullmatch, present))
    return [path for path in (SETTINGS, *DEVCONTAINERS, *named) if path in present][:1]


def version(blobs: Mapping[str, str], settings: str, submodules: Iterable[str] = ()) -> str:
    """Return a digest of what a setup depends on: lock files, any file that its settings name, and submodules.

    `blobs` has git's id for each path of the project, and `submodules` the commit of each submodule.
    """
    words = {word.rpartition("}/")[2].removeprefix("./") for word in re.split(r"""[\s"'`;&|<>(),=\\\[\]]+""", settings)}
    names = {word.rpartition("/")[2] for word in words if word.endswith(".sh")}  # a command may change folder first
    if "make" in words:
        words |= {"Makefile", "makefile", "GNUmakefile"}
    inputs = (path for path in blobs if path in words or path.rpartition("/")[2] in names or _LOCK_FILE.fullmatch(path))
    return hashlib.sha256(ascii([*((path, blobs[path]) for path in sorted(inputs)), *submodules]).encode()).hexdigest()
