"""Putting a credential to use: what has to be read, and which headers it becomes."""

from collections.abc import Mapping

from vault.credentials.secrets import Access
from vault.db.tables.credentials import credentials
from vault.oauth.dpop import make_proof
from vault.secret import Secret
from vault.urls import Url

FOR_USE = [
    credentials.c[name]
    for name in (
        *credentials.info["bound"],
        "key_id",
        "sealed",
        "revision",
        "expires_at",
        "health",
        "provider",
        "health_reason",
        "retry_at",
        "last_refreshed_at",
        "idle_since",
    )
]


def bearer_headers(access: Access | None, beneath: Mapping[str, Secret]) -> dict[str, str]:
    """The credential's header, over those of a server's entry. Not for a token that is bound to a key."""
    headers = {access.header_name: access.header_prefix + access.token.reveal()} if access else {}
    for name, value in beneath.items():
        if not (access and name.lower() == access.header_name.lower()):
            headers[name] = value.reveal()
    return headers


def request_headers(
    access: Access | None,
    beneath: Mapping[str, Secret],
    method: str,
    url: Url,
    *,
    now: float,
    nonce: str | None,
) -> dict[str, str]:
    """`bearer_headers` for one request, with a DPoP proof where the token needs one."""
    headers = bearer_headers(access, beneath)
    if access and access.dpop_key:
        proof = make_proof(
            access.dpop_key, method=method, url=url, now=now, nonce=nonce, access_token=access.token
        )
        headers |= {access.header_name: f"DPoP {access.token.reveal()}", "DPoP": proof}
    return headers
