"""Decides who is a member, by the settings alone. Display names, which anyone can take, count for nothing."""

from fnmatch import fnmatchcase

from nightdesk.shared.db.schema import SenderRole
from nightdesk.shared.settings.main import Settings

SOURCE = "matrix"


def server_of(account: str) -> str:
    return account.partition(":")[2]


def local_part(name: str) -> str:
    """Return an account or a room's address without its first character and its server."""
    return name[1:].partition(":")[0]


class Accounts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings.matrix
        identities = ((person, each.partition(":")) for person, known in settings.people.items() for each in known)
        # Not `Hub.person`, which ignores case: two accounts may differ in nothing else.
        self.listed = {account: person for person, (source, _, account) in identities if source == SOURCE}

    def sender(self, account: str) -> str:
        return self.listed.get(account) or f"{SOURCE}:{account}"

    def role(self, account: str) -> SenderRole:
        if account in self.listed:
            return "member"
        if any(fnmatchcase(account, pattern) for pattern in self._settings.bots):
            return "bot"
        is_guest = local_part(account).isdecimal()  # as Synapse names them
        if is_guest or any(fnmatchcase(account, pattern) for pattern in self._settings.outsiders):
            return "outsider"
        return "member" if server_of(account) in self._settings.servers else "outsider"
