# From the repository's root:
#   docker build -f deploy/docker/Dockerfile --target cpu  -t kvrelay:0.2.0-cpu  .
#   docker build -f deploy/docker/Dockerfile --target cuda -t kvrelay:0.2.0-cuda .
ARG CPU_BASE=debian:bookworm-slim
# `devel`, because FlashInfer compiles with nvcc as it starts. The major version is torch's.
ARG CUDA_BASE=nvidia/cuda:13.0.2-devel-ubuntu24.04

FROM ${CUDA_BASE} AS cuda
COPY deploy/docker/install.sh /opt/install.sh
RUN /opt/install.sh system ibverbs-providers ibverbs-utils g++
COPY pyproject.toml constraints.txt /opt/src/
RUN /opt/install.sh dependencies cuda
RUN --mount=type=bind,target=/opt/src /opt/install.sh kvrelay
ENV PATH=/opt/venv/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface KVRELAY_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
EXPOSE 30000 30001
ENTRYPOINT ["kvrelay"]
CMD ["serve"]

FROM ${CPU_BASE} AS cpu
COPY deploy/docker/install.sh /opt/install.sh
RUN /opt/install.sh system
COPY pyproject.toml constraints.txt /opt/src/
# PyTorch's index of CPU wheels. Without it torch may bring gigabytes of unused CUDA libraries.
ARG TORCH_INDEX_URL
RUN /opt/install.sh dependencies cpu
RUN --mount=type=bind,target=/opt/src /opt/install.sh kvrelay
ENV PATH=/opt/venv/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface KVRELAY_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
EXPOSE 30000 30001
ENTRYPOINT ["kvrelay"]
CMD ["serve"]
