"""Who can write to a repository on Gitea, and who else can read it.

Only a repository's admins may ask for someone's rights. For any other token, they are worked out from lists.
"""

from urllib.parse import quote

from nightdesk.router.channels.forge.client import tolerating
from nightdesk.router.channels.forge.events import Account, Json
from nightdesk.router.channels.gitea.api import Api

_WRITE = ("write", "admin", "owner")


async def can_write(api: Api, repository: str, account: Account) -> bool:
    """Return whether the account is known to be able to push. One that can't be told from a reader can't."""
    login = quote(account.login, safe="")
    with tolerating(403):
        if (await api.get(repository, f"/collaborators/{login}/permission"))["permission"] in _WRITE:
            return True
    if account.id not in await _assignees(api, repository):
        return False
    teams: list[Json] = []
    with tolerating(405):  # a person's own repository has none
        teams = await api.get(repository, "/teams")
    # Whoever can push can be assigned, but so can a team that only reads pull requests.
    if all(map(_pushes, teams)):
        return True
    for team in filter(_pushes, teams):
        with tolerating(403, 404):
            await api.get(None, f"/teams/{team['id']}/members/{login}")
            return True
    return False


async def outside_readers(api: Api, repository: str) -> list[str]:
    writers = await _assignees(api, repository)
    readers = [user for user in await api.all(repository, "/collaborators") if user["id"] not in writers]
    inside = set[int]()
    if readers:
        owner = (await api.get(repository))["owner"]["login"]
        with tolerating(404):  # a person, and not an organisation
            inside = {user["id"] for user in await api.all(None, f"/orgs/{owner}/members")}
    return [user["login"] for user in readers if user["id"] not in inside]


async def _assignees(api: Api, repository: str) -> set[int]:
    return {user["id"] for user in await api.get(repository, "/assignees")}


def _pushes(team: Json) -> bool:
    return (team.get("units_map") or {}).get("repo.code") in _WRITE or team["permission"] in ("admin", "owner")
