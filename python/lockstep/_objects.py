"""Uploads a file to a cluster's object storage, through the URLs that the coordinator signs."""

import base64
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
_PATIENCE_SECONDS = 300
_MOST_REFUSALS = 3

Signer = Callable[[files.SignPartRequest], files.FileLocation]


def _send_part(path: Path, upload: files.Upload, number: int, sign: Signer) -> str:
    """Returns the part's ETag. Each try gets a new URL, as the last one may have expired."""
    with path.open("rb") as file:
        file.seek((number - 1) * upload.part_bytes)
        content = file.read(upload.part_bytes)
    md5 = base64.b64encode(hashlib.md5(content, usedforsecurity=False).digest()).decode()
    request = files.SignPartRequest(upload=upload, number=number, content_md5=md5)
    headers = {"Content-MD5": md5, "Content-Type": "application/octet-stream"}
    tls = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    pause, refusals = 0.05, 0
    while True:
        put = urllib.request.Request(sign(request).url, content, headers, method="PUT")
        try:
            with urllib.request.urlopen(put, timeout=30, context=tls) as answer:
                return str(answer.headers["ETag"])
        except (OSError, http.client.HTTPException) as error:
            refusals += isinstance(error, urllib.error.HTTPError) and error.code in (403, 404)
            is_distrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
            if is_distrusted or refusals > _MOST_REFUSALS or time.monotonic() > deadline:
                fix = "; name its certificate authority in AWS_CA_BUNDLE" if is_distrusted else ""
                raise OSError(f"cannot upload {path} to the object store: {error}{fix}") from error
        time.sleep(pause)
        pause = min(2 * pause, 4)


def send_parts(path: Path, upload: files.Upload, sign: Signer) -> files.FinishUploadRequest:
    """Sends several parts at once, and repeats each for a while if it fails."""
    count = max(upload.request.file.size_bytes - 1, 0) // upload.part_bytes + 1
    with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
        etags = pool.map(lambda index: _send_part(path, upload, index + 1, sign), range(count))
        return files.FinishUploadRequest(upload=upload, etags=etags)
