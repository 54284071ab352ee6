"""Finds passwords in free text, such as a driver's error, and hides them."""

import re

HIDDEN = "(hidden)"
#: Part of the name of a setting that holds a secret.
SECRET_NAME = (
    r"(?:pass(?:word|wd|phrase)|pwd|secret|token|credentials?|signature"
    r"|(?:api|access|private|account|mask)[._-]?key)"
)
_NAME = rf"(?:{SECRET_NAME}[\w.-]{{0,40}}|\b(?:pass|sig))"
# An opening quote that is never closed, as in a message that was cut short, hides the rest.
_QUOTED = r"""\{(?:[^}]|\}\})*\}?|"(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.|'')*'?"""
# Our own messages show how to write these.
_EXAMPLE = r"""(?!["']?\$\{|(?-i:PASSWORD)\b|\(hidden\))"""

_CERTAIN = [
    re.compile(each, re.I)
    for each in (
        # In ODBC's and JDBC's lists, a value may hold spaces.
        rf"(;\s?[\w.-]{{0,40}}{_NAME}\s?=){_EXAMPLE}(?:{_QUOTED}|[^;\n]+)",
        rf"({_NAME}=){_EXAMPLE}(?:{_QUOTED}|[^\s;]+(?:[^;\n=]*(?=;))?(?:;[^\s;=]+(?!\S))?)",
        rf"(://[^\s:/]{{0,200}}:){_EXAMPLE}\S{{1,1000}}(?=@)",
    )
]
_LIKELY = [
    re.compile(each, re.I)
    for each in (
        r"(\b(?:Bearer|Basic) )[\w.~+/=-]{8,}",
        rf"""({_NAME}["']?\s*+(?:=>?+|:)\s*+){_EXAMPLE}(?:{_QUOTED}|\S+)""",
        rf"(\b(?:identified by|password) )(?=['\"])(?:{_QUOTED})",
        r"(--password )\S+",
        # Oracle's user/password@host, and the user:password@tcp(host) of Go's drivers.
        rf"(\b\w+[:/](?!//)){_EXAMPLE}[^\s:/]+(?=@)",
    )
]


def hide_passwords(text: str) -> str:
    """Hide the password in a URL or a connection string. Safe for any text of ours."""
    for pattern in _CERTAIN:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text


def hide_likely_passwords(text: str) -> str:
    """Hide whatever looks like a secret, at the risk of hiding a harmless word."""
    text = hide_passwords(text)
    for pattern in _LIKELY:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text
