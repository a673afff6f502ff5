"""A cluster with TLS and tokens, and the ways to call it that the client does not offer."""

import copy
import ssl
import subprocess
import urllib.error
import urllib.request

import grpc


def openssl(folder, words):
    subprocess.run(["openssl", *words.split()], cwd=folder, check=True, capture_output=True)


def issue(folder, name="server", authority="ca", host="127.0.0.1"):
    """Writes NAME.crt and NAME.key, and the authority's files unless they exist."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 30"
    if not (folder / f"{authority}.crt").exists():
        files = f"-keyout {authority}.key -out {authority}.crt"
        openssl(folder, f"{request} -subj /CN={authority} {files}")
    openssl(
        folder,
        f"{request} -subj /CN={name} -CA {authority}.crt -CAkey {authority}.key"
        f" -keyout {name}.key -out {name}.crt -addext basicConstraints=CA:FALSE"
        f" -addext subjectAltName=IP:{host},DNS:coordinator.test",
    )


def fetch(url, authority=None, method="GET", **headers):
    """Returns the HTTP status and the text of a page."""
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}),
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authority)),
    )
    try:
        with opener.open(
            urllib.request.Request(url, None, headers, method=method), timeout=60
        ) as page:
            return page.status, page.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def wire(*fields):
    """Returns the bytes of a Protocol Buffers message whose fields 1, 2 and so on are these
    short texts."""
    parts = [field if isinstance(field, bytes) else field.encode() for field in fields]
    return b"".join(
        bytes([8 * number + 2, len(part)]) + part for number, part in enumerate(parts, 1)
    )


class SecuredCluster:
    def __init__(self, cli):
        self.cli = cli
        self.authority = cli.folder / "ca.crt"

    def start(self, *flags, host="127.0.0.1", port=0, **options):
        if not self.authority.exists():
            issue(self.cli.folder, host=host)
        secure = "--tls-cert server.crt --tls-key server.key"
        secure += " --admin-token-file admin.token --worker-token-file worker.token"
        flags = [*secure.split(), "--http", f"{host}:0", *flags]
        process = self.cli.start_coordinator(host, port, flags=flags, **options)
        self.admin_token = (self.cli.folder / "admin.token").read_text().strip()
        self.cli.env |= {"LOCKSTEP_TLS_CA": str(self.authority), "LOCKSTEP_TOKEN": self.admin_token}
        return process

    def start_worker(self, name, slots, *flags, **options):
        flags = ["--token-file", "worker.token", *flags]
        return self.cli.start_worker(name, slots, flags=flags, **options)

    def user(self, name, role="member", *flags, team=None):
        """Returns a client with a new token."""
        flags = [*flags, *(["--team", team] if team else [])]
        other = copy.copy(self.cli)
        other.token = self.cli("token", "create", name, "--role", role, *flags).stdout.strip()
        other.env = self.cli.env | {"LOCKSTEP_TOKEN": other.token}
        return other

    def call(self, method, token, requests=(b"",)):
        """Calls a gRPC method, streaming or not, and returns the name of its status code."""
        trust = grpc.ssl_channel_credentials(self.authority.read_bytes())
        with grpc.secure_channel(self.cli.address, trust) as channel:
            metadata = [("authorization", f"Bearer {token}")] if token else []
            try:
                list(channel.stream_stream(f"/{method}")(iter(requests), 60, metadata))
            except grpc.RpcError as error:
                return error.code().name
        return "OK"

    def fetch(self, path, token=None, **options):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return fetch(self.cli.pages + path, self.authority, **headers, **options)
