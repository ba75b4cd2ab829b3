"""Tools as typed objects: one class gives a tool's definition, parses its calls and carries them out."""

import inspect
import json
from abc import abstractmethod
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_snake

from nightdesk.shared.base.errors import UserError, describe_invalid
from nightdesk.shared.db.database import Tx
from nightdesk.shared.model import loose_arguments
from nightdesk.shared.model.replies import Call
from nightdesk.shared.settings.main import Settings


class ToolError(UserError):
    """A call that was not carried out. The message tells the model why, and what to do instead."""

    @property
    def result(self) -> str:
        return f"Error: {self}"


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
Caller = TypeVar("Caller")
Result = TypeVar("Result")


class Tool(BaseModel):
    """A subclass's docstring and field descriptions are what the model reads."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def is_offered(cls, settings: Settings) -> bool:
        """Return whether models are told of this tool. One that can't work in this service should cost no tokens."""
        return True


class Action(Tool, Generic[Caller, Result]):
    """A tool that carries itself out. The Worker, the Router and idle thinking each have their own `Caller`."""

    @abstractmethod
    def carry_out(self, tx: Tx, caller: Caller, settings: Settings, /) -> Result:
        """Carry out the call and return its result. To refuse, raise ToolError before changing anything."""


# The Worker and the Router both have the tools below, and each adds its own `carry_out`.


class Share(Tool):
    """Post in a wider space, if the asker approves."""

    thread: Text = Field(max_length=200)
    text: Text = Field(max_length=10_000)
    space: str | None = Field(None, max_length=210, description="Default: team. Or public:ID.")


class Post(Tool):
    """Speak elsewhere, or mention people, when asked."""

    to: Text = Field(max_length=200, description="#room, @name, me, here, author, team or org/repo#12.")
    text: str | None = Field(None, max_length=10_000, description="Leave out for the work's outcome, once done.")
    mention: list[Annotated[Text, Field(max_length=200)]] | None = Field(None, max_length=10)


class Schedule(Tool):
    """Have a request come back later, once or repeatedly, if a person asks."""

    text: Text = Field(max_length=2000, description="What to do or say then, understandable by itself.")
    at: str | None = Field(None, max_length=40, description="Once, as 2031-05-06T09:00.")
    cron: str | None = Field(None, max_length=100, description="Or repeatedly, in five fields.")
    zone: str | None = Field(None, max_length=60, description="Such as Europe/Paris. Default: the team's.")
    trigger: str | None = Field(None, description="The request for it.")
    to: str | None = Field(None, max_length=200, description="If elsewhere, as in `post`.")


class Unschedule(Tool):
    """Cancel a schedule, such as r3."""

    schedule: str
    trigger: str | None = None


class Recall(Tool):
    """Search all past talk and steps, or open some word for word."""

    query: str | None = Field(None, max_length=500, description="Keywords or a question.")
    open: str | None = Field(
        None, max_length=60, description="Or an id (st41, st41-st60, t7, s2), or a list: schedules."
    )
    offset: int | None = Field(None, ge=0)


class Remember(Tool):
    """Keep something lasting for later tasks, in one sentence. No secrets."""

    kind: Literal["fact", "preference", "goal"]
    text: Text
    replaces: str | None = Field(None, description="A memory that the member's words contradict, such as mem3.")


class Forget(Tool):
    """Delete a memory, such as mem3."""

    memory: str


T = TypeVar("T", bound=Tool)


class Toolbox(Generic[T]):
    """One role's tools. A tool's name is that of its class, in snake case."""

    def __init__(self, *tools: type[T]) -> None:
        self.classes = {to_snake(tool.__name__): tool for tool in tools}
        self.definitions = [_define(name, tool) for name, tool in self.classes.items()]
        self._schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.definitions}

    def offered(self, settings: Settings) -> list[dict[str, Any]]:
        return [tool for tool in self.definitions if self.classes[tool["function"]["name"]].is_offered(settings)]

    def parse(self, call: Call) -> T:
        if call.error:
            raise ToolError(call.error)
        if call.name not in self.classes:  # a stored call, of a tool that an upgrade has taken away
            raise ToolError(f"there is no tool {call.name}.")
        arguments = loose_arguments.mend(json.loads(call.arguments), self._schemas[call.name])
        try:
            return self.classes[call.name].model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            raise ToolError(describe_invalid(error.errors(), "no such argument")) from None

    def parse_or_none(self, call: Call) -> T | None:
        try:
            return self.parse(call)
        except ToolError:
            return None


def _define(name: str, tool: type[Tool]) -> dict[str, Any]:
    """Return the tool's definition, using only the part of JSON Schema that every provider takes."""
    schema = tool.model_json_schema()
    properties = {}
    for key, field in schema["properties"].items():
        flat = field | field.get("anyOf", [{}])[0]
        properties[key] = {word: flat[word] for word in ("type", "enum", "items", "description") if word in flat}
        properties[key].get("items", {}).pop("maxLength", None)
    parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    description = " ".join((inspect.getdoc(tool) or "").split())
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
