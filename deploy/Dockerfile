# One image for the coordinator, the worker and the client. The build context is the folder that
# holds lockstep.tar.zst. DEVICE, cpu or cuda, must match how that archive was built.
#
#   docker build -f deploy/Dockerfile --build-arg DEVICE=cuda -t lockstep:0.2.0-cuda bazel-bin/
ARG BASE=debian:12-slim
ARG DEVICE=cpu

FROM ${BASE} AS cpu
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates openssl zstd \
 && rm -rf /var/lib/apt/lists/*

# The archive contains CUDA's libraries, and the container runtime supplies the driver.
FROM cpu AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${DEVICE}
ARG DEVICE
RUN --mount=type=bind,source=lockstep.tar.zst,target=/mnt/lockstep.tar.zst \
    tar --extract --no-same-owner --file /mnt/lockstep.tar.zst --directory /opt \
 && if [ -e /opt/lockstep/lib/libtorch_cuda.so ]; then built=cuda; else built=cpu; fi \
 && if [ "$built" != "$DEVICE" ]; then \
      echo "DEVICE is $DEVICE, but the archive is for $built" >&2; exit 1; \
    fi
# A new volume that is mounted at one of these folders inherits the folder's owner.
RUN groupadd --gid 10001 lockstep \
 && useradd --uid 10001 --gid 10001 --home-dir /var/lib/lockstep lockstep \
 && install -d -o lockstep -g lockstep /var/lib/lockstep /etc/lockstep
ENV PATH=/opt/lockstep/bin:$PATH
# The user is given by number, so that Kubernetes can verify that it is not root.
USER 10001:10001
WORKDIR /var/lib/lockstep
EXPOSE 7411 7412
CMD ["lockstep", "--help"]
