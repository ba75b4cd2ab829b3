"""A pull request that a person opens for a session that has stopped work. No model has a part in it."""

from nightdesk.shared.base import spaces
from nightdesk.shared.base.text import headline, steer_event
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.operations import Propose
from nightdesk.shared.db.schema import Job, Pull
from nightdesk.shared.domain.history import steps
from nightdesk.shared.domain.work import inbox, jobs, messages, pulls, sessions
from nightdesk.shared.tracing import spans
from nightdesk.shared.turns import marks, owners

WAIT_SECONDS = 50  # that the person's request waits for the outcome
# It takes the files that the person saw, and not all that `git add` would, such as caches that no .gitignore names.
COMMIT = """\
cd "$HOME/$folder" 2>/dev/null || { echo "The session's checkout is gone."; exit 1; }
git add --update
printf %s "$paths" | base64 -d | git update-index --add --remove -z --stdin
git diff --cached --quiet || git -c core.hooksPath=/dev/null commit -q -m "$message"
"""


def asks_for(job: Job) -> bool:
    """Return whether a person started this job."""
    return isinstance(job.operation, Propose) and bool(job.operation.by)


def ended(tx: Tx, job: Job) -> None:
    """Have the session follow what was opened, as if it had done that itself, and tell those who asked for the work."""
    session, asked = job.session, Propose.of(job)
    pull, by = tx.get_one(Pull, asked.pull), messages.name_of(tx, asked.by or "")
    if job.succeeded and not session.live:  # so this wakes no model, and is read with whatever does
        news = f"A member has committed your changes in {pull.repository}, for a pull request. {job.output}"
        inbox.put(tx, session, "note", steer_event(steps.SERVICE, news))
    if not session.live and pulls.outstanding(tx, session):
        session.state, session.following, session.ended_at = "waiting", True, None
        session.trace = spans.under(session.trace)
        marks.begin(tx, owners.SESSION.of(tx, session), "approval" if pull.state == "asked" else "review")
    if not session.at_work and session.state not in ("queued", "running"):
        jobs.release(tx, session)
    if pull.url:
        sessions.notify(tx, session, f"{by} opened {pull.url} from {sessions.title(session)}.")
    elif not job.succeeded and tx.now > job.created_at + WAIT_SECONDS - 1:
        cause = "." if spaces.is_public(session.space) else f": {headline(job.output, 300)}"
        sessions.notify(tx, session, f"The pull request that {by} asked for could not be opened{cause}")
