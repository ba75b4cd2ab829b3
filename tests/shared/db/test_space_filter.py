"""Every table is behind the space filter, for reading and for writing, or its policy says why not."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import aliased

from nightdesk.shared.base.spaces import Audience
from nightdesk.shared.db.operations import Operation
from nightdesk.shared.db.schema import Base, InboxItem, InSpace, Job, Link, Session
from nightdesk.shared.db.schema.policy import Blank
from nightdesk.shared.domain.work import jobs
from tests.cli.upkeep.conftest import story  # noqa: F401
from tests.shared.db.test_store import (
    address,  # noqa: F401
    open_store,
)

COVERED = [mapper.class_ for mapper in Base.registry.mappers if issubclass(mapper.class_, InSpace)]
SPACES = ["private:a", "private:b", "public:c", "team"]


@pytest.mark.parametrize("name", Base.metadata.tables)
def test_every_table_has_a_policy_and_is_covered_or_says_why_not(name):
    (table,) = (mapper.class_ for mapper in Base.registry.mappers if mapper.class_.__tablename__ == name)
    assert (table in COVERED) != bool(table.policy.unfiltered)
    named = [*table.policy.quotes, *filter(None, table.policy.quotes.values())]
    assert {*named, *(table.policy.purge if isinstance(table.policy.purge, Blank) else ())} <= {
        *sa.inspect(table).attrs.keys()
    }


@pytest.fixture
def store(story, address):  # noqa: F811
    """With a session, an inbox and a job in each space."""
    story.move_to(address)
    for session in [story.starts("member-1", "A task", "main", space) for space in SPACES]:
        story.write(lambda tx, ref=session: jobs.create_service_job(tx, tx.find(Session, ref), Operation(type="mcp")))
    yield (store := open_store(address))
    store.close()


def test_jobs_and_inboxes_are_read_only_in_their_spaces(store):
    def seen(tx, table):
        ways = tx.rows(table), tx.scalars(sa.select(table)), filter(None, (tx.get(table, n) for n in range(50)))
        return [sorted({tx.get_one(Session, row.session_id).space for row in rows}) for rows in ways]

    for table in (Job, InboxItem):
        assert asyncio.run(store.seen_by(Audience.of_prompts("private:b")).read(seen, table)) == [SPACES[1::2]] * 3


@pytest.mark.parametrize("form", [lambda table: table, lambda table: table.__table__], ids=["class", "table"])
def test_an_update_or_a_deletion_changes_only_the_spaces_that_it_sees(store, form):
    def change(tx):
        tx.execute(sa.update(form(Job)).values(output="changed"))
        tx.execute(sa.update(Link).where(Link.session_id.in_(sa.select(Session.id))).values(attached=True))
        tx.execute(sa.delete(form(InboxItem)))
        with pytest.raises(sa.exc.InvalidRequestError, match="space filter"):
            tx.execute(sa.update(Job), [{"id": 1, "output": "changed"}])
        with pytest.raises(sa.exc.InvalidRequestError, match="space filter"):
            tx.execute(sa.update(aliased(form(Job))).values(output="changed"))

    def after(tx):
        queries = (
            sa.select(Job.space).where(Job.output == "changed"),
            sa.select(Session.space).join(Link).where(Link.attached),
            sa.select(InboxItem.space).distinct(),
        )
        return [sorted(tx.scalars(query)) for query in queries]

    async def scenario():
        await store.seen_by(Audience.of_prompts("private:b")).write(change)
        return await store.read(after)

    assert asyncio.run(scenario()) == [SPACES[1::2], SPACES[1::2], SPACES[::2]]
