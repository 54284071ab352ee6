"""Replaces the secrets that were written into a file with placeholders, for `export`.

Text is shown only where its key is known to be harmless, since any other might be a secret.
"""

import re
from typing import Any

from pumphouse.config.passwords import SECRET_NAME, hide_likely_passwords
from pumphouse.external.connect import is_public_key
from pumphouse.secrets import PLACEHOLDER, has_public_path, inline_placeholder
from pumphouse.specs import SinkSpec, SourceSpec

URL_KEYS = ("url", "store")
_PUBLIC_OPTIONS = {
    *SourceSpec.model_fields,
    *SinkSpec.model_fields,
    *("format", "function", "topics", "as_text"),
} - {"url", "mask_key"}
#: Of Kafka's clients, and of Kafka Connect beside those that its drift shows.
_PUBLIC_CONFIG = re.compile(
    r"security\.protocol|sasl\.mechanisms?|(client|group)\.id|database\.user|partitioner|name"
    r"|.*\.(type|class|codec|location|ms|bytes|enable|enabled|algorithm)",
    re.I,
)
_PUBLIC_URL_OPTIONS = re.compile(
    r"ssl[_-]?(mode|ca|rootcert|cert|crl)|(ca|client)_cert|tls(cafile)?|secure|verify|encrypt"
    r"|trust[_-]?server[_-]?certificate|protocol|host|port|db|dbname|user|connect_timeout"
    r"|target_session_attrs|replicaset|authsource|directconnection|readpreference",
    re.I,
)
_SECRET_KEY = re.compile(rf"{SECRET_NAME}|pass|pin\b|key$|auth", re.I)
_ONLY_PLACEHOLDERS = re.compile(rf"((Bearer|Basic|Token) |whsec_)?({PLACEHOLDER.pattern})*")
_PIECE = r"(?:\$\{[^{}]*\}|[^%s])"
_URL = re.compile(
    r"(?P<scheme>[\w+]+)://"
    rf"(?:(?P<user>{_PIECE % ':/?#@'}*+)(?::(?P<password>{_PIECE % '/?#@'}*+))?@)?"
    r"(?P<host>(?:(?:\$\{[^{}]*\}|[\w.%,-]|\[[\w:%]*\])|:(?=\d|\$\{))*+)"
    r"(?P<path>/[^?#@;]*+)?(?:\?(?P<query>[^#]*))?"
)


class Placeholders:
    """Replaces each secret with a variable, and remembers which setting each belongs to."""

    def __init__(self) -> None:
        #: The setting of each variable, such as "pipelines.shop.source.url, password".
        self.variables: dict[str, str] = {}

    def hide_file(self, plain: dict[str, Any]) -> None:
        """Change a dumped `File` in place."""
        for name, pipeline in plain.get("pipelines", {}).items():
            self._endpoint(pipeline["source"], ["pipelines", name, "source"])
            for sink, settings in pipeline["sinks"].items():
                self._endpoint(settings, ["pipelines", name, "sinks", sink])
        for name, runtime in plain.get("runtimes", {}).items():
            runtime["token"] = self._value(runtime["token"], ["runtimes", name, "token"])
        for name, connector in plain.get("connectors", {}).items():
            connector["url"] = self._url(connector["url"], ["connectors", name, "url"])
            if config := connector.get("config"):
                connector["config"] = self._value(config, ["connectors", name, "config"])

    def _endpoint(self, settings: dict[str, Any], path: list[str]) -> None:
        for key, value in settings.items():
            if key in URL_KEYS and isinstance(value, str):
                settings[key] = self._url(value, [*path, key])
            elif key not in _PUBLIC_OPTIONS:
                settings[key] = self._value(value, [*path, key])

    def _value(self, value: Any, path: list[str]) -> Any:
        if isinstance(value, dict):
            return {key: self._value(each, [*path, key]) for key, each in value.items()}
        if isinstance(value, list):
            return [self._value(each, [*path, str(n)]) for n, each in enumerate(value, 1)]
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, str):
            return self._variable(path) if _SECRET_KEY.search(path[-1]) else value
        if _ONLY_PLACEHOLDERS.fullmatch(value) or _is_public_config(path, value):
            return value
        return self._variable(path)

    def _url(self, url: str, path: list[str]) -> str:
        if _ONLY_PLACEHOLDERS.fullmatch(url):
            return url
        found = _URL.fullmatch(url)
        if found is None or (found["user"] is None and "@" in url):
            return self._variable(path)
        is_database = has_public_path(found["scheme"])
        shown = f"{found['scheme']}://"
        if (user := found["user"]) is not None:
            # Many services take an API key as the user.
            shown += user if is_database else self._literal_parts(user, path, "user")
            if found["password"] is not None:
                shown += ":" + self._literal_parts(found["password"], path, "password")
            shown += "@"
        shown += found["host"]
        if location := found["path"]:
            shown += location if is_database else "/" + self._part(location[1:], path, "path")
        if found["query"] is not None:
            shown += "?" + "&".join(self._option(each, path) for each in found["query"].split("&"))
        return shown

    def _option(self, option: str, path: list[str]) -> str:
        name, found, value = option.partition("=")
        if not (value.strip("=") and re.fullmatch(r"[\w.-]+", name)):
            return self._part(option, path, "query")
        if _PUBLIC_URL_OPTIONS.fullmatch(name) and hide_likely_passwords(value) == value:
            return option
        return name + found + self._part(value, path, f"option {name}")

    def _part(self, text: str, path: list[str], part: str) -> str:
        return text if _ONLY_PLACEHOLDERS.fullmatch(text) else self._variable(path, part)

    def _literal_parts(self, text: str, path: list[str], part: str) -> str:
        """Hide only the text between placeholders.

        A variable's value is percent-encoded here, so it could not contain a placeholder itself.
        """
        pieces = re.split(r"(\$\{[^{}]*\})", text)
        return "".join(self._part(each, path, part) for each in pieces)

    def _variable(self, path: list[str], part: str = "") -> str:
        words = [each for each in path[1:] if each != "sinks" and not (part and each == "url")]
        stem = re.sub("[^A-Z0-9]+", "_", "_".join([*words, part]).upper()).strip("_")
        stem = f"_{stem}" if stem[0].isdigit() else stem
        name, number = stem, 1
        while name in self.variables:
            number += 1
            name = f"{stem}_{number}"
        self.variables[name] = ".".join(path) + (f", {part}" if part else "")
        return inline_placeholder(name)


def _is_public_config(path: list[str], value: str) -> bool:
    if "config" not in path[2:-1] or hide_likely_passwords(value) != value:
        return False
    key = ".".join(path[path.index("config", 2) + 1 :])
    is_plain = re.fullmatch(r"true|false|-?\d{1,9}", value) and not _SECRET_KEY.search(key)
    return bool(is_plain or _PUBLIC_CONFIG.fullmatch(key) or is_public_key(key))
