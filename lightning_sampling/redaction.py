"""Take passwords, tokens and signatures out of text.

>>> scrubbed("sftp://me:pw@host/a.csv and https://host/b.csv?id=3&sig=x, with {'token': 'abc'}")
"sftp://host/a.csv and https://host/b.csv, with {'token': <hidden>}"
>>> unsigned("https://me:pw@host/b.csv?id=3&sig=x")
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
# A password may hold `/` or `?`, a port or `::` begins none, and on the web a name may be a token.
_LOGIN = re.compile(
    r"(://)(?!\[)[^\s/:]*:(?!\d*[/?]|:)(?:[^\s?]*|\S*?)@|(https?://)[^\s/?]*@", re.I
)
# Elsewhere than on the web, a lone question mark is part of a glob.
_QUERY = re.compile(
    r"""(https?://[^\s?]*|://[^\s?]*(?=\?\S*=))\?(\S*?)(?=['"),.:;\]}]*(?:\s|\Z))""", re.I
)
_SIGNING = (
    r"x-(amz|goog|oss)-[\w-]+|sig|signature|expires|policy|key-pair-id|(aws|oss)accesskeyid"
    r"|googleaccessid|(access_|auth_)?token|api_?key|temp_url_(sig|expires)"
)
_AZURE_SIGNING = r"s(v|s|rt?|pr?|t|e|ip?|dd|k(oid|tid|t|e|s|v))"
_SHORTEST = 6
"""A shorter secret is hidden only beside its name, since it may be part of any word."""

_noted: set[str] = set()


def is_secret(name: object) -> bool:
    return bool(re.fullmatch(_NAME, str(name), re.I))


def note_secrets(config: Any, is_passed_on: bool = False) -> None:
    """Remember the secrets that a config hands to other libraries, whose errors may quote them."""
    if not isinstance(config, dict):
        return
    for name, value in config.items():
        note_secrets(value, is_passed_on or name in ("load", "storage_options"))
        if not (isinstance(value, str) and (is_passed_on or "_target_" in config)):
            continue
        # A function's `text_key` is a column and its `<mask>` a token; Hydra fills in `${...}`.
        is_column = not is_passed_on and re.search(r"(?<!api_)(?<!access_)key$", str(name))
        if is_secret(name) and not is_column and not re.match(r"[<\[]|.*\$\{", value):
            # The last word alone, for `Bearer abc`.
            _noted.update(text for text in (value, *value.split()[-1:]) if len(text) >= _SHORTEST)


def scrubbed(text: str) -> str:
    """Without all that may be secret, and so without any query."""
    text = _HUB_TOKEN.sub(HIDDEN, _without_noted(shown(text)))
    return _NAMED_VALUE.sub(rf"\1{HIDDEN}", text)


def without_secrets(text: str) -> str:
    """Without only what is known to be secret."""
    return _without_noted(unsigned(text))


def shown(text: str) -> str:
    """Without the logins and queries of its URLs."""
    return _QUERY.sub(r"\1", _LOGIN.sub(r"\1\2", text))


def unsigned(text: str) -> str:
    """Without the logins of its URLs, and those parts of their queries that only grant access."""

    def without_signature(url: re.Match[str]) -> str:
        parts = [(part.partition("=")[0], part) for part in url[2].split("&")]
        signing = f"{_SIGNING}|{_AZURE_SIGNING}" if "sig" in dict(parts) else _SIGNING
        kept = [part for name, part in parts if not re.fullmatch(signing, name, re.I)]
        return f"{url[1]}?{'&'.join(kept)}" if kept else url[1]

    return _QUERY.sub(without_signature, _LOGIN.sub(r"\1\2", text))


def _without_noted(text: str) -> str:
    for secret in sorted(_noted, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
