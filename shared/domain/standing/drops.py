"""Each reason for which a trigger is dropped, in words, and what to do if it should have been heard."""

_NOTHING = "Nothing needs doing."
_KEEP = "To have these heard, add a rule with the action `keep`."
_MENTION = "To have it dealt with, mention the agent in a new message."
_WAITS_FOR_RUN = "The agent acts when the whole run fails."

REASONS: dict[str, tuple[str, str]] = {
    # The built-in rules
    "outsider": (
        "Its sender is not a member, so no model has read it.",
        "A member can release it, or the operator can add the sender under `[people]`.",
    ),
    "outsider_history": (
        "It is earlier talk by someone who is not a member, so it is not even used as context.",
        "To have it read, quote it in a request.",
    ),
    "echo": (
        "It is the agent's own message, which the channel sent back.",
        "If a person wrote it, give the agent an account of its own.",
    ),
    "not_mentioned": (
        "The agent answers here only when it is mentioned.",
        "Mention it, or set this room's `mode` to `proactive`.",
    ),
    "bot_chatter": ("A bot wrote it.", _KEEP),
    "join": ("It only says that someone joined or left.", _KEEP),
    "reaction": ("It is only a reaction.", _KEEP),
    "link_preview": ("It is only the preview of a link.", _KEEP),
    "auto_reply": ("It is an automatic reply, such as a notice of absence.", _KEEP),
    "bounce": ("It says that a mail could not be delivered.", "Check the address that was written to."),
    "ci_not_failed": ("It is about a CI run that has not failed.", _KEEP),
    "edit": ("It edits an earlier message, which models now read as edited.", _MENTION),
    "closed": ("It closes something that no session follows.", _KEEP),
    "conflict": ("It reports a conflict in a pull request that no session follows.", _MENTION),
    "too_fast": (
        "Its sender wrote more in a minute than is allowed.",
        "Send it again, or raise `router.sender_per_minute`.",
    ),
    # Any channel
    "history": ("It is earlier talk, which was fetched only as context.", _MENTION),
    "deleted": ("The message was deleted.", "Send it again if it still stands."),
    "unchanged": ("It is an edit that left the text as it was.", _NOTHING),
    "duplicate": ("The same news comes in another event.", _NOTHING),
    "unknown_event": (
        "It is a kind of event that the agent has no use for.",
        "To stop these, take that event out of the webhook or the app's subscriptions.",
    ),
    "unreadable": ("It could not be read.", "Put right what its text names, and send it again."),
    "missed": (
        "It was due while the service was down, and is too late now.",
        "Ask for it yourself if it still matters.",
    ),
    # Mail, chats, calendars and alerts
    "empty": ("The mail has no text.", "Send it again with some."),
    "bulk": ("It is bulk mail, such as from a mailing list.", "To have it read, forward it from your own address."),
    "handshake": ("Slack was checking the webhook's address.", _NOTHING),
    "room_notice": ("It is the room's own notice, such as a new topic.", _NOTHING),
    "not_in_room": ("It is from a room that the agent is not in.", "Invite the agent there, and write again."),
    "encrypted": ("It is from an encrypted room, which the agent can't read.", "Write in a room with no encryption."),
    "uninvited": (
        "It is an invitation from someone who is not a member, so it was declined.",
        "Have a member invite the agent, or list the sender under `[people]`.",
    ),
    "unknown_action": ("It is from a button that is not the agent's, or is out of date.", "Type the command instead."),
    "other_bot": ("It is a command for another bot.", "Put the agent's own name after the command."),
    "channel_post": ("It is a channel's post, which has no sender to verify.", "Write in a group, as yourself."),
    "migration": ("The group has become a supergroup, with a new id.", "Put the new id in the settings."),
    "album_item": ("It is part of an album, which was taken as one message.", _NOTHING),
    "live_location": ("It only moves a live location.", _NOTHING),
    "cancelled": ("The calendar's entry is cancelled.", "Put it back in the calendar if it still stands."),
    "unwanted": ("Its webhook's `when` leaves it out.", "To have these heard, change `when` under `[webhooks.NAME]`."),
    "unmatched": (
        "An expression in its webhook's settings finds nothing in it. Its text names which.",
        "Mend the expression, and try it with `nightdesk parse webhook:NAME FILE`.",
    ),
    "not_firing": (
        "The alert is neither firing nor resolved.",
        "If it should be, check the state that its sender gives.",
    ),
    # Forges
    "unknown_repository": (
        "Its repository is not in the settings.",
        "Add it under the forge's `repositories`, or remove its webhook.",
    ),
    "forge_unreachable": (
        "The forge kept failing when it was asked about this.",
        "Check the forge and its token with `nightdesk doctor`, and write again.",
    ),
    "empty_review": ("The review has no text of its own. Its comments on lines come separately.", _NOTHING),
    "edited_by_other": ("Someone other than its author edited it.", "Write the change in a comment of your own."),
    "assigned_to_other": ("It assigns someone else.", "Assign the agent, or mention it."),
    "stale_ci": ("It is about a commit that a later push has replaced.", _NOTHING),
    "ci_unfinished": ("The CI run has not ended.", _WAITS_FOR_RUN),
    "single_job": ("It is about one job of a CI run, which did not fail.", _WAITS_FOR_RUN),
    "allowed_failure": ("The job that failed is allowed to.", "To have it looked at, mention the agent."),
    "retried": ("The job that failed has been run again.", _WAITS_FOR_RUN),
    "fork": ("It is about CI on a fork's branch.", "To have it looked at, mention the agent on the pull request."),
    "purged": ("It has been purged, along with why it was dropped.", _NOTHING),
}


def explain(reason: str) -> tuple[str, str]:
    """Return why, and the remedy. A reason that is not ours is the name of one of the team's rules."""
    remedy = "To have these heard, change that rule, in the settings or in the data folder's `rules/`."
    return REASONS.get(reason) or (f"The team's rule “{reason}” dropped it.", remedy)
