# Gives the worker of compose.yaml all GPUs of the host.
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.cuda.yaml up --wait
services:
  coordinator:
    image: &image ${LOCKSTEP_IMAGE:-lockstep:0.2.0-cuda}
  worker:
    image: *image
    command: lockstep-worker --state-dir worker --name worker --http 127.0.0.1:7413 --device cuda
    shm_size: 8gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
