# The image for kuberay.yaml. Build it in the repository's root:
#   docker build --file examples/cluster/Dockerfile --tag my-registry/shapenas:0.1.0 .
# torch's wheels bring their own CUDA libraries, so only the nodes need NVIDIA's driver.
FROM python:3.14-slim

# KubeRay's health probes call wget, and Triton compiles its launchers with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 wget \
    && rm -rf /var/lib/apt/lists/*

COPY README.md pyproject.toml constraints.txt /source/
COPY search_spaces /source/search_spaces
COPY trainables /source/trainables
COPY platform /source/platform
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[cluster,step]' 'ray[default]'

# The group is the fsGroup of kuberay.yaml.
RUN useradd --create-home --uid 1000 --user-group shapenas
USER 1000:1000
WORKDIR /home/shapenas
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
