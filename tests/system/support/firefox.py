"""A real browser."""

import contextlib
import json
import os
import subprocess
import urllib.request
from pathlib import Path

from harness import free_port


class Browser:
    """Firefox, by the WebDriver protocol."""

    def __init__(self, port, prefix):
        self.url = f"http://127.0.0.1:{port}/session"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        options = {"binary": str(prefix / "bin/FirefoxApp/firefox"), "args": ["-headless"]}
        # It must fetch nothing, so all that it tries goes to a port that is closed.
        proxy = {"proxyType": "manual", "httpProxy": "127.0.0.1:1", "sslProxy": "127.0.0.1:1"}
        wishes = {
            "alwaysMatch": {
                "moz:firefoxOptions": options,
                "proxy": proxy,
                "acceptInsecureCerts": True,
            }
        }
        self.url += "/" + self.ask("", {"capabilities": wishes})["sessionId"]

    def ask(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}, method=method
        )
        with self.opener.open(request, timeout=120) as response:
            return json.load(response)["value"]

    def evaluate(self, expression):
        return self.ask("/execute/sync", {"script": f"return {expression}", "args": []})

    def texts(self, selector):
        return self.evaluate(
            f"[...document.querySelectorAll({selector!r})].map(e => e.textContent)"
        )


@contextlib.contextmanager
def open_browser(folder):
    prefix = Path(os.environ["LOCKSTEP_BROWSER"])
    port = free_port()
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(prefix / "lib"),
        "HOME": str(folder),
        "TMPDIR": str(folder),
    }
    command = [prefix / "bin/geckodriver", "--port", str(port), "--websocket-port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "Listening" in driver.stdout.readline()
            opened = Browser(port, prefix)
            yield opened
            opened.ask("", method="DELETE")
        finally:
            driver.terminate()
