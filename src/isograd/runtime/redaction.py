"""Hide secrets in text and in addresses, before they reach a file, a tracker or a message."""

import os
import re
from urllib.parse import unquote

HIDDEN = "***"
_SECRET_NAME = r"(?:(?:api|access|secret)[-_]?key|(?:access|api|auth|hf|hub)[-_]token|secret|password)"
_SECRET_VARIABLE = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASS|PAT)(_?\d+)?$", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value, such as EMPTY, would match ordinary words
_KEY = rf"[\w.~+/=-]{{{_SHORTEST_SECRET},}}"
_NO_VARIABLE = r"(?-i:(?!\$\{?[A-Z_]+\b))"  # $API_KEY only names a secret
# The first group of each pattern stays, and the rest of the match is the secret.
_PATTERNS = [
    re.compile(r"(://)(?![^/\s@]*\$\{?[A-Z_]+\}?@)[^/\s]+(?=@)"),  # the user and the password of an address
    re.compile(rf"([?&](?:key|token|sig|signature)=){_NO_VARIABLE}[^&\s'\"]+", re.IGNORECASE),
    re.compile(rf"(\bBearer\s+|Authorization\W+(?:Basic|Token)\s+|\btoken=){_KEY}"),
    re.compile(
        rf"({_SECRET_NAME}['\"]?\s*[:=]\s*(['\"])){_NO_VARIABLE}.+?(?=\2)", re.IGNORECASE
    ),  # a quoted value, whole
    re.compile(rf"({_SECRET_NAME}=){_NO_VARIABLE}[^\s'\",)]+", re.IGNORECASE),
    re.compile(rf"(--(?:token|{_SECRET_NAME})[ =]){_KEY}"),  # on a command line
    re.compile(rf"({_SECRET_NAME}\s*[:=]\s*)(?=\S*\d){_KEY}", re.IGNORECASE),  # with a digit, so no word of a sentence
    re.compile(r"(\b(?:sk-|tml-|hf_|gh[pos]_))(?=\S*[A-Z\d])[\w-]{16,}"),  # as the best known services begin a key
]
# Up to the last @, since people leave characters such as / and @ in a password as they are.
_LOGIN = re.compile(r"(?<=://)(.*)@", re.DOTALL)


def redact(text: str) -> str:
    """Replace each secret in the text by asterisks.

    A secret is the value of an environment variable with a name like HF_TOKEN, a password in an address, a bearer
    token, a value that follows a name like api_key, or a key with a well-known prefix.
    """
    secrets = [value for name, value in os.environ.items() if names_a_secret(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    return text


def names_a_secret(variable: str) -> bool:
    """Return whether an environment variable has a name like HF_TOKEN."""
    return bool(_SECRET_VARIABLE.search(variable))


def without_login(url: str) -> str:
    """Return the address without its user and password, so that it can be stored and shown."""
    return _LOGIN.sub("", url, count=1)


def login_of(url: str) -> tuple[str, str] | None:
    """Return the user and the password in an address, or None if it has none."""
    found = _LOGIN.search(url)
    if found is None:
        return None
    user, _, password = found[1].partition(":")
    return unquote(user), unquote(password)
