# From the root of a clone:
#   docker build -f deploy/Dockerfile -t duolane:0.1.0 .
#   docker build -f deploy/Dockerfile -t duolane:0.1.0-cuda --target cuda .

ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
# PoCL comes from pip only on x86-64. SSH is for ranks on other hosts, and runs only in their pods.
RUN export DEBIAN_FRONTEND=noninteractive \
    && pocl=$([ "$(dpkg --print-architecture)" = amd64 ] || echo pocl-opencl-icd) \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 tini $pocl \
        openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && groupadd --gid 10001 duolane \
    && useradd --uid 10001 --gid 10001 --home-dir /data --no-create-home duolane \
    && install --directory --owner 10001 --group 0 --mode 0775 /data

FROM system AS build
ARG EXTRAS="s3 shards tracing"
ENV PIP_CERT=/etc/ssl/certs/ca-certificates.crt PIP_NO_CACHE_DIR=1
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/duolane
WORKDIR /source
# The dependencies come before the source, so that a change to it does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -c 'import sys, tomllib; p = tomllib.load(sys.stdin.buffer)["project"]; \
print(*sum((p["optional-dependencies"][e] for e in sys.argv[1:]), p["dependencies"]), sep="\n")' \
        $EXTRAS < pyproject.toml > requirements.txt \
    && /opt/duolane/bin/pip install --constraint constraints.txt --requirement requirements.txt

FROM build AS build-cpu
COPY . .
RUN /opt/duolane/bin/pip install --no-deps .

# The two wheels hold the same files, so the GPU one must replace the other. It brings CUDA along.
FROM build AS build-cuda
COPY deploy/cuda-requirements.txt ./
RUN /opt/duolane/bin/pip uninstall --yes onnxruntime \
    && /opt/duolane/bin/pip install --constraint constraints.txt --requirement cuda-requirements.txt
COPY . .
RUN /opt/duolane/bin/pip install --no-deps .

FROM system AS runtime
LABEL org.opencontainers.image.title=Duolane org.opencontainers.image.licenses=Apache-2.0
# Only /data and /tmp are written to, so the root can be read-only.
ENV PATH=/opt/duolane/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    HOME=/data \
    DUOLANE_DATA_DIR=/data \
    DUOLANE_HOST=0.0.0.0 \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1
COPY deploy/healthcheck.py /usr/local/lib/duolane-healthcheck.py
EXPOSE 8000 8001
HEALTHCHECK --start-period=10m CMD ["python3", "-I", "-S", "/usr/local/lib/duolane-healthcheck.py"]
# tini reaps what a killed compiler leaves behind.
ENTRYPOINT ["tini", "--", "duolane"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /opt/duolane /opt/duolane
# NVIDIA's container runtime mounts the driver's OpenCL library, but does not register it.
RUN mkdir -p /etc/OpenCL/vendors && echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM runtime AS cpu
COPY --from=build-cpu /opt/duolane /opt/duolane
USER 10001:10001
