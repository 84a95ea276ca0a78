# From the repository's root: docker build -f deploy/Dockerfile -t pdmesh:0.1.0 .
# For GPUs, add: --build-arg TORCH_INDEX=https://pypi.org/simple --build-arg EXTRAS=nixl,mooncake-cuda,eval,transformers
FROM python:3.11-slim-bookworm AS build
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=nixl,mooncake,eval,transformers
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/pdmesh
COPY constraints.txt /source/
RUN /opt/pdmesh/bin/pip install --no-cache-dir -c /source/constraints.txt --index-url "$TORCH_INDEX" \
    --extra-index-url https://pypi.org/simple torch
COPY . /source
RUN /opt/pdmesh/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[$EXTRAS]"

FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers libnuma1 libcurl4 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 pdmesh \
    && install -d -o pdmesh /home/pdmesh/.cache
COPY --from=build /opt/pdmesh /opt/pdmesh
ENV PATH=/opt/pdmesh/bin:$PATH
USER 1000
EXPOSE 8000
CMD ["pdmesh", "up", "--host", "0.0.0.0"]
