"""The `Visit` that each page's loader is given: the service, the visitor and the request's parameters."""

from dataclasses import dataclass
from urllib.parse import urlencode

from sqlalchemy import Select

from nightdesk.router.access.sign_in import Visitor
from nightdesk.router.web.deps import Service
from nightdesk.shared.base import spaces
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.tx import Row

Values = dict[str, object]

ROWS = 30


@dataclass(frozen=True)
class Visit:
    service: Service
    visitor: Visitor
    asked: dict[str, str]  # the address's parameters
    chat_cookie: str = ""  # the name of the cookie in which the page keeps which chat is open
    last_chat: str = ""  # its value

    @property
    def own_spaces(self) -> list[str]:
        """The spaces that the visitor belongs to: the team's, their own, and then any that they share."""
        audience = self.service.caller.audience
        return list(
            dict.fromkeys([spaces.TEAM, f"private:{self.visitor.person}", *sorted(audience.spaces if audience else ())])
        )

    def newest(self, tx: Tx, table: type[Row], query: Select[Row], rows: int = ROWS) -> tuple[list[Row], str | None]:
        """Return a page of rows, newest first, and the link to older ones."""
        if before := table.number_of(self.asked.get("before", "")):
            query = query.where(table.id < before)
        found = list(tx.scalars(query.order_by(table.id.desc()).limit(rows + 1)))
        return found[:rows], self.link_before(found[rows - 1].ref) if len(found) > rows else None

    def link_before(self, ref: str) -> str:
        return "?" + urlencode({name: value for name, value in self.asked.items() if name != "id"} | {"before": ref})
