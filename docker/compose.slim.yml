# The API on the slim image. It serves every model but those that run on TensorFlow or PyTorch.
#
#   docker compose -f docker-compose.yml -f docker/compose.slim.yml up --detach --wait

services:
  api:
    image: tensorkiln:slim
    build: {target: slim}
  worker:
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: full
      args: [BASE_IMAGE, TORCH_BACKEND, UV_FIND_LINKS]
