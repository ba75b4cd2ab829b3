"""A peer's task in A2A's terms: its status, its history, and the answer and files as artifacts."""

from collections.abc import Container
from datetime import UTC, datetime

from a2a import types

from nightdesk.router.intake.incoming import MAX_FILES_BYTES
from nightdesk.router.peers import parts, tasks
from nightdesk.shared.db.database import Tx
from nightdesk.shared.db.schema import File, Message, PeerTask, Trigger

_NOTHING_TO_DO = "I found nothing to do in this."


def state_name(state: str) -> str:
    return f"TASK_STATE_{state.upper()}"


def of(tx: Tx, task: PeerTask, *, artifacts: bool = True, without: Container[str] = ()) -> types.Task:
    """Return the task. `without` are the ids of artifacts that the reader has already."""
    said = tasks.said(tx, task)
    heard = tx.rows(Trigger, thread_id=task.thread_id, kind="message", role="outsider")
    rows: list[Trigger | Message] = sorted([*heard, *said], key=lambda row: row.created_at)
    history = [_message(task, row) for row in rows]
    status = types.TaskStatus(state=state_name(task.state), timestamp=datetime.fromtimestamp(task.changed_at, UTC))
    if history and history[-1].role == types.Role.ROLE_AGENT and task.state != "completed":
        status.message.CopyFrom(history[-1])
    elif task.state == "rejected":
        status.message.CopyFrom(_words(task, f"{task.thread.name}-end", types.Role.ROLE_AGENT, _NOTHING_TO_DO))
    found = [*_files(tx, said, without), *_answers(tx, task, said)] if artifacts else []
    return types.Task(id=task.thread.name, context_id=task.thread.room, status=status, history=history, artifacts=found)


def _message(task: PeerTask, row: Trigger | Message) -> types.Message:
    if isinstance(row, Message):
        return _words(task, f"{task.thread.name}-{row.ref}", types.Role.ROLE_AGENT, row.text)
    return _words(task, (row.key or "").partition(":")[2] or row.ref, types.Role.ROLE_USER, row.text)


def _words(task: PeerTask, name: str, role: types.Role, text: str) -> types.Message:
    where = {"task_id": task.thread.name, "context_id": task.thread.room}
    return types.Message(message_id=name, role=role, parts=[types.Part(text=text)], **where)


def _answers(tx: Tx, task: PeerTask, said: list[Message]) -> list[types.Artifact]:
    """Return each session's final report, and whatever was said last."""
    if task.state != "completed":
        return []
    reports = {
        each.id for each in tx.rows(Trigger, thread_id=task.thread_id, kind="report", outcome=("done", "failed"))
    }
    final = [message for message in said if message is said[-1] or reports.intersection(message.triggers)]
    return [types.Artifact(artifact_id=each.ref, name="answer", parts=[types.Part(text=each.text)]) for each in final]


def _files(tx: Tx, said: list[Message], without: Container[str]) -> list[types.Artifact]:
    """Return the files. Every look at the task carries them all, so past the limit the oldest are only named."""
    found, room = list[types.Artifact](), MAX_FILES_BYTES
    for number in reversed(dict.fromkeys(number for message in said for number in message.files)):
        if not (file := tx.get(File, number)):
            continue
        room -= file.size
        if file.ref not in without:
            note = types.Part(text=f"{file.name} is left out: a task carries {MAX_FILES_BYTES // 2**20} MiB of files.")
            part = parts.of_file(file.name, file.content) if room >= 0 else note
            found.insert(0, types.Artifact(artifact_id=file.ref, name=file.name, parts=[part]))
    return found
