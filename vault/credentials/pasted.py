"""Rules for a token that somebody hands to the vault, on creating, updating or a key page."""

import re

from vault.credentials.secrets import Secrets
from vault.errors import InvalidRequestError
from vault.secret import Secret

# Such as `Basic` or `Sentry-Bearer`, which a space has to follow. Not `sk-` or `key=`.
_BARE_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9]*(-[A-Za-z0-9]+)*")


def static_secrets(token: Secret, *, header_name: str | None, header_prefix: str | None) -> Secrets:
    """Raises `InvalidRequestError` for a token that would be sent behind two schemes."""
    header_name = header_name or "Authorization"
    is_authorization = header_name.lower() == "authorization"
    if header_prefix is None:
        header_prefix = "Bearer " if is_authorization else ""
    header_prefix = header_prefix.lstrip()
    if is_authorization and _BARE_SCHEME.fullmatch(header_prefix):
        header_prefix += " "
    text = _strip_lead(token.reveal(), f"{header_name}:")
    # Only a prefix that is set off from the token: `sk-` could be the token's own beginning.
    if header_prefix.endswith((" ", "=")):
        text = _strip_lead(text, header_prefix)
    if not text:
        raise InvalidRequestError("The token is blank once its header name and prefix are taken off.")
    scheme, space, _ = text.partition(" ")
    has_scheme = space and scheme.lower().endswith(("basic", "bearer", "token", "key"))
    if has_scheme and header_prefix.lower() == "bearer ":
        raise InvalidRequestError(
            "The token starts with a scheme of its own, which would be sent after `Bearer`. "
            "Give that scheme as header_prefix when you create the credential."
        )
    return Secrets(token=Secret(text), header_name=header_name, header_prefix=header_prefix)


def check_expiry(expires_at: float | None, secrets: Secrets, now: float) -> None:
    if expires_at is not None and expires_at <= now and not secrets.renewable_grant:
        raise InvalidRequestError(
            "auth.expires_at: must lie in the future, since this token cannot be refreshed."
        )


def _strip_lead(text: str, lead: str) -> str:
    """Header names and schemes ignore case."""
    return text[len(lead) :].lstrip() if text[: len(lead)].lower() == lead.lower() else text
