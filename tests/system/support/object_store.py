"""One prefix of a real S3 server, behind a proxy that counts bytes and injects faults."""

import collections
import http.client
import http.server
import random
import ssl
import threading
import time
import uuid

from seaweed import BUCKET, coordinator_variables

FAULTS = ["500", "503", "lost request", "lost answer", "slow", "cut short", "damaged upload"]


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers, body, length=None):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def relay(self):
        store = self.server.store
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_direct = "X-Amz-Signature" in self.path
        fault = store.next_fault()
        if fault == "lost request":
            self.close_connection = True
            return
        if fault in ("500", "503", "404"):
            return self.answer(int(fault), [], b"<html>The proxy has a problem.</html>")
        if fault == "slow":
            time.sleep(0.3)
        if fault == "damaged upload" and is_direct and body:
            body = bytes([body[0] ^ 1]) + body[1:]

        upstream = http.client.HTTPConnection("127.0.0.1", store.seaweed.port, timeout=120)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
        upstream.request(self.command, self.path, body, headers)
        reply = upstream.getresponse()
        content = reply.read()
        upstream.close()
        store.count(self.command if is_direct else "coordinator", len(body + content))

        length = reply.getheader("Content-Length") if self.command == "HEAD" else len(content)
        self.close_connection = fault in ("lost answer", "cut short")
        if fault == "cut short":
            content = content[: len(content) // 2]
        if fault != "lost answer":
            self.answer(reply.status, reply.getheaders(), content, length)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A caller that was killed leaves its connection broken."""


class ObjectStore:
    """Starts a coordinator whose --storage is a new prefix. Only that process gets credentials."""

    def __init__(self, cli, seaweed):
        self.cli, self.seaweed, self.s3 = cli, seaweed, seaweed.client
        self.prefix = f"tests/{uuid.uuid4().hex}"
        # `outage` is the fault of every request, and `fault_rate` the share that gets a random one.
        self.outage, self.fault_rate = None, 0
        self.injected = collections.Counter()
        # The bytes of direct GETs and PUTs, and of all that the coordinator itself asks.
        self.bytes = collections.Counter()
        self.lock, self.random = threading.Lock(), random.Random(1)
        self.proxy = Proxy(("127.0.0.1", 0), Relay)
        self.proxy.store = self
        self.scheme = "http"
        cli.env |= {"no_proxy": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true"}

    def __enter__(self):
        threading.Thread(target=self.proxy.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.proxy.shutdown()
        self.proxy.server_close()

    def use_tls(self, certificate, key):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.__exit__()
        self.proxy = Proxy(("127.0.0.1", 0), Relay)
        self.proxy.socket = context.wrap_socket(self.proxy.socket, server_side=True)
        self.proxy.store, self.scheme = self, "https"
        self.__enter__()

    def next_fault(self):
        with self.lock:
            fault = self.outage
            if not fault and self.random.random() < self.fault_rate:
                fault = self.random.choice(FAULTS)
            self.injected[fault] += 1
            return fault

    def count(self, kind, size):
        with self.lock:
            self.bytes[kind] += size

    @property
    def flags(self):
        return ["--storage", f"s3://{BUCKET}/{self.prefix}"]

    @property
    def variables(self):
        return coordinator_variables(f"{self.scheme}://127.0.0.1:{self.proxy.server_port}")

    def options(self, *flags):
        """The options for `start_coordinator` and `restart_coordinator`."""
        return {"flags": [*self.flags, *flags], "variables": self.variables}

    def keys(self, part=""):
        """Returns the keys that contain `part`, without the marker, the newest last."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=self.prefix)
        items = [item for page in pages for item in page.get("Contents", [])]
        keys = [item["Key"] for item in sorted(items, key=lambda item: item["LastModified"])]
        return [key for key in keys if part in key and not key.endswith("/lockstep.json")]

    def uploads(self):
        listed = self.s3.list_multipart_uploads(Bucket=BUCKET, Prefix=self.prefix)
        return [upload["Key"] for upload in listed.get("Uploads", [])]

    def read(self, key):
        return self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, content):
        self.s3.put_object(Bucket=BUCKET, Key=key, Body=bytes(content))

    def remove(self, key):
        self.s3.delete_object(Bucket=BUCKET, Key=key)

    def flip_bit(self, key, offset):
        content = bytearray(self.read(key))
        content[offset] ^= 1
        self.write(key, content)
