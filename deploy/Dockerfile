# From the repository's root: docker build -f deploy/Dockerfile -t pdmesh:0.1.0 .
# For GPUs, add: --build-arg DEVICE=cuda
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS cpu
ENV DEVICE_INDEX=https://download.pytorch.org/whl/cpu DEVICE_EXTRAS=nixl,mooncake,eval,transformers

FROM python:3.11-slim-bookworm AS cuda
ENV DEVICE_INDEX=https://pypi.org/simple DEVICE_EXTRAS=nixl,mooncake-cuda,eval,transformers

FROM ${DEVICE} AS build
ARG TORCH_INDEX=$DEVICE_INDEX
ARG EXTRAS=$DEVICE_EXTRAS
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/pdmesh
COPY constraints.txt /source/
RUN /opt/pdmesh/bin/pip install --no-cache-dir -c /source/constraints.txt --index-url "$TORCH_INDEX" \
    --extra-index-url https://pypi.org/simple torch
COPY . /source
RUN /opt/pdmesh/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.11-slim-bookworm
# Triton compiles its launchers with gcc as it runs. It also needs Python.h, which this base has.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libibverbs1 ibverbs-providers libnuma1 libcurl4 \
    && rm -rf /var/lib/apt/lists/* \
    && echo '#include <Python.h>' | gcc -fsyntax-only -x c -I/usr/local/include/python3.11 - \
    && useradd --create-home --uid 1000 pdmesh \
    && install -d -o pdmesh /home/pdmesh/.cache
COPY --from=build /opt/pdmesh /opt/pdmesh
# A pod that uses RDMA runs as root, and keeps its caches in the same place.
ENV PATH=/opt/pdmesh/bin:$PATH HOME=/home/pdmesh
USER 1000
EXPOSE 8000
CMD ["pdmesh", "up", "--host", "0.0.0.0"]
