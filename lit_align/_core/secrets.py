"""Keeping passwords, tokens and keys out of the settings that we write or print."""

import re
from collections.abc import Mapping
from typing import Any

# `eos_token`, `per_token` and `max_tokens` are no secrets, so a name that ends in "token" must say what kind it is.
_SECRET_NAME = re.compile(
    r"token|key|auth|authorization|proxies|proxy|headers|cookies?|sig|storage_options"
    r"|(.*[_-])?(auth|access|api|hf|hub|bearer|session|security|refresh|sas|secret)[_-]?token"
    r"|(.*[_-])?(api|access|account|private|secret)[_-]?key([_-]id)?"
    r"|.*(password|passwd|passphrase|secret|credential|signature|connection_string).*",
    re.IGNORECASE,
)
# The keys under these settings are the user's own names, and a set or a column may well be called "auth".
_NAMED_BY_THE_USER = ("train", "val", "mix", "columns", "chat_template_kwargs", "rank_pattern", "alpha_pattern")
_URL = re.compile(r"(?P<scheme>[\w+.-]+://)(?P<user>[^/?#\s]*@)?(?P<path>[^?\s]*)(\?(?P<query>\S*))?")


def is_secret(name: object) -> bool:
    """Return whether a setting of this name holds a secret. The name may be a dotted path."""
    for part in str(name).split("."):
        if part in _NAMED_BY_THE_USER:
            return False
        if _SECRET_NAME.fullmatch(part):
            return True
    return False


def without_secrets(value: Any, path: str = "") -> Any:
    """Return a copy of nested settings that lacks every secret setting, and the password of every URL.

    `path` is the dotted name of `value`, where it is a part of larger settings.
    """
    if isinstance(value, Mapping):
        paths = {name: f"{path}.{name}" for name in value}
        return {name: without_secrets(item, paths[name]) for name, item in value.items() if not is_secret(paths[name])}
    if isinstance(value, list):
        return [without_secrets(item, path) for item in value]
    if isinstance(value, str) and (url := _URL.fullmatch(value)):
        return _public_url(url)
    return value


def _public_url(url: re.Match[str]) -> str:
    """Return the URL without its login and its signed parameters."""
    user = url["user"] or ""
    # `abfs://container@account` and `hf://name@revision` hold no login.
    if ":" in user or url["scheme"].lower().startswith("http"):
        user = ""
    public = url["scheme"] + user + url["path"]
    if url["query"] is None:
        return public
    kept = [parameter for parameter in url["query"].split("&") if not is_secret(parameter.partition("=")[0])]
    return f"{public}?{'&'.join(kept)}" if kept else public
