#!/usr/bin/env bash
# Succeeds if the worker that has `--http 127.0.0.1:7413` answers 200: probe.sh /healthz | /readyz.
# That port has no TLS and no token, so it stays on loopback and is probed from within the container.
set -euo pipefail
exec 3<>/dev/tcp/127.0.0.1/7413
printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&3
read -r -t 5 _ status _ <&3
[[ $status == 200 ]]
