"""Fetches stored files from the coordinator, or from its object store."""

import contextlib
import dataclasses
import functools
import hashlib
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

import grpc

from lockstep import _objects
from lockstep.v1 import file_service_pb2 as files

CALL_SECONDS = 60


class DamageError(OSError):
    """A stored file is gone, or its bytes lack its digest."""


@dataclasses.dataclass(frozen=True)
class Downloader:
    """`persist` makes a call, and repeats it while the coordinator is out of reach."""

    stub: Any
    persist: Callable[[Callable[[], Any]], Any]

    @contextlib.contextmanager
    def hold(self) -> Iterator[str]:
        """Yields the id of a hold, which keeps a checkpoint from being removed during the block."""
        name, done = uuid.uuid4().hex, threading.Event()

        def renew(ends: bool) -> float:
            try:
                hold = self.stub.RenewHold(files.RenewHoldRequest(id=name, ends=ends), timeout=5)
            except grpc.RpcError:
                return 1
            return float(hold.duration.ToTimedelta().total_seconds() / 8)

        def keep() -> None:
            pause = 1.0
            while not done.wait(pause):
                pause = renew(ends=False)
            renew(ends=True)

        renewer = threading.Thread(target=keep, daemon=True)
        renewer.start()
        try:
            yield name
        finally:
            done.set()
            renewer.join()

    def download(self, source: files.LocateFileRequest, target: IO[bytes]) -> None:
        """Writes a stored file to the empty `target`, and checks its digest."""
        digester = hashlib.sha256()

        def append(chunk: bytes) -> None:
            digester.update(chunk)
            target.write(chunk)

        def receive() -> bool:
            """Goes on where an interrupted call stopped, and returns whether the file is whole."""
            start = target.tell()
            request = files.DownloadFileRequest(
                digest=source.digest,
                checkpoint_id=source.checkpoint_id,
                team=source.team,
                offset=start,
            )
            responses = self.stub.DownloadFile(request)
            try:
                for response in responses:
                    append(response.chunk)
            except grpc.RpcError:
                # After any progress, `persist` starts counting its patience anew.
                if target.tell() == start:
                    raise
                return False
            finally:
                responses.cancel()
            return True

        try:
            locate = functools.partial(self._locate, source)
            if (location := locate()).url:
                _objects.receive_ranges(locate, location.size_bytes, append)
            else:
                while not self.persist(receive):
                    pass
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.DATA_LOSS):
                raise
            raise DamageError(f"the stored file is gone: {error.details()}") from error
        except _objects.LostError as error:
            raise DamageError(f"the stored file is gone: {error}") from error
        if digester.hexdigest() != source.digest:
            raise DamageError(f"the stored file {source.digest} is damaged")

    def _locate(self, source: files.LocateFileRequest) -> files.FileLocation:
        try:
            location: files.FileLocation = self.persist(
                lambda: self.stub.LocateFile(source, timeout=CALL_SECONDS)
            )
        except grpc.RpcError as error:
            # A coordinator of release 0.2 lacks the method.
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            return files.FileLocation()
        return location
