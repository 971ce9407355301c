"""Take passwords, tokens and signatures out of text.

>>> redact("sftp://me:pw@host/a.csv and https://host/b.csv?id=3&sig=x, with {'token': 'abc'}")
"sftp://host/a.csv and https://host/b.csv, with {'token': <hidden>}"
>>> strip_url_credentials("https://me:pw@host/b.csv?id=3&sig=x")
'https://host/b.csv?id=3'
"""

import re
from typing import Any

HIDDEN = "<hidden>"

_NAME = (
    r"[\w.-]*(?:(?<!stop_)token|passw(?:or)?d|passphrase|secret|key|auth|authorization|cookies?"
    r"|credentials?|sig|signature|connection_string|headers|storage_options)"
)
_VALUE = r"""b?'[^']*'?|b?"[^"]*"?|\{[^{}]*\}|\([^()]*\)"""
_NAMED_VALUE = re.compile(
    rf"""(?<![\w./-])({_NAME}(?:['"]: ?(?={_VALUE})|=))"""
    rf"""(?:{_VALUE}|(?!None\b|True\b|False\b)[^\s'"<&,)]+)""",
    re.I,
)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
# A password may hold `/` or `?`. The colon of a port or of `::` starts no password. In an HTTP URL,
# a user name alone may be a token.
_LOGIN = re.compile(
    r"(://)(?!\[)[^\s/:]*:(?!\d*[/?]|:)(?:[^\s?]*|\S*?)@|(https?://)[^\s/?]*@", re.I
)
# Outside HTTP, a question mark with no `=` after it belongs to a glob.
_QUERY = re.compile(
    r"""(https?://[^\s?]*|://[^\s?]*(?=\?\S*=))\?(\S*?)(?=['"),.:;\]}]*(?:\s|\Z))""", re.I
)
_SIGNING = (
    r"x-(amz|goog|oss)-[\w-]+|sig|signature|expires|policy|key-pair-id|(aws|oss)accesskeyid"
    r"|googleaccessid|(access_|auth_)?token|api_?key|temp_url_(sig|expires)"
)
_AZURE_SIGNING = r"s(v|s|rt?|pr?|t|e|ip?|dd|k(oid|tid|t|e|s|v))"
_MIN_SECRET_LENGTH = 6
"""A shorter secret is hidden only beside its name, since it may be part of any word."""

_known_secrets: set[str] = set()
"""The secret values of every config that this process has read."""


class KnownSecrets:
    """An object whose pickle teaches the receiving process our secrets. It loads as None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _add_secrets, (_known_secrets,)


def _add_secrets(secrets: set[str]) -> None:
    _known_secrets.update(secrets)


def is_secret(name: object) -> bool:
    """Return whether an option with this name is likely to hold a secret."""
    return bool(re.fullmatch(_NAME, str(name), re.I))


def register_secrets(config: Any, is_passed_on: bool = False) -> None:
    """Remember the secrets that a config hands to other libraries, whose errors may quote them.

    Args:
        is_passed_on: Whether `config` lies within `load` or `storage_options`.
    """
    if not isinstance(config, dict):
        return
    for name, value in config.items():
        register_secrets(value, is_passed_on or name in ("load", "storage_options"))
        if not (isinstance(value, str) and (is_passed_on or "_target_" in config)):
            continue
        # These are no secrets: a function's `text_key`, which names a column, a tokenizer's token
        # such as `<mask>`, and an interpolation that Hydra has yet to fill in.
        is_column = not is_passed_on and re.search(r"(?<!api_)(?<!access_)key$", str(name))
        if is_secret(name) and not is_column and not re.match(r"[<\[]|.*\$\{", value):
            # An error may quote only the last word of a value such as `Bearer abc`.
            texts = value, *value.split()[-1:]
            _known_secrets.update(text for text in texts if len(text) >= _MIN_SECRET_LENGTH)


def redact(text: str) -> str:
    """Remove all that may be secret, which includes every URL's query. Use this for messages."""
    text = _HUB_TOKEN.sub(HIDDEN, _hide_known_secrets(strip_logins_and_queries(text)))
    return _NAMED_VALUE.sub(rf"\1{HIDDEN}", text)


def redact_known_secrets(text: str) -> str:
    """Remove only what is known to be secret. Use this for a config that will be read again."""
    return _hide_known_secrets(strip_url_credentials(text))


def strip_logins_and_queries(text: str) -> str:
    """Remove the login and the query from every URL in a text."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1\2", text))


def strip_url_credentials(text: str) -> str:
    """Remove the login, and the query parameters that only grant access, from every URL."""

    def remove_signature(url: re.Match[str]) -> str:
        parameters = [(pair.partition("=")[0], pair) for pair in url[2].split("&")]
        signing = f"{_SIGNING}|{_AZURE_SIGNING}" if "sig" in dict(parameters) else _SIGNING
        kept = [pair for name, pair in parameters if not re.fullmatch(signing, name, re.I)]
        return f"{url[1]}?{'&'.join(kept)}" if kept else url[1]

    return _QUERY.sub(remove_signature, _LOGIN.sub(r"\1\2", text))


def _hide_known_secrets(text: str) -> str:
    # The longest go first, since one secret may contain another.
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
