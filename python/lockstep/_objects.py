"""Moves files to and from a cluster's object storage, through URLs that the coordinator signs."""

import base64
import contextlib
import hashlib
import http.client
import os
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lockstep.v1 import file_service_pb2 as files

_PARTS_AT_ONCE = 8
_RANGE_BYTES = 8 << 20
_PATIENCE_SECONDS = 300
_MOST_REFUSALS = 3

Signer = Callable[[files.SignPartRequest], files.FileLocation]


class LostError(OSError):
    """The object store says that an object is gone, or is shorter than it was."""


def _request(
    make: Callable[[], urllib.request.Request], tls: ssl.SSLContext, action: str
) -> tuple[bytes, str]:
    """Returns the answer's body and ETag. Each try gets a new URL, as the last may have expired."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    pause, refusals = 0.05, 0
    while True:
        request = make()
        try:
            with urllib.request.urlopen(request, timeout=30, context=tls) as answer:
                return answer.read(), str(answer.headers["ETag"])
        except (OSError, http.client.HTTPException) as error:
            code = error.code if isinstance(error, urllib.error.HTTPError) else 0
            if code == 416 or (code == 404 and _says_no_such_key(error)):
                raise LostError(f"the object store answers {error}") from error
            refusals += code in (403, 404)
            is_distrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            if is_distrusted or refusals > _MOST_REFUSALS or time.monotonic() > deadline:
                fix = "; name its certificate authority in AWS_CA_BUNDLE" if is_distrusted else ""
                raise OSError(f"cannot {action} the object store: {error}{fix}") from error
        time.sleep(pause)
        pause = min(2 * pause, 4)


def _says_no_such_key(error: Exception) -> bool:
    """Only S3's own word counts, as a proxy may answer 404 for a store that is down."""
    with contextlib.suppress(OSError, http.client.HTTPException):
        return isinstance(error, urllib.error.HTTPError) and b"NoSuchKey" in error.read(4096)
    return False


def _trust() -> ssl.SSLContext:
    return ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)


def _send_part(path: Path, upload: files.Upload, number: int, sign: Signer) -> str:
    """Returns the part's ETag."""
    with path.open("rb") as file:
        file.seek((number - 1) * upload.part_bytes)
        content = file.read(upload.part_bytes)
    md5 = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
    request = files.SignPartRequest(upload=upload, number=number, content_md5=md5)
    headers = {"Content-MD5": md5, "Content-Type": "application/octet-stream"}

    def put() -> urllib.request.Request:
        return urllib.request.Request(sign(request).url, content, headers, method="PUT")

    return _request(put, _trust(), f"upload {path} to")[1]


def send_parts(path: Path, upload: files.Upload, sign: Signer) -> files.FinishUploadRequest:
    """Sends several parts at once, and repeats each for a while if it fails."""
    count = max(upload.request.file.size_bytes - 1, 0) // upload.part_bytes + 1
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        etags = pool.map(lambda index: _send_part(path, upload, index + 1, sign), range(count))
        return files.FinishUploadRequest(upload=upload, etags=etags)


def receive_ranges(
    locate: Callable[[], files.FileLocation], size: int, take: Callable[[bytes], None]
) -> None:
    """Fetches several ranges of an object at once, and passes them to `take` in order."""
    tls = _trust()

    def fetch(start: int) -> bytes:
        headers = {"Range": f"bytes={start}-{min(start + _RANGE_BYTES, size) - 1}"}
        return _request(
            lambda: urllib.request.Request(locate().url, headers=headers), tls, "download from"
        )[0]

    starts = range(0, size, _RANGE_BYTES)
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        for first in range(0, len(starts), _PARTS_AT_ONCE):
            for content in pool.map(fetch, starts[first : first + _PARTS_AT_ONCE]):
                take(content)
