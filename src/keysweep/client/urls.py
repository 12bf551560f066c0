"""The text that names a server, taken apart: a URL, or a connection string as Azure shows it.

No error quotes the text, since a stray character can put the password in any part of it.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlencode

from keysweep.errors import RefusedError
from keysweep.spec import options as opt

_SCHEME = re.compile(r"(rediss?|valkeys?)(\+sentinel)?|unix")
_PHP_SCHEMES = {"tcp": "redis", "tls": "rediss"}
_CONNECTION_STRING = re.compile(r"[^/,]*,.*=.*", re.DOTALL)

_PASSWORDS = ("password", "sentinel_password")
TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
TLS_OPTIONS = ("ssl_cert_reqs", "ssl_check_hostname", *TLS_FILES, "sni")
_URL_OPTIONS = (
    *("db", "username", "password", "ssl", *TLS_OPTIONS),
    *("service_name", "sentinel_username", "sentinel_password"),
)
_PHP_OPTIONS = {
    "database": "db",
    "auth": "password",
    "auth[user]": "username",
    "auth[pass]": "password",
}
# These only tune a client. None of them changes the server, the database or the keys, as a key
# prefix would. They are in lower case and without underscores, since each client has its own style.
_IGNORED_URL_OPTIONS = re.compile(
    r"(sentinel)?([a-z]*(timeout|keepalive|nodelay|retries|backoff)|(pool|retry)[a-z]*"
    r"|(min|max)(idle|active)?conn(s|ections|age)|connmax(idle|life)time|idlecheckfrequency"
    r"|maxretriesperrequest|maxredirects|healthcheckinterval|(socketread|(read|write)buffer)size"
    r"|protocol|legacyresponses|decoderesponses|(client|connection|lib)name|libversion|family"
    r"|lazy(connect)?|enable(readycheck|offlinequeue|autopipelining)|persistent(id)?|weight)"
)
# StackExchange.Redis's options, in lower case, and the URL option that means the same.
_STRING_OPTIONS = {
    "defaultdatabase": "db",
    "user": "username",
    "password": "password",
    "ssl": "ssl",
    "sslhost": "sni",
    "servicename": "service_name",
    "sentineluser": "sentinel_username",
    "sentinelpassword": "sentinel_password",
}
_IGNORED_STRING_OPTIONS = re.compile(
    r"abortconnect|allowadmin|(connect|sync|async|response)timeout|connectretry|(tcp)?keepalive"
    r"|channelprefix|configchannel|configcheckseconds|tiebreaker|resolvedns|name|version|setlib"
    r"|protocol|sslprotocols|checkcertificaterevocation|highintegrity|writebuffer"
)
_AZURE_HOST = re.compile(
    r"(?i).+\.(?:redis\.cache\.(?:windows\.net|chinacloudapi\.cn|usgovcloudapi\.net|cloudapi\.de)"
    r"|(?P<managed>redis\.(?:azure\.net|chinacloudapi\.cn|usgovcloudapi\.net)"
    r"|redisenterprise\.cache\.azure\.net))\.?(?::(?P<port>\d+))?"
)


@dataclass(frozen=True)
class Url:
    scheme: str
    hosts: tuple[str, ...]  # each HOST or HOST:PORT; none for a Unix socket
    path: str  # still percent-encoded, and without its first slash
    options: Mapping[str, str] = field(repr=False)  # by redis-py's names; the login is here too

    @classmethod
    def parse(cls, text: str) -> "Url":
        text = text.strip()
        return _from_string(text) if _CONNECTION_STRING.fullmatch(text) else _from_url(text)

    def is_on(self, option: str, default: bool) -> bool:
        value = self.options.get(option, str(default)).lower()
        if value not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise RefusedError(f"the target's option {option} must be true or false")
        return value in ("true", "yes", "on", "1")

    def text(self, *, with_passwords: bool) -> str:
        """A URL that means the same in any folder."""
        options = {
            name: os.path.join(os.getcwd(), value) if name in TLS_FILES and value else value
            for name, value in self.options.items()
            if with_passwords or name not in _PASSWORDS
        }
        user, password = (_quoted(options.pop(name, "")) for name in ("username", "password"))
        login = f"{user}:{password}@" if user or password else ""
        path = f"/{self.path}" if self.path else ""
        query = urlencode(options, safe="/", errors="surrogateescape")
        return f"{self.scheme}://{login}{','.join(self.hosts)}{path}{query and '?'}{query}"


def mask_passwords(message: str) -> str:
    """For a message that may quote a misplaced target, such as a usage error."""
    option = r"(?:password\s*|[?&]auth(?:[\[%][^=]*)?)="
    message = re.sub(rf"(?is)({option}|://(?=.*{option})).*", r"\1***", message)
    return re.sub(r"(?s)://.*@", "://***@", message)


def _from_url(text: str) -> Url:
    scheme, separator, rest = text.partition("://")
    scheme = _PHP_SCHEMES.get(scheme.lower(), scheme.lower())
    if not separator or not _SCHEME.fullmatch(scheme):
        raise RefusedError(
            "the URL must start with redis://, rediss://, valkey://, valkeys:// or unix://, as in "
            "redis://127.0.0.1:6379; for Sentinel, write redis+sentinel://HOST,HOST/NAME"
        )
    if re.search(r",\s*\w+://", rest):  # the second would pass as part of an option's value
        raise RefusedError(
            f"there are several URLs; give one, or list them in a {opt.TARGETS} file"
        )
    if "#" in rest:
        raise RefusedError(f"the URL holds a '#'; if that is in the password, {_escape_advice()}")
    userinfo, _, rest = ("", "", rest) if rest.startswith("/") else rest.rpartition("@")
    if stray := re.search("[/?]", userinfo):
        raise RefusedError(f"the URL has a '{stray[0]}' before its '@'; {_escape_advice()}")
    location, _, query = rest.partition("?")
    hosts, _, path = location.partition("/")
    # An '@' in a connection string's password makes all that is before it look like a login.
    if "=" in hosts or re.search(r"(?i),\s*password\s*=", text):
        raise RefusedError(
            "the URL has options after a comma, as a connection string does; remove its "
            f"{scheme}://, or put the options after a '?' with '&' between them"
        )
    if scheme == "unix" and (hosts or not path):
        raise RefusedError("a socket's URL has three slashes: unix:///run/redis.sock")
    options = _single_values([*_login(userinfo), *_url_options(query)])
    return Url(scheme, () if scheme == "unix" else tuple(hosts.split(",")), path, options)


def _login(userinfo: str) -> list[tuple[str, str]]:
    user, colon, password = userinfo.partition(":")
    if not colon:
        user, password = "", user  # as redis-cli reads it
    parts = {"username": user, "password": password}
    return [(name, unquote(part, errors="surrogateescape")) for name, part in parts.items() if part]


def _url_options(query: str) -> Iterable[tuple[str, str]]:
    pairs = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    for number, (name, value) in enumerate(pairs, 1):
        is_utf8 = name == "encoding" and value.lower() in ("utf-8", "utf8")
        if name in _URL_OPTIONS or name in _PHP_OPTIONS:
            yield _PHP_OPTIONS.get(name, name), value
        elif name == "auth[]":  # the password, or the user and then the password
            yield "username" if name in dict(pairs[number:]) else "password", value
        elif not (is_utf8 or _IGNORED_URL_OPTIONS.fullmatch(name.lower().replace("_", ""))):
            raise RefusedError(
                f"keysweep cannot apply option number {number} of the URL; remove it. "
                f"It reads {', '.join(_URL_OPTIONS)}"
            )


def _from_string(text: str) -> Url:
    """`host:6380,password=...,ssl=True`, with the defaults of StackExchange.Redis."""
    hosts, pairs = [], []
    for number, part in enumerate(text.split(","), 1):
        name, equals, value = (each.strip() for each in part.partition("="))
        if equals and name.lower() in _STRING_OPTIONS:
            pairs.append((_STRING_OPTIONS[name.lower()], value))
        elif equals and not _IGNORED_STRING_OPTIONS.fullmatch(name.lower()):
            raise RefusedError(
                f"keysweep cannot apply part number {number} of the connection string; remove it. "
                "It reads user, password, ssl, sslHost, defaultDatabase, serviceName, "
                "sentinelUser and sentinelPassword"
            )
        elif name and not equals:
            # After a password, it could be the rest of one that holds a comma.
            if any(option in _PASSWORDS for option, _ in pairs) or re.search("[@/?#]", name):
                raise RefusedError(
                    f"part number {number} of the connection string is not NAME=VALUE; put each "
                    "HOST:PORT first, and give a password that holds a comma with "
                    f"{opt.PASSWORD_FILE}"
                )
            hosts.append(name)
    options = _single_values(pairs)
    is_tls = Url("redis", (), "", options).is_on("ssl", any(map(_azure_tls_port, hosts)))
    options.pop("ssl", None)
    scheme = "rediss" if is_tls else "redis"
    if options.get("service_name"):
        scheme += "+sentinel"
        for name in ("username", "password"):
            if name in options:
                options.setdefault(f"sentinel_{name}", options[name])
    elif is_tls:
        hosts = [
            host if re.search(r":\d+$", host) else f"{host}:{_azure_tls_port(host) or 6380}"
            for host in hosts
        ]
    return Url(scheme, tuple(hosts or [""]), "", options)


def _azure_tls_port(host: str) -> int | None:
    """The usual port, if Azure expects TLS at this address though the string may not say so."""
    if not (found := _AZURE_HOST.fullmatch(host)):
        return None
    if found["managed"]:
        return 10000
    return 6380 if found["port"] == "6380" else None


def _single_values(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    options: dict[str, str] = {}
    for name, value in pairs:
        if options.setdefault(name, value) != value:
            raise RefusedError(f"the target has two different values for {name}; keep one")
    return options


def _quoted(text: str) -> str:
    return quote(text, safe="", errors="surrogateescape")


def _escape_advice() -> str:
    return f"percent-encode it (# is %23, / is %2F, ? is %3F, @ is %40) or use {opt.PASSWORD_FILE}"
