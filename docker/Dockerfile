# One image serves as head, worker and client. Do not mix the two in a cluster: their Pythons
# differ, which Ray refuses. From the repository's root:
#   docker build -f docker/Dockerfile --target cuda -t parley:cuda .
#   docker build -f docker/Dockerfile --target cpu -t parley:cpu .

# The devel image, because DeepSpeed and vLLM compile kernels when they start.
ARG CUDA_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM python:3.11-slim-bookworm AS cpu
# KubeRay's probes may call wget. Debian's archive drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 parley \
    && install -d -o parley -g parley /shared
COPY constraints.txt /opt/parley/
# First, or the CUDA build would arrive. vLLM's makers publish no CPU wheel on PyPI, so this
# image samples with transformers.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /opt/parley/constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu --no-deps torch
COPY . /opt/parley
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /opt/parley/constraints.txt "/opt/parley[s3]"
USER 10001
WORKDIR /home/parley
# Without this file in its home, a head node asks the clouds' metadata servers where it is.
# It also reports that usage statistics are off, unless it has no URL to report to.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV HOME=/home/parley HF_HOME=/shared/huggingface RAY_AUTH_MODE=token
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
CMD ["parley", "--help"]

FROM ${CUDA_IMAGE} AS cuda
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --create-home --uid 10001 parley \
    && install -d -o parley -g parley /shared
ENV PATH=/opt/venv/bin:$PATH
COPY . /opt/parley
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c /opt/parley/constraints.txt "/opt/parley[vllm,quantized,s3]"
USER 10001
WORKDIR /home/parley
RUN echo '{}' > ray_bootstrap_config.yaml
ENV HOME=/home/parley HF_HOME=/shared/huggingface RAY_AUTH_MODE=token
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
CMD ["parley", "--help"]
