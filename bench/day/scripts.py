"""What the models say. They always make the labelled decision, and know only what a request shows them."""

import re
from collections.abc import Iterable, Iterator, Sequence

from nightdesk.bench.day.provider import Move, Response
from nightdesk.bench.day.workload import WARM_UP, WORTH_KNOWING, Line
from nightdesk.bench.exchange import Call, Json, Request, call, pass_over, text_of

THOUGHT_TOKENS = 200  # before each command, and before a task's conclusion
WAITING = "Still working."
MAIN = "Be the team's one session: hear everything, answer, and fork a subagent for each task."
_PROSE = "This sentence stands for what a model would write here. "
_PROOF = re.compile(r"\b((?:line-\d+|warm-up)\.\d+)=\d+")


def answer(line: Line, proofs: Iterable[str]) -> str:
    return " ".join([f"{line.id}:", *proofs, _PROSE * (6 if line.kind in ("task", "problem") else 2)]).strip()


def line_answered(text: str) -> str:
    return text.partition(":")[0]


class Team:
    """Nightdesk's Router, sift, Workers, Watchdog and summaries."""

    def __init__(self, lines: Sequence[Line], speed: float) -> None:
        self._speed = speed
        self._by_text = {line.text: line for line in (WARM_UP, *lines) if line.asks or line.steps}
        self._idle = {line.text for line in lines if line.kind in ("chatter", "aside")} - set(WORTH_KNOWING)
        self._by_brief = {_brief(line): line for line in self._by_text.values()}

    def __call__(self, request: Request) -> Response:
        match request.role:
            case "router":
                moves = self._route(request) or [Move("OK")]  # to the check that follows a slow call
            case "sift":
                moves = [Move(pass_over(request, self._idle.__contains__))]
            case "worker":
                moves = self._work(request)
            case "watchdog":
                moves = [Move(call("verdict", state="progressing", reason=_PROSE))]
            case _:
                moves = [Move(_PROSE * 12)]  # the 120 words that a summary may have
        return Response(request.role, moves)

    def _route(self, request: Request) -> list[Move]:
        owners = {name: e["session"] for e in request.fresh if e.get("kind") == "session" for name in e["threads"]}
        moves, ignored = [], []
        for trigger in request.triggers:
            ids, line = [trigger["trigger"]], self._by_text.get(trigger["text"])
            if trigger["kind"] == "report":
                moves.append(Move(_pass_on(trigger), line_answered(trigger["text"])))
            elif line is None:
                ignored += ids
            elif line.right == "reply":
                moves.append(
                    Move(call("reply", thread=trigger["thread"], text=answer(line, []), triggers=ids), line.id)
                )
            elif line.right == "forward" and line.thread in owners:
                # Handing over the trigger would make its thread the session's, and each report go there too.
                moves.append(Move(call("steer", session=owners[line.thread], text=line.text), line.id))
                ignored += ids
            else:
                moves.append(
                    Move(call("dispatch", triggers=ids, brief=_brief(line), speculative=not line.asks), line.id)
                )
        return [*moves, Move(call("ignore", triggers=ignored))] if ignored else moves

    def _work(self, request: Request) -> list[Move]:
        own = self._by_brief[request.brief]
        lines = [*(line for line in self._heard(request) if line is not own), own]
        moves = list(self._advance(lines, request))
        reports = [move for move in moves if _is_report(move)]
        if reports and reports == moves and all(_is_done(line, _proofs(request)) for line in lines):
            last = next(line for line in lines if line.id == moves[-1].line)
            text = answer(last, _proofs_of(last, _proofs(request)))
            finish = call("finish", outcome="failed" if last.fails else "done", text=text)
            moves[-1] = Move(finish, last.id, moves[-1].thought)
        return sorted(moves, key=_order) or [Move(WAITING)]

    def _heard(self, request: Request) -> list[Line]:
        said = (event["text"] for event in request.events if "trigger" in event or event.get("kind") == "steer")
        return [self._by_text[text] for text in dict.fromkeys(said) if text in self._by_text]

    def _advance(self, lines: Iterable[Line], request: Request) -> Iterator[Move]:
        """Yield each line's next command or else its answer, unless the history has that already."""
        proofs, made = _proofs(request), _made(request)
        for line in lines:
            if step := next((step for step in line.steps if step.name not in proofs), None):
                if (command := step.command(self._speed)) not in made:
                    yield Move(call("start" if step.slow else "bash", command=command), line.id, THOUGHT_TOKENS)
            elif (text := answer(line, _proofs_of(line, proofs))) not in made:
                thought = THOUGHT_TOKENS if line.kind in ("task", "problem") else 0
                yield Move(call("report", text=text), line.id, thought)


class SingleSession(Team):
    """One strong session hears everything and forks subagents. Calls that only Nightdesk's design needs are free."""

    def __init__(self, lines: Sequence[Line], speed: float, open_seconds: float) -> None:
        super().__init__(lines, speed)
        self._keep_open = call("start", command=f"sleep {open_seconds:.0f}")  # or a plain reply would end it

    def __call__(self, request: Request) -> Response:
        if request.role == "router":
            return Response(None, [Move(_relay(trigger)) for trigger in request.triggers])
        if request.brief != MAIN:
            return super().__call__(request)
        moves = self._converse(request)
        if request.step == 0:
            moves.append(Move(self._keep_open))
        # A real single-session agent would answer in plain text, and need no call to end its turn afterwards.
        return Response("main" if moves or request.fresh else None, moves or [Move(WAITING)])

    def _converse(self, request: Request) -> list[Move]:
        lines, made = self._heard(request), _made(request)
        large = [line for line in lines if line.kind in ("task", "problem")]
        moves = list(self._advance([line for line in lines if line not in large], request))
        moves += [Move(call("fork", brief=_brief(line)), line.id) for line in large if _brief(line) not in made]
        ended = (event for event in request.fresh if event.get("kind") == "child" and event["outcome"] == "done")
        moves += [Move(call("report", text=event["text"]), line_answered(event["text"])) for event in ended]
        return sorted(moves, key=_order)


def _brief(line: Line) -> str:
    return f"See to this, check the result, and report what you found: {line.text}"


def _pass_on(report: Json) -> Call:
    return call("reply", thread=report["thread"], triggers=[report["trigger"]])


def _relay(trigger: Json) -> Call:
    if trigger["kind"] != "report":
        return call("dispatch", triggers=[trigger["trigger"]], brief=MAIN)
    return call("ignore", triggers=[trigger["trigger"]]) if trigger["text"] == WAITING else _pass_on(trigger)


def _made(request: Request) -> set[str]:
    """Return the commands, answers and briefs in the request's history."""
    return {str(value) for c in request.calls if isinstance(c.arguments, dict) for value in c.arguments.values()}


def _proofs(request: Request) -> dict[str, str]:
    """Return the proofs that commands have printed, by step."""
    outputs = [text_of(message) for message in request.messages if message["role"] == "tool"]
    outputs += [event["output"] or "" for event in request.events if event.get("kind") == "job"]
    return {found[1]: found[0] for output in outputs for found in _PROOF.finditer(output.replace("\\n", "\n"))}


def _proofs_of(line: Line, proofs: dict[str, str]) -> list[str]:
    return [proofs[step.name] for step in line.steps]


def _is_done(line: Line, proofs: dict[str, str]) -> bool:
    return all(step.name in proofs for step in line.steps)


def _is_report(move: Move) -> bool:
    return isinstance(move.act, Call) and move.act.name == "report"


def _order(move: Move) -> bool:
    """Sort `bash` calls last: a reply's calls run in order, and only `bash` holds up the next."""
    return isinstance(move.act, Call) and move.act.name == "bash"
