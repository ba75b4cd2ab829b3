"""The base class and the field types that all sections of the settings share."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import PydanticCustomError

Seconds = Annotated[float, Field(gt=0, le=365 * 86400)]


def shaped(pattern: str, words: str) -> AfterValidator:
    """Return a validator for `pattern` whose error says "must be `words`", where pydantic's would show the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise PydanticCustomError("shape", "must be {words}", {"words": words})
        return text

    return AfterValidator(check)


Url = Annotated[str, shaped(r"(?s)https?://.*", "an address that starts with https:// or http://")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
