"""What a mail server is logged in to with: a password, or an OAuth token."""

from nightdesk.router.access.oauth.logins import MAIL, Logins, NoTokenError
from nightdesk.router.channels.base import CredentialsError
from nightdesk.shared.base.text import clean, headline
from nightdesk.shared.settings.channels import MailServer


async def secret_for(server: MailServer, logins: Logins | None) -> str:
    """Return the password or the token, or nothing for a server that takes no login."""
    if not server.oauth:
        return server.password.get_secret_value() if server.password else ""
    assert logins, "only a router has the tokens"
    try:
        return await logins.token(MAIL)
    except NoTokenError as error:
        raise CredentialsError(str(error)) from None


async def refusal(said: str, server: MailServer, secret: str, logins: Logins | None) -> str:
    """Note that a login was refused. Return the server's reason, with the secret masked, since some repeat it."""
    if server.oauth and logins:
        await logins.refused(MAIL, secret)
    masked = said.replace(secret, "[token]" if server.oauth else "[password]") if secret else said
    return headline(clean(masked), 300) or "it gave no reason"
