# One image for every node. From the repository's root:
#
#   docker build -f cluster/Dockerfile -t scaling-orchestrator .
#   docker run --gpus all --shm-size 8g -u "$(id -u)" -v "$PWD:/work" scaling-orchestrator orchestrator run sweep.yaml
#
# Both frameworks bring CUDA in their wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.11-slim-bookworm

# g++ is for torch.compile; wget for KubeRay's probes; rsync and ssh for Ray's VM launcher.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ iproute2 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Keep it equal to rayVersion in rayjob.yaml. EXTRAS= leaves out TensorFlow's CUDA.
ARG RAY_VERSION=2.61.0
ARG EXTRAS=[gpu]
COPY pyproject.toml README.md /opt/scaling-orchestrator/
COPY orchestrator /opt/scaling-orchestrator/orchestrator
RUN pip install --no-cache-dir "/opt/scaling-orchestrator${EXTRAS}" "ray==${RAY_VERSION}"

RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /work && chmod 1777 /home/ray
USER 1000
ENV HOME=/home/ray RAY_worker_niceness=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /work
CMD ["orchestrator", "--help"]
