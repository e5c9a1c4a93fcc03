# Three targets, built from the repository's root:
#
#   slim   serves what a worker compiled; no TensorFlow, PyTorch or CUDA
#   full   compiles and serves every format on the CPU (the default)
#   gpu    full, with NVIDIA's libraries

# Any Debian or Ubuntu image whose `python` is 3.11 or newer and has `venv`.
ARG BASE_IMAGE=python:3.11-slim-bookworm


FROM ${BASE_IMAGE} AS base
# The sandbox needs libseccomp. The other libraries are those that Graphviz's wheel leaves out.
RUN apt-get update -qq \
    && apt-get install -qq --no-install-recommends tini libseccomp2 \
        libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp tensorkiln \
    && install -d -o tensorkiln -g tensorkiln -m 0700 /data \
    && python -m venv --without-pip /opt/venv
# Python's own images come without bytecode, and a read-only container could never write it.
RUN python -m compileall -q -x '/tests?/' \
    "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
ENV VIRTUAL_ENV=/opt/venv \
    PATH=/opt/venv/bin:$PATH \
    TENSORKILN_HOST=0.0.0.0 \
    TENSORKILN_DATA_DIR=/data
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s \
    CMD ["python", "-I", "/opt/tensorkiln/healthcheck.py"]
# A process that crashes leaves its children to PID 1, which has to reap them.
ENTRYPOINT ["tini", "--", "tensorkiln"]
CMD ["serve"]


FROM base AS tools
RUN python -m venv /tools && /tools/bin/pip install --no-cache-dir uv==0.14.0 hatchling
COPY docker/pin docker/add /tools/bin/
WORKDIR /source


# Lists of pinned packages. A layer further down is rebuilt only when its own list changes.
FROM tools AS cpu-pins
# PyTorch's CPU build has an index of its own. Where that is out of reach, empty the first of these
# and name a mirror in the second.
ARG TORCH_BACKEND=cpu
ARG UV_FIND_LINKS
COPY pyproject.toml constraints.txt ./
RUN /tools/bin/pin cpu

FROM tools AS gpu-pins
COPY pyproject.toml constraints.txt ./
RUN /tools/bin/pin gpu


# All that a change to the source rebuilds.
FROM tools AS app
COPY pyproject.toml README.md LICENSE ./
COPY service service
RUN /tools/bin/hatchling build --target wheel \
    && /tools/bin/uv pip install --no-deps --compile-bytecode --prefix /app/venv dist/*.whl
COPY docker/healthcheck.py /app/tensorkiln/
COPY models /app/tensorkiln/models


FROM base AS slim
COPY --from=cpu-pins /source/server.txt /opt/tensorkiln/
RUN --mount=from=tools,source=/tools/bin,target=/tools --mount=type=cache,target=/cache \
    /tools/add server.txt
COPY --from=app /app /opt
USER 10001:10001


FROM base AS gpu
COPY --from=gpu-pins /source/frameworks.txt /opt/tensorkiln/
RUN --mount=from=tools,source=/tools/bin,target=/tools --mount=type=cache,target=/cache \
    /tools/add frameworks.txt
COPY --from=gpu-pins /source/server.txt /opt/tensorkiln/
RUN --mount=from=tools,source=/tools/bin,target=/tools --mount=type=cache,target=/cache \
    /tools/add server.txt
COPY --from=app /app /opt
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001


FROM base AS full
ARG TORCH_BACKEND=cpu
ARG UV_FIND_LINKS
COPY --from=cpu-pins /source/frameworks.txt /opt/tensorkiln/
RUN --mount=from=tools,source=/tools/bin,target=/tools --mount=type=cache,target=/cache \
    /tools/add frameworks.txt
COPY --from=cpu-pins /source/server.txt /opt/tensorkiln/
RUN --mount=from=tools,source=/tools/bin,target=/tools --mount=type=cache,target=/cache \
    /tools/add server.txt
COPY --from=app /app /opt
USER 10001:10001
