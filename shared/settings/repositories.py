"""Which repositories a space's sessions may work in."""

from nightdesk.shared.base import spaces
from nightdesk.shared.settings.main import Settings


def granted(settings: Settings, space: str) -> dict[str, str]:
    """Return the forge of each repository that the space may use. A public repository's space gets that one alone."""
    return {
        name: source
        for source, forge in (("gitlab", settings.gitlab), ("github", settings.github))
        for name, repository in forge.repositories.items()
        if space in (repository.space, f"public:{source}/{name}")
        or (repository.space == spaces.TEAM and not spaces.is_public(space))
    }
