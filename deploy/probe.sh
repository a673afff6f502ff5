#!/usr/bin/env bash
# Usage: probe.sh /healthz | /readyz
#
# Succeeds if the worker that was started with `--http 127.0.0.1:7413` answers that path with 200.
# The port has no TLS and no tokens, so it stays on loopback and is probed from inside the container.
set -euo pipefail
exec 3<>/dev/tcp/127.0.0.1/7413
printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&3
read -r -t 5 _ status _ <&3
[[ $status == 200 ]]
