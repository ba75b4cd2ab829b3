"""People, secrets, approvals, spending and the audit log."""

from typing import Any, Literal

from sqlalchemy import ForeignKey, Index, UniqueConstraint
from sqlalchemy.ext.hybrid import hybrid_property
from sqlalchemy.orm import Mapped, mapped_column, relationship

from nightdesk.shared.db.schema.base import Base, Grant, InSpace, Numbered, table
from nightdesk.shared.db.schema.policy import NOBODY, PURGED, Blank, Keep, Policy
from nightdesk.shared.db.schema.work import Thread

ApprovalState = Literal["pending", "approved", "denied", "expired", "cancelled"]


class Person(Grant, Base):
    __tablename__ = "people"
    __table_args__ = (UniqueConstraint("token_hash"),)
    policy = Policy(Keep("`person revoke` ends a token"), unfiltered="it is read to find out who is calling")

    name: Mapped[str] = mapped_column(primary_key=True)
    token_hash: Mapped[str | None]
    spaces: Mapped[list[str]] = mapped_column(default=list)  # private ones, besides their own
    revoked: Mapped[bool] = mapped_column(default=False)  # neither a token nor single sign-on lets them in
    turned_away: Mapped[bool] = mapped_column(default=False)  # by the provider, until they sign on again
    account: Mapped[int | None]  # the one that signs on as them. No other can take the name

    @hybrid_property
    def is_shut_out(self) -> bool:
        """Their access has ended: they are an outsider in every channel, and their machines and schedules wait."""
        return self.revoked | self.turned_away

    @property
    def is_let_in(self) -> bool:
        return not self.is_shut_out and bool(self.token_hash or self.account)


class Account(Numbered):
    """Someone at the provider of single sign-on, and what the provider last said of them."""

    __tablename__ = "accounts"
    __table_args__ = table(UniqueConstraint("issuer", "subject"))
    prefix = "ac"
    policy = Policy(Keep("it keeps a revoked person out"), unfiltered="it is read to find out who is calling")

    issuer: Mapped[str]
    subject: Mapped[str]
    person: Mapped[str]
    role: Mapped[Literal["member", "operator"] | None]  # None once their access has ended
    sealed: Mapped[str | None]  # the refresh token, encrypted, with which the provider is asked again
    good_until: Mapped[float]  # unless the provider confirms the role before then
    check_at: Mapped[float | None]  # when it is asked next


class SignIn(Grant, Base):
    """A one-time link, or a browser's cookie. It holds only while the token or account behind it does."""

    __tablename__ = "sign_ins"
    policy = Policy(Keep("it holds hashes, which expire"), unfiltered="it is read to find out who is calling")

    secret_hash: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[Literal["link", "cookie"]]
    token_hash: Mapped[str]
    person: Mapped[str]  # whom it speaks as
    expires_at: Mapped[float]
    account: Mapped[int | None]  # with single sign-on, in place of a token


class AuditEntry(Numbered):
    """One act in the audit log. The database refuses to change or delete it."""

    __tablename__ = "audit"
    __table_args__ = table(Index(None, "created_at"), Index(None, "action", "id"))
    prefix = "e"
    policy = Policy(Keep("it is append-only, and holds no words"), unfiltered="only operators are shown it")

    created_at: Mapped[float]
    actor: Mapped[str]
    acting_as: Mapped[str | None]  # whom an operator spoke for
    via: Mapped[str]
    action: Mapped[str]
    subject: Mapped[str | None]
    space: Mapped[str | None]
    detail: Mapped[dict[str, Any]]


class Secret(Grant, Numbered):
    __tablename__ = "secrets"
    prefix = "secret"
    policy = Policy(Keep("they are the operator's"), unfiltered="each is encrypted, and has its own list of spaces")

    name: Mapped[str]
    sealed: Mapped[str]
    spaces: Mapped[list[str]]
    hosts: Mapped[list[str]] = mapped_column(default=list)  # if it has any, jobs get only a placeholder
    investigate: Mapped[bool] = mapped_column(default=False)  # it can only read, so investigations get it too
    retired: Mapped[bool] = mapped_column(default=False)  # given to no job, but still masked


class Login(Grant, Base):
    """The OAuth tokens with which the service reaches its mailbox, or an MCP server."""

    __tablename__ = "logins"
    policy = Policy(Keep("they are the operator's"), unfiltered="each is encrypted, and no model or member reads it")

    name: Mapped[str] = mapped_column(primary_key=True)  # `email`, or `mcp:NAME`
    target: Mapped[str]  # the address that they were got for
    sealed: Mapped[str]
    expires_at: Mapped[float | None]  # of the access token, if its provider has said
    refresh_at: Mapped[float | None]
    busy_until: Mapped[float]  # a router is refreshing them. With a `problem`, none tries before this
    problem: Mapped[str | None]  # why the last refresh failed


class Approval(Grant, InSpace, Numbered):
    """A request for a person's approval. Only its decision ever changes, so what was approved is what is done."""

    __tablename__ = "approvals"
    __table_args__ = table(Index(None, "state", "session_id"), UniqueConstraint("job_id"))
    prefix = "a"
    policy = Policy(Blank(text=PURGED, summary=PURGED, target_thread=None, proposal={}), feed="approval")

    kind: Mapped[Literal["share", "job", "draft", "pull", "merge", "host", "tool", "post"]]
    summary: Mapped[str]
    text: Mapped[str]
    target_space: Mapped[str | None]
    target_thread: Mapped[str | None]
    job_id: Mapped[int | None] = mapped_column(ForeignKey("jobs.id"))
    message_id: Mapped[int | None] = mapped_column(ForeignKey("messages.id"))
    pull_id: Mapped[int | None] = mapped_column(ForeignKey("pulls.id"))
    proposal: Mapped[dict[str, Any]] = mapped_column(default=dict)  # a merge's commit, the hosts, or the tool
    decided_by: Mapped[str | None]
    always: Mapped[bool] = mapped_column(default=False)  # it was approved for its space from then on
    approver: Mapped[str]
    thread_id: Mapped[int] = mapped_column(ForeignKey("threads.id"))
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))
    state: Mapped[ApprovalState]
    created_at: Mapped[float]
    expires_at: Mapped[float]

    thread: Mapped[Thread] = relationship(lazy="joined", innerjoin=True)


class Usage(InSpace, Numbered):
    """One model call: what is reserved for it, and once it is `settled`, what it cost.

    Retention adds a day's like calls up into one row.
    """

    __tablename__ = "usage"
    __table_args__ = table(Index(None, "day", "settled"))
    prefix = "u"
    policy = Policy(Blank(person=NOBODY))

    day: Mapped[str]
    role: Mapped[str]
    person: Mapped[str | None]
    session_id: Mapped[int | None] = mapped_column(ForeignKey("sessions.id"))
    owner_id: Mapped[str]
    generation: Mapped[int]
    settled: Mapped[bool] = mapped_column(default=False)
    priced: Mapped[bool]
    usd: Mapped[float]
    tokens: Mapped[int]
    cached_tokens: Mapped[int] = mapped_column(default=0)
    calls: Mapped[int] = mapped_column(default=1)


class Tally(Base):
    """Running sums of `Usage`, so that checking a cap reads one row."""

    __tablename__ = "tallies"
    policy = Policy("delete", unfiltered="caps hold across spaces")

    day: Mapped[str] = mapped_column(primary_key=True)  # empty for a session's whole life
    scope: Mapped[str] = mapped_column(primary_key=True)  # empty for the whole service
    usd: Mapped[float]
    tokens: Mapped[int]
    unpriced_tokens: Mapped[int]
    messages: Mapped[int]  # how many were sent that nobody asked for
    allowances: Mapped[int] = mapped_column(default=1)  # how many times a daily cap applies, as an operator renews it
    awaited: Mapped[bool] = mapped_column(default=False)  # an owner may have it as `next_at_cap`
