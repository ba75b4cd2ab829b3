"""What all writes to a forge share: the channel, who asked for the work, and the checks on what would go out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import select

from nightdesk.router.access import masking
from nightdesk.router.channels.base import ChannelError
from nightdesk.router.channels.forge import markdown
from nightdesk.router.channels.forge.channel import HostedForge
from nightdesk.router.intake.incoming import Attachment
from nightdesk.router.service_jobs.base import ServiceJob
from nightdesk.shared.base.errors import ServiceJobError
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Owner, Session, Trigger

_MOST_IMAGE_BYTES = 10 * 2**20


def hosted(service_job: ServiceJob, source: str) -> HostedForge:
    forge = service_job.forge(source)
    assert isinstance(forge, HostedForge)
    return forge


def requests(tx: Tx, session: Session) -> list[Trigger]:
    """Return what members have asked of the session in their own words, oldest first."""
    given = select(Trigger).filter_by(session_id=session.id, addressed=True, withheld=None)
    given = given.where(Trigger.state.in_(("dispatched", "forwarded"))).order_by(Trigger.id)
    return [trigger for trigger in tx.scalars(given) if trigger.is_members_own]


async def asked_of(service_job: ServiceJob) -> tuple[Session, list[Trigger]]:
    """Return the job's session, and its `requests`."""

    def load(tx: Tx, owner: Owner) -> tuple[Session, list[Trigger]]:
        session = tx.get_one(Session, service_job.job.session_id)
        return session, requests(tx, session)

    return await service_job.turn.write(load)


async def images(service_job: ServiceJob, files: Sequence[int]) -> list[Attachment]:
    """Return the stored files, or raise if one is not an image that every forge takes."""

    def load(tx: Tx, owner: Owner) -> list[Attachment]:
        return [Attachment(file.name, file.content) for file in (tx.get_one(File, number) for number in files)]

    found = await service_job.turn.write(load) if files else []
    for image in found:
        if not markdown.image_type(image.content) or len(image.content) > _MOST_IMAGE_BYTES:
            raise ServiceJobError(f"Nothing was sent: {image.name} is not a PNG, JPEG, GIF or WebP of up to 10 MiB.")
    return found


async def refuse_secrets(service_job: ServiceJob, *texts: str | None) -> None:
    secrets = await service_job.turn.write(lambda tx, owner: service_job.vault.to_mask(tx, owner.space))
    if leaked := masking.found_in("\n".join(filter(None, texts)).encode(), secrets):
        raise ServiceJobError(f"Nothing was sent: this holds the secret {leaked}. Take it out.")


@contextmanager
def noting(notes: list[str], what: str) -> Iterator[None]:
    """Note a refusal and go on. A fault that may pass is still raised, so that the job is tried again."""
    try:
        yield
    except ChannelError as error:
        if not error.permanent:
            raise
        notes.append(f"{what}: {error}")


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
