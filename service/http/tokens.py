"""Guard routes with bearer tokens."""

import hashlib
import hmac
from typing import Annotated, Any

from fastapi import Depends
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import SecretStr

from .errors import RefusalError

_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def requires_token(purpose: str, *tokens: SecretStr | None) -> Any:
    """A dependency that lets in whoever sends any one of the tokens. While none is set, the routes are off."""
    texts = [token.get_secret_value().strip() for token in tokens if token]
    # Digests all have one length, so not even a token's length shows in the time that a comparison takes.
    digests = [hashlib.sha256(text.encode()).digest() for text in texts if text]

    async def check(credentials: _Bearer) -> None:
        if not digests:
            variable = f"CALIBSERVE_{purpose.upper()}_TOKEN"
            raise RefusalError(403, f"{purpose} is off; to turn it on, restart with {variable} set to a secret")
        given = hashlib.sha256(credentials.credentials.encode("latin-1") if credentials else b"").digest()
        if not any(hmac.compare_digest(given, digest) for digest in digests):
            raise RefusalError(
                401, f"the {purpose} token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
            )

    return Depends(check)
