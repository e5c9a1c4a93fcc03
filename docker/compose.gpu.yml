# The stack on an NVIDIA GPU. It needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker/compose.gpu.yml up --detach --wait

# The worker needs it too: an engine is built and verified on the kind of GPU that will run it.
x-gpu: &gpu
  image: tensorkiln:gpu
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, device_ids: ["${TENSORKILN_GPU:-0}"], capabilities: [gpu]}]

services:
  api:
    <<: *gpu
    build: {target: gpu}
  worker: *gpu
