"""`nightdesk init`: asks the questions, tries the answers, and writes the settings file."""

import dataclasses
import os
import sys
from asyncio import Runner
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click

from nightdesk.cli import folder, screen
from nightdesk.cli.serve.up import HOST_WARNING
from nightdesk.cli.setup import draft, questions
from nightdesk.cli.setup.checks import checking, embedding, machine, models, outside
from nightdesk.cli.setup.checks.checking import Check
from nightdesk.cli.setup.questions import Answers, variable_of
from nightdesk.cli.terminal import command_line, inert, show
from nightdesk.shared.base.errors import UserError
from nightdesk.shared.base.text import clean
from nightdesk.shared.settings import endpoints
from nightdesk.shared.settings.channel_registry import Question
from nightdesk.shared.settings.main import FILE, PREFIX, Settings

Plan = Callable[[Settings], list[Check]]

_ADDRESS, _KEY = "models.api_base", "models.api_key"


def run(data: Path, config: Path | None, given: Answers, seconds: int | None, *, ask: bool, force: bool) -> None:
    """Interview the user and write the settings. With no `seconds`, answers are validated but not tried."""
    file = Path(os.path.realpath(config or data / FILE))
    with checking.run_then_exit() as runner:
        if ask and not sys.stdin.isatty():
            raise UserError("init asks questions, and this is no terminal. Pass --yes, with flags for the answers")
        replace = _may_replace(file, ask=ask, force=force)
        if not config:
            folder.create(data)
        if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
            raise UserError(f"Cannot write {file}: {file.parent} is not a folder that this user can write in")
        interview = Interview(runner, dict(given), seconds, ask)
        interview.run(data, file)
        if kept := draft.save(file, draft.text(interview.answers), replace=replace):
            show(f"\nThe earlier file is kept as {kept}.")
        options = [*folder.option(data), *(["--config", str(file)] if config else [])]
        show(f"\nWrote {file}, which only you can read.\nStart the service: {command_line('up', *options)}")


def _may_replace(file: Path, *, ask: bool, force: bool) -> bool:
    if not os.path.exists(file):
        return False
    if not file.is_file():
        raise UserError(f"{file} is not a file")
    if force or (ask and click.confirm(f"{file} exists. Start afresh, and keep a copy of it?")):
        return True
    raise UserError(f"{file} exists, and is left as it is. Edit it, or pass --force to replace it")


@dataclasses.dataclass
class Interview:
    runner: Runner
    given: Answers  # by flags. Each is used once, so that a wrong one can be asked for
    seconds: int | None
    ask: bool
    answers: Answers = dataclasses.field(default_factory=dict)
    _earlier: Answers = dataclasses.field(default_factory=dict)  # those that failed a check: the next try's defaults

    def run(self, data: Path, file: Path) -> None:
        self._part("Name", lambda: [questions.NAME])
        self._part("Models", self._model_questions, lambda settings: models.checks(settings, file))
        self._part("Memory", lambda: [questions.EMBEDDING], partial(embedding.checks, data=data), skippable=True)
        self._part(
            "Sandbox", [questions.SANDBOX, questions.NETWORK].copy, lambda settings: [machine.sandbox(settings, data)]
        )
        for name in self._channels():
            title = f"{name} (see docs/how-to/channels/{name}.md)"
            self._part(title, questions.BY_CHANNEL[name].copy, partial(_channel, name), skippable=True)
        self._part("Budget", questions.BUDGET.copy)
        self._part("Backups", lambda: [questions.BACKUP])

    def _model_questions(self) -> list[Question]:
        self._answer(question := questions.provider(self.given))
        provider = self.answers[question.key]
        if self._earlier.get(question.key, provider) != provider:
            self._earlier = {}  # above all, one provider's key must not go to another
        address = self.given.get(_ADDRESS) or self._earlier.get(_ADDRESS) or os.environ.get(f"{PREFIX}MODELS__API_BASE")
        if os.environ.get(variable := questions.PROVIDERS.get(provider, "")) and _KEY not in self.given:
            if address and not endpoints.is_own(provider, address, os.environ):
                show(f"{variable} is not sent to your own endpoint. If that needs a key, give it as {_KEY}.")
            else:
                show(f"The key is taken from {variable}, which the service will need too.")
        return questions.models(provider, address)

    def _channels(self) -> list[str]:
        known = questions.BY_CHANNEL
        named = [name for name in known if any(each.key in self.given or variable_of(each) for each in known[name])]
        self._title("Channels")
        while self.ask:
            typed = click.prompt(f"Any of {', '.join(known)}", ", ".join(named) or "none")
            chosen = [name for name in typed.lower().replace(",", " ").split() if name != "none"]
            if not (unknown := [name for name in chosen if name not in known]):
                return list(dict.fromkeys(chosen))
            show(f"There are no questions for {', '.join(unknown)}. docs/README.md has every channel.", "red")
        return named

    def _part(
        self, title: str, asks: Callable[[], list[Question]], plan: Plan | None = None, *, skippable: bool = False
    ) -> None:
        before, self._earlier = dict(self.answers), {}
        self._title(title)
        while True:
            for question in (asked := asks()):
                self._answer(question)
            if self._works(plan, mail=asked[0].key.startswith("email.")):
                return
            if not self.ask:
                raise UserError("Nothing was written. Put the fault right, or pass --no-check")
            ways = click.Choice(["retry", "keep", *(["skip"] if skippable else [])])
            if (way := click.prompt("Try again, or keep the answers as they are?", "retry", type=ways)) == "keep":
                return
            self._earlier, self.answers = self.answers, dict(before)
            if way == "skip":
                return

    def _title(self, title: str) -> None:
        if self.ask:
            click.secho(f"\n{title}", bold=True)

    def _works(self, plan: Plan | None, *, mail: bool) -> bool:
        if not (plan and self.seconds):
            return True
        settings = draft.settings(self.answers, mail=mail)
        with screen.progress(lambda: "Checking"):
            findings = self.runner.run(checking.run(plan(settings), settings, self.seconds))
        checking.report(findings)
        return not checking.any_fault(findings)

    def _answer(self, question: Question) -> None:
        flagged = self.given.pop(question.key, None)
        if variable := variable_of(question):
            if flagged is not None:
                raise UserError(f"{variable} is set, and would override the {question.key} that you gave")
            show(f"{question.key} is taken from {variable}, which the service will need too.")
            return None
        while True:
            try:
                return self._take(question, self._prompt(question) if flagged is None else flagged)
            except UserError as error:
                if not (self.ask and (question.asked or flagged is not None)):
                    raise
                show(str(error), "red")
                flagged, question = None, dataclasses.replace(question, asked=True)

    def _prompt(self, question: Question) -> str:
        default = self._earlier.get(question.key, question.default)
        if question.key == _KEY and self._earlier.get(_ADDRESS) != self.answers.get(_ADDRESS):
            default = ""  # it was given for another endpoint
        if not (self.ask and (question.asked or question.key in self._earlier)):
            return default
        text = question.text + (f" ({', '.join(question.choices)})" if question.choices else "")
        if default:
            text += " [as before]" if question.secret else f" [{inert(default)}]"
        elif question.optional:
            text += " [none]"
        typed: str = click.prompt(text, default, hide_input=question.secret, show_default=False)
        if question.key == questions.SANDBOX.key and typed.strip() == "host":
            show(HOST_WARNING, "yellow")
            if not click.confirm("Run commands with no sandbox?"):
                return self._prompt(question)
        return "" if question.optional and typed == "none" and not question.choices else typed

    def _take(self, question: Question, answer: str) -> None:
        key, answer = question.key, clean(answer).strip()
        if not answer:
            if question.optional:
                return
            how = "" if self.ask else f": pass --set {key}={'@FILE' if question.secret else 'VALUE'}"
            raise UserError(f"{key} needs an answer{how}")
        if question.choices and answer not in question.choices:
            raise UserError(f"{key} must be one of {', '.join(question.choices)}")
        if key.endswith(".account") and len(answer.split()) > 1:
            raise UserError(f"{key} must be one word")
        if question.secret and not answer.isprintable():
            raise UserError(f"{key} must be one line, with no control characters")
        draft.validate(self.answers | {key: answer}, key)
        self.answers[key] = answer


def _channel(name: str, settings: Settings) -> list[Check]:
    return [outside.channel(settings, name)]
