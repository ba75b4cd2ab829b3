"""Asks this machine's package tools which indexes they are set to. No question needs the network."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

TIME_LIMIT_SECONDS = 15
PROGRAMS = ("pip", "pip3", "python3", "uv", "npm", "pnpm", "yarn", "cargo", "go", "gem")
# What chooses an index, a settings file or a release of a tool. Tokens have variables of their own, which stay out.
VARIABLES = re.compile(
    r"PATH|HOME|XDG_CONFIG_(HOME|DIRS)|PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|CONFIG_FILE)"
    r"|UV_(INDEX|INDEX_URL|DEFAULT_INDEX|EXTRA_INDEX_URL|CONFIG_FILE|NO_CONFIG)"
    r"|(?i:npm_config_((@.+:)?registry|userconfig|globalconfig|prefix))|YARN_(REGISTRY|NPM_REGISTRY_SERVER)"
    r"|CARGO_(HOME|REGISTRIES_\w+_INDEX)|GO(PROXY|SUMDB|ENV|ROOT)|GEMRC"
    r"|RUSTUP_(HOME|TOOLCHAIN)|(PY|RB)ENV_(ROOT|VERSION)|(ASDF|MISE)_DATA_DIR|VOLTA_HOME|COREPACK_HOME"
)
_QUIET = {
    "COLUMNS": "10000",  # or pip would break an address across lines
    "NO_COLOR": "1",
    "LC_ALL": "C.UTF-8",
    "COREPACK_ENABLE_NETWORK": "0",
    "RUSTUP_AUTO_INSTALL": "0",
    "RUSTC_BOOTSTRAP": "1",  # `cargo config` is not stable yet
    "GOTOOLCHAIN": "local",
}
_NPM_SETTING = r'(?m)^(?:(@[\w.~-]+):)?registry = "(\S+)"'

Answers = dict[str, list[str]]  # addresses, by setting: "pip", "pip extra", "npm @scope", "npm default"


class Tools:
    def __init__(self, variables: dict[str, str]) -> None:
        self.late: list[str] = []  # the programs that did not answer in time
        self._variables = variables

    def ask(self) -> Answers:
        """Return the addresses as the tools give them, passwords included. Blocks."""
        askers: list[Callable[[], Answers]] = [self._pip, self._uv, self._npm, self._yarn, self._cargo, self._others]
        with ThreadPoolExecutor(len(askers)) as pool:
            return {key: urls for found in pool.map(lambda ask: ask(), askers) for key, urls in found.items()}

    def _pip(self) -> Answers:
        for pip in (["pip"], ["pip3"], ["python3", "-m", "pip"]):
            usual = re.findall(r"--index-url <url>.*?\(default:? (\S+)\)", self._run(*pip, "install", "--help"))
            if usual:
                break
        listed = dict(re.findall(r"(?m)^(\S+)='(.*)'$", self._run(*pip, "config", "list") if usual else ""))

        def setting(name: str) -> list[str]:
            values = [self._variables.get(f"PIP_{name.upper().replace('-', '_')}")]
            values += [listed.get(f"{section}.{name}") for section in ("install", "global")]
            return next(filter(None, values), "").replace("\\n", " ").split()

        return {
            **({"pip": chosen} if (chosen := setting("index-url")) else {"pip default": usual}),
            "pip extra": setting("extra-index-url"),
            "pip links": setting("find-links"),
        }

    def _uv(self) -> Answers:
        said = self._run("uv", "pip", "compile", "-", "--emit-index-url", "--no-header", "--offline", "--no-cache")
        return {
            "uv": re.findall(r"(?m)^--index-url (\S+)", said),
            "uv extra": re.findall(r"(?m)^--extra-index-url (\S+)", said),
        }

    def _npm(self) -> Answers:
        """Ask npm and pnpm. The plain listing is parsed, as --json leaves out an address that has a password."""
        quiet = "--logs-max=0", "--no-update-notifier"
        said = self._run("npm", "config", "list", *quiet)
        found = {f"npm {scope}".strip(): [url] for scope, url in re.findall(_NPM_SETTING, said)}
        given = [url for name, url in self._variables.items() if name.lower() == "npm_config_registry"]
        of_pnpm = self._run("pnpm", "config", "get", "registry").split()
        usual = [] if "npm" in found else self._run("npm", "config", "get", "registry", *quiet).split()
        return {"npm": given or ([] if usual else of_pnpm), "npm default": usual, "pnpm": of_pnpm} | found

    def _yarn(self) -> Answers:
        first = re.findall(r"https?://\S+", self._run("yarn", "config", "get", "registry"))
        return {"yarn": first or self._run("yarn", "config", "get", "npmRegistryServer").split()}

    def _cargo(self) -> Answers:
        """Ask Cargo for its mirror. It does not report its default."""
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
            settings = json.loads(self._run("cargo", "-Zunstable-options", "config", "get", "--format", "json"))
            name = settings["source"]["crates-io"]["replace-with"]
            return {
                "cargo": [settings["source"].get(name, {}).get("registry") or settings["registries"][name]["index"]]
            }
        return {}

    def _others(self) -> Answers:
        return {
            "go": re.split(r"[,|\s]+", self._run("go", "env", "GOPROXY")),
            "go sums": [
                f"https://{name}" for name in re.findall(r"^[\w-]+\.[\w.-]+$", self._run("go", "env", "GOSUMDB"))
            ],
            "gem": re.findall(r"(?m)^https?://\S+", self._run("gem", "sources", "--list")),
        }

    def _run(self, name: str, *arguments: str) -> str:
        """Return a tool's output, or "" if it fails. It runs in /, so that it reads no project's settings."""
        if name in self.late or not (program := shutil.which(name, path=self._variables["PATH"])):
            return ""
        with (
            contextlib.suppress(OSError),
            subprocess.Popen(
                [program, *arguments],
                cwd="/",
                env=self._variables | _QUIET,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            ) as process,
        ):
            try:
                said = process.communicate(timeout=TIME_LIMIT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                self.late.append(name)
                os.killpg(process.pid, signal.SIGKILL)
            else:
                return "" if process.returncode else said.decode(errors="replace")
        return ""
