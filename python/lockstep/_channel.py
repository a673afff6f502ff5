"""Opens the connection to a coordinator, with TLS and a token."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

import grpc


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


def _token_from_environment() -> str:
    if path := os.environ.get("LOCKSTEP_TOKEN_FILE"):
        return Path(path).read_text(encoding="utf-8-sig")
    return os.environ.get("LOCKSTEP_TOKEN", "")


def open_channel(
    address: str,
    token: str | None,
    tls_ca: str | os.PathLike[str] | None,
    tls: bool,
    tls_server_name: str | None,
    insecure: bool,
) -> grpc.Channel:
    token = (_token_from_environment() if token is None else token).strip()
    tls_ca = tls_ca or os.environ.get("LOCKSTEP_TLS_CA")
    tls = tls or os.environ.get("LOCKSTEP_TLS", "").lower() in ("1", "true", "yes", "on")
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", 1 << 26),
        ("grpc.max_reconnect_backoff_ms", 1000),
    ]
    if name := tls_server_name or os.environ.get("LOCKSTEP_TLS_SERVER_NAME"):
        options.append(("grpc.ssl_target_name_override", name))
    if tls or tls_ca:
        trust = grpc.ssl_channel_credentials(Path(tls_ca).read_bytes() if tls_ca else None)
        channel = grpc.secure_channel(address, trust, options)
    elif name:
        raise ValueError("tls_server_name needs tls_ca or tls")
    elif token and not insecure and not _is_local(address):
        raise ValueError(
            "the token would cross the network unencrypted; give tls_ca or tls, or else insecure"
        )
    else:
        channel = grpc.insecure_channel(address, options)
    return grpc.intercept_channel(channel, _Bearer(token)) if token else channel
