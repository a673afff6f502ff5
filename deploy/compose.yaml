# A coordinator and a CPU worker on one host. The first start creates a certificate and tokens.
#
#   docker compose -f deploy/compose.yaml up --wait
name: lockstep

x-daemon: &daemon
  image: ${LOCKSTEP_IMAGE:-lockstep:0.2.0-cpu}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *daemon
    command:
      - bash
      - -ec
      - |
        [[ -e /etc/lockstep/ca.crt ]] ||
          openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
            -subj /CN=lockstep -addext subjectAltName=DNS:coordinator,DNS:localhost,IP:127.0.0.1 \
            -keyout tls.key -out /etc/lockstep/ca.crt
        exec lockstep-coordinator --listen 0.0.0.0:7411 --http 0.0.0.0:7412 --state-dir coordinator \
          --tls-cert /etc/lockstep/ca.crt --tls-key tls.key \
          --admin-token-file admin.token --worker-token-file /etc/lockstep/worker.token
    # The client reads these variables, in the health check and under `docker compose exec`.
    environment:
      LOCKSTEP_COORDINATOR: 127.0.0.1:7411
      LOCKSTEP_TLS_CA: /etc/lockstep/ca.crt
      LOCKSTEP_TOKEN_FILE: /var/lib/lockstep/admin.token
    healthcheck:
      test: [CMD, lockstep, workers]
      interval: 10s
      start_period: 30s
    ports:
      - ${LOCKSTEP_BIND:-127.0.0.1}:7411:7411
      - ${LOCKSTEP_BIND:-127.0.0.1}:7412:7412
    volumes:
      - coordinator:/var/lib/lockstep
      - for-workers:/etc/lockstep

  worker:
    <<: *daemon
    command: lockstep-worker --state-dir worker --name worker --http 127.0.0.1:7413
      --device cpu --slots ${LOCKSTEP_SLOTS:-4}
    environment:
      LOCKSTEP_COORDINATOR: coordinator:7411
      LOCKSTEP_TLS_CA: /etc/lockstep/ca.crt
      LOCKSTEP_TOKEN_FILE: /etc/lockstep/worker.token
    # This also makes the worker stop before the coordinator, so that its runs can save.
    depends_on:
      coordinator: {condition: service_healthy}
    stop_grace_period: 30m
    healthcheck:
      test: [CMD, bash, /opt/lockstep/deploy/probe.sh, /readyz]
      interval: 10s
      start_period: 1m
    volumes:
      - worker:/var/lib/lockstep
      - for-workers:/etc/lockstep:ro

volumes:
  coordinator:
  for-workers:
  worker:
