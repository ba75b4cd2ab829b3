"""Which repositories a space's sessions may work in."""

from nightdesk.shared.base import spaces
from nightdesk.shared.settings.channel_registry import CHANNELS, channel_names
from nightdesk.shared.settings.main import Settings


def granted(settings: Settings, space: str) -> dict[str, str]:
    """Return the forge of each repository that the space may use. A public repository's space gets that one alone."""
    return {
        name: source
        for source in reversed(channel_names("forge"))  # so that the first forge wins a name that several have
        for name, repository in CHANNELS[source].settings_in(settings).repositories.items()
        if space in (repository.space, f"public:{source}/{name}")
        or (repository.space == spaces.TEAM and not spaces.is_public(space))
    }
