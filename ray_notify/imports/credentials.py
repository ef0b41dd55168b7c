"""Keeps passwords and other credentials out of imported attributes, which the API returns."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from ray_notify.users.attribute_paths import normalise_header

_CREDENTIAL_NAME = re.compile(
    r"(?!(has|is|reset|change|must|needs?|requires?)_?(change_?)?password$)"
    r"(.*(password|passwd|passphrase|passwort|kennwort|contraseña|mot_de_passe|pwd)"
    r"(_?(hash(ed)?|digest|salt|encrypted|md5|sha\d*|bcrypt))?"
    r"|(.*_)?(salt|pass_?hash|user_pass|pw_?hash|hashed_?(pw|pass)|senha|jwt|id_?token|(t?otp|mfa|2fa)_?(seed|key)"
    r"|ssn|cvv|cvc|credit_?card(_?number)?|social_?security_?number)"
    r"|.*(secret|(secret|private|api|access)_?key|(recovery|backup)_?codes?|security_?(stamp|answer))"
    r"|.*(access|refresh|auth|authentication|session|reset|password|remember|api|confirmation|unlock)_?token)"
)
# The prefixes of bcrypt, Argon2, scrypt, crypt(3), phpass, Django and LDAP hashes.
_PASSWORD_HASH = re.compile(
    r"\$(2[abxy]?|argon2\w*|scrypt|pbkdf2[\w-]*|[156yPHS])\$.{20}|pbkdf2[_:]sha|\{S?SHA\d*\}"
)


def can_contain_credential(value: Any) -> bool:
    return _PASSWORD_HASH.match(value) is not None if type(value) is str else type(value) in (dict, list)


class CredentialFilter:
    def __init__(self, trusted_names: Collection[str]) -> None:
        self._trusted_names = trusted_names
        self.removed_names: dict[str, None] = {}  # an ordered set

    def remove_credentials(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Remove the attributes whose name or value indicates a credential, at any depth."""
        return {
            name: self._filter_nested(value) if type(value) in (dict, list) else value
            for name, value in attributes.items()
            if not self.is_credential(name, value)
        }

    def is_credential(self, name: str, value: Any = None) -> bool:
        """If the result is true, `name` is also added to `removed_names`."""
        is_match = _is_credential_name(name) or (type(value) is str and _PASSWORD_HASH.match(value))
        if not is_match or normalise_header(name) in self._trusted_names:
            return False
        self.removed_names[name] = None
        return True

    def _filter_nested(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._filter_nested, value))
        return self.remove_credentials(value) if isinstance(value, dict) else value


@lru_cache(maxsize=4096)
def _is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.fullmatch(normalise_header(name)) is not None
