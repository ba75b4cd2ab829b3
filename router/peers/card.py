"""The agent card. Anyone can read it, so it holds only the name and description from the settings."""

from importlib.metadata import version
from typing import Any

from a2a import types
from a2a.server.request_handlers.response_helpers import agent_card_to_dict

from nightdesk.shared.settings.main import Settings

_MODES = ["text/plain", "text/markdown", "application/json", "application/octet-stream"]


def build(settings: Settings, url: str) -> dict[str, Any]:
    bearer = types.SecurityScheme(http_auth_security_scheme=types.HTTPAuthSecurityScheme(scheme="Bearer"))
    card = types.AgentCard(
        name=settings.name,
        description=settings.description,
        version=version("nightdesk"),
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=each) for each in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True, push_notifications=False),
        security_schemes={"bearer": bearer},
        security_requirements=[types.SecurityRequirement(schemes={"bearer": types.StringList()})],
        default_input_modes=_MODES,
        default_output_modes=_MODES,
        skills=[types.AgentSkill(id="task", name="Any task", description=settings.description, tags=["general"])],
    )
    return agent_card_to_dict(card)
