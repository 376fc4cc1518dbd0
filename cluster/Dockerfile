# One image for every node. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t scaling-orchestrator .
#   docker run --gpus all --shm-size 8g -u "$(id -u)" -v "$PWD:/work" scaling-orchestrator orchestrator run sweep.yaml
#
# Both frameworks bring CUDA 12 in their wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# g++ is for torch.compile; wget for KubeRay's probes; rsync and ssh for Ray's VM launcher.
# Without libibverbs and its providers, NCCL leaves InfiniBand and RoCE unused and sends over TCP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ iproute2 openssh-client procps rsync wget \
       ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# Keep it equal to rayVersion in rayjob.yaml. EXTRAS=[torch] gives the newest PyTorch alone.
ARG RAY_VERSION=2.61.0
ARG EXTRAS=[gpu]
COPY pyproject.toml README.md /opt/scaling-orchestrator/
COPY orchestrator /opt/scaling-orchestrator/orchestrator
RUN pip install --no-cache-dir "/opt/scaling-orchestrator${EXTRAS}" "ray==${RAY_VERSION}"

RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /work && chmod 1777 /home/ray
USER 1000
ENV HOME=/home/ray RAY_worker_niceness=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE has no container toolkit: it only mounts the driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
WORKDIR /work
CMD ["orchestrator", "--help"]
