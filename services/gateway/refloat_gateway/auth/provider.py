"""Speaks OpenID Connect to the provider: the authorisation code flow with PKCE, and refreshes.

Authlib makes the requests and validates the tokens. The provider's keys are fetched for each ID
token, which is seldom, so that a rotated key counts at once and a withdrawn one never does.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Final

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from joserfc.errors import JoseError

from refloat.common.errors import Refused, Unreachable
from refloat.common.model import Json, Model
from refloat.common.teams import user_name
from refloat.config.identities import INSTALLATION
from refloat.config.teams import Oidc, is_safe_for_secrets

_OFFLINE: Final = "offline_access"
_USUAL_SCOPES: Final = ("email", "profile", "groups", _OFFLINE)
_ENDPOINTS: Final = ("authorization_endpoint", "token_endpoint", "userinfo_endpoint", "jwks_uri")
_REPEATED_CLAIMS: Final = ("iss", "sub", "aud", "auth_time", "nonce")
_WITHDRAWALS: Final = ("invalid_grant", "invalid_request", "access_denied")
"""The first is the standard's word for a token that is void, and the second is Dex's."""
_METADATA_SECONDS: Final = 300
_LEEWAY: Final = 30
"""By how many seconds the provider's clock may differ."""


class Withdrawn(Refused):
    """The provider no longer honours a code or a refresh token."""


class Attempt(Model):
    """A sign-in that is under way. The browser keeps it, encrypted, while it is at the provider."""

    state: str
    nonce: str
    code_verifier: str
    redirect_uri: str
    is_offline: bool


@dataclass
class Statement:
    """What the provider says of a person."""

    name: str
    groups: list[str]
    claims: dict[str, Json]
    """Those that each later ID token must repeat."""
    refresh_token: str
    """It is empty unless it is meant to outlast their session at the provider."""
    seconds: float
    """For how long the provider stands by this."""


class Provider:
    """Its methods raise Refused if the provider's answer will not do, or else Unreachable."""

    def __init__(self, oidc: Oidc, secret: str | None) -> None:
        self.oidc, self._secret = oidc, secret
        self._client: Any = None
        self._loaded_at = 0.0

    async def start(self, redirect_uri: str, *, afresh: bool) -> tuple[str, Attempt]:
        """The address to send the browser to. With `afresh`, the provider asks who they are."""
        with self._translating_errors():
            client = await self._open()
            offered = client.server_metadata.get("scopes_supported", _USUAL_SCOPES[:2])
            usual = [each for each in _USUAL_SCOPES if each in offered]
            scopes = dict.fromkeys(["openid", *(self.oidc.scopes or usual)])
            # The specification, in section 11, demands consent for offline access. Some providers
            # take only one value in `prompt`, so `max_age` is what asks for a new login.
            more = {"prompt": "consent"} if _OFFLINE in scopes and self.oidc.consent else {}
            more |= {"max_age": "0"} if afresh else {}
            found = await client.create_authorization_url(
                redirect_uri, scope=" ".join(scopes), **more
            )
        own = {"redirect_uri": redirect_uri, "is_offline": _OFFLINE in scopes}
        return found["url"], Attempt.model_validate(found | own)

    async def finish(self, attempt: Attempt, answer: Mapping[str, str]) -> Statement:
        """`answer` is the query with which the provider has sent the browser back."""
        if answer.get("state") != attempt.state:
            raise _refused("the answer is not for the sign-in that this browser began")
        with self._translating_errors():
            client = await self._open()
            must_say = client.server_metadata.get("authorization_response_iss_parameter_supported")
            if answer.get("iss", None if must_say else self.oidc.issuer) != self.oidc.issuer:
                raise _refused("the answer comes from another issuer")
            if "error" in answer or "code" not in answer:
                reason = answer.get("error_description") or answer.get("error") or "no code"
                raise _refused(f"the provider says: {reason[:200]}")
            token = await client.fetch_access_token(
                attempt.redirect_uri, code=answer["code"], code_verifier=attempt.code_verifier
            )
            await client.fetch_jwk_set(force=True)
            if (
                claims := await client.parse_id_token(token, attempt.nonce, leeway=_LEEWAY)
            ) is None:
                raise _refused("the provider has sent no ID token")
            first = {name: claims[name] for name in _REPEATED_CLAIMS if name in claims}
            refresh_token = token.get("refresh_token", "") if attempt.is_offline else ""
            return await self._statement(token, claims, first, refresh_token)

    async def refresh(self, refresh_token: str) -> dict[str, Json]:
        """The new tokens, for `read_refreshed`. The old refresh token may be void after this."""
        with self._translating_errors():
            client = await self._open()
            grant = {"grant_type": "refresh_token", "refresh_token": refresh_token}
            return {"refresh_token": refresh_token} | dict(await client.fetch_access_token(**grant))

    async def read_refreshed(self, token: dict[str, Json], first: dict[str, Json]) -> Statement:
        with self._translating_errors():
            client = await self._open()
            await client.fetch_jwk_set(force=True)
            claims = await client.parse_refreshed_id_token(token, first, leeway=_LEEWAY)
            return await self._statement(token, claims or first, first, token["refresh_token"])

    async def _statement(
        self, token: dict[str, Json], claims: Json, first: dict[str, Json], refresh_token: str
    ) -> Statement:
        oidc, client = self.oidc, await self._open()
        # In the code flow, a provider may keep all but the ID token's own claims for this request.
        lacks_some = not {oidc.user_claim, oidc.groups_claim} <= claims.keys()
        if lacks_some and "userinfo_endpoint" in client.server_metadata:
            # If it saw the expiry, Authlib could spend the refresh token, and drop the next one.
            bearer = {"access_token": token["access_token"], "token_type": "Bearer"}
            claims = {**await client.userinfo(token=bearer | {"userinfo": first}), **claims}
        is_unproven = oidc.user_claim == "email" and claims.get("email_verified") in (
            False,
            "false",
        )
        name = (not is_unproven and claims.get(oidc.user_claim)) or claims["sub"]
        is_text = isinstance(name, str) and name.isprintable() and len(name) <= 256
        if not is_text or name.startswith("token:") or name == INSTALLATION.name:
            raise _refused(f"the claim {oidc.user_claim} cannot serve as a person's name")
        groups = claims.get(oidc.groups_claim) or []
        return Statement(
            name=user_name(name),
            groups=[str(each) for each in (groups if isinstance(groups, list) else [groups])],
            claims=first,
            refresh_token=refresh_token,
            seconds=claims["exp"] - time.time() if "exp" in claims else float("inf"),
        )

    async def _open(self) -> Any:
        if self._client is None or time.monotonic() - self._loaded_at > _METADATA_SECONDS:
            options = {"code_challenge_method": "S256", "timeout": 10}
            client: Any = OAuth().register(
                "provider",
                client_id=self.oidc.client_id,
                client_secret=self._secret,
                issuer=self.oidc.issuer,
                server_metadata_url=f"{self.oidc.issuer.rstrip('/')}/.well-known/openid-configuration",
                client_kwargs=options,
            )
            metadata = await client.load_server_metadata()
            if not all(is_safe_for_secrets(metadata[n]) for n in _ENDPOINTS if n in metadata):
                raise _refused("one of the provider's endpoints is not an https:// URL")
            methods = metadata.get("token_endpoint_auth_methods_supported", ["client_secret_basic"])
            if self._secret and "client_secret_basic" not in methods:
                client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
            self._client, self._loaded_at = client, time.monotonic()
        return self._client

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (AuthlibBaseError, JoseError) as error:
            reason = ": ".join(filter(None, (error.error, error.description)))[:300]
            if error.error in _WITHDRAWALS:
                raise Withdrawn(
                    "unauthorized", f"the provider refuses the sign-in: {reason}"
                ) from None
            if error.error == "invalid_client":
                reason += ". The operator must check auth.oidc.client_id and REFLOAT_OIDC_SECRET."
            raise _refused(f"the provider's answer is not accepted: {reason}") from None
        except (httpx2.HTTPError, ValueError, LookupError, TypeError, RuntimeError) as error:
            how = f"gives no usable answer ({str(error)[:200] or type(error).__name__})"
            if isinstance(error, httpx2.HTTPStatusError):
                how = f"answers {error.response.status_code} at {error.request.url.path}"
            fix = "Check auth.oidc.issuer, and SSL_CERT_FILE."
            raise Unreachable(f"the provider {self.oidc.issuer} {how}. {fix}") from None


def _refused(reason: str) -> Refused:
    return Refused("unauthorized", reason)
