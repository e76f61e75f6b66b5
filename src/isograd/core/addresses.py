"""Keeping the login of an address apart from it, so that the address can be stored and shown."""

import re
from urllib.parse import unquote

# Up to the last @, since people leave characters such as / and @ in a password as they are.
_LOGIN = re.compile(r"(?<=://)(.*)@", re.DOTALL)


def without_login(url: str) -> str:
    """The address without its user and password."""
    return _LOGIN.sub("", url, count=1)


def login_of(url: str) -> tuple[str, str] | None:
    """The user and the password in an address, if it has any."""
    found = _LOGIN.search(url)
    if found is None:
        return None
    user, _, password = found[1].partition(":")
    return unquote(user), unquote(password)
