"""Opens the connection to a coordinator, with TLS and a token."""

import dataclasses
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Any

import grpc

# These are the command line's settings, from common/net/access.cc.
_OPTIONS = (
    ("grpc.max_receive_message_length", 64 << 20),
    # Pings end a call to a coordinator whose host has gone silent.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 300),
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC uses this value as the time limit of a connection attempt.
    ("grpc.min_reconnect_backoff_ms", 5_000),
    # A cluster's `https_proxy` leads to the internet, not to its coordinator.
    ("grpc.enable_http_proxy", 0),
)


class _Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
):
    """Adds the token to each call.

    gRPC's own call credentials would refuse a loopback connection that has no TLS.
    """

    def __init__(self, token: str) -> None:
        self._header = ("authorization", f"Bearer {token}")

    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return continuation(
            details._replace(metadata=[*(details.metadata or ()), self._header]), request
        )

    intercept_unary_stream = intercept_stream_unary = intercept_unary_unary


def _is_local(address: str) -> bool:
    if address.startswith(("unix:", "unix-abstract:")):
        return True
    try:
        found = socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), None)
    except OSError:
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def _secret(token: str | None) -> str:
    """Returns the given token, or that of the environment. It is empty if there is none."""
    source, path = "token", ""
    if token is None:
        path = os.environ.get("LOCKSTEP_TOKEN_FILE", "")
        source = path or "LOCKSTEP_TOKEN"
        token = Path(path).read_text("utf-8") if path else os.environ.get(source, "")
    secret = token.removeprefix("\ufeff").strip()
    if (token or path) and not re.fullmatch(r"[!-~]{32,1024}", secret):
        raise ValueError(
            f"{source} holds no token; it should have the secret alone, "
            "which is 32 to 1024 visible ASCII characters"
        )
    return secret


def _tls_from_environment() -> bool:
    value = os.environ.get("LOCKSTEP_TLS", "")
    if re.fullmatch(r"true|t|yes|y|on|enable|\+|[1-9]\d*", value.lower()):
        return True
    if re.fullmatch(r"|false|f|no|n|off|disable|-\d*|0", value.lower()):
        return False
    raise ValueError(f"LOCKSTEP_TLS is {value!r}; set it to true or false")


@dataclasses.dataclass(frozen=True)
class Access:
    """How to reach a coordinator."""

    address: str
    token: str = dataclasses.field(repr=False)
    tls_ca: str | os.PathLike[str] | None
    tls: bool
    tls_server_name: str | None
    insecure: bool

    @staticmethod
    def complete(
        address: str | None,
        token: str | None,
        tls_ca: str | os.PathLike[str] | None,
        tls: bool,
        tls_server_name: str | None,
        insecure: bool,
    ) -> "Access":
        """Takes what the caller has left out from the `LOCKSTEP_` environment variables."""
        address = address or os.environ.get("LOCKSTEP_COORDINATOR")
        if not address:
            raise ValueError("give the coordinator's HOST:PORT, or set LOCKSTEP_COORDINATOR")
        tls_ca = tls_ca or os.environ.get("LOCKSTEP_TLS_CA")
        tls = tls or _tls_from_environment() or bool(tls_ca)
        name = tls_server_name or os.environ.get("LOCKSTEP_TLS_SERVER_NAME")
        return Access(address, _secret(token), tls_ca, tls, name, insecure)

    def open_channel(self) -> grpc.Channel:
        # gRPC has a default port, which is that of TLS, and URLs of its own.
        lacks_port = ":" not in self.address and not self.tls
        if lacks_port or re.match(r"(?!dns:|unix:)\w+://", self.address):
            raise ValueError(f"the coordinator's address is {self.address}; give HOST:PORT")
        options: list[tuple[str, int | str]] = list(_OPTIONS)
        if self.tls_server_name:
            options.append(("grpc.ssl_target_name_override", self.tls_server_name))
        if self.tls:
            roots = Path(self.tls_ca).read_bytes() if self.tls_ca else None
            if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
                raise ValueError(f"tls_ca: {self.tls_ca} holds no certificate in PEM form")
            trust = grpc.ssl_channel_credentials(roots)
            channel = grpc.secure_channel(self.address, trust, options)
        elif self.tls_server_name:
            raise ValueError("tls_server_name needs tls_ca or tls")
        elif self.token and not self.insecure and not _is_local(self.address):
            raise ValueError(
                "the token would cross the network unencrypted; "
                "give tls_ca or tls, or else insecure"
            )
        else:
            channel = grpc.insecure_channel(self.address, options)
        return grpc.intercept_channel(channel, _Bearer(self.token)) if self.token else channel

    def explain_unreachable(self, reason: str) -> str:
        """Says what to change, given gRPC's words for a connection that has failed."""

        def says(pattern: str) -> bool:
            return re.search(pattern, reason, re.IGNORECASE) is not None

        advice = ""
        if says("wrong.version.number"):
            advice = "; it seems to have no TLS, so leave out tls_ca and tls"
        elif says("not in peer certificate|hostname verification"):
            advice = "; use a name that its certificate has, or give one as tls_server_name"
        elif says("certificate.verify.failed"):
            advice = "; its certificate has expired, or is not from the authority of tls_ca"
        elif not self.tls and says("socket closed|reset by peer"):
            advice = "; if it has TLS, give tls_ca or tls"
        return f"cannot reach the coordinator at {self.address}{advice}"
