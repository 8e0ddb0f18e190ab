# docker build --build-arg VARIANT=cpu -t jkv:cpu .     VARIANT is cpu, tpu or cuda.
ARG VARIANT=cpu

FROM python:3.12-slim AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY configs/models configs/models
COPY pallas_kernels pallas_kernels
COPY jkv jkv
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:3.12-slim AS cpu
# The CPU kernels are compiled at the first start, for the processor at hand.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
ENV EXTRA=""

# Naming the platform makes a device that fails to start an error. JAX would otherwise fall back to the CPU.
FROM python:3.12-slim AS tpu
ENV EXTRA="[tpu]" JAX_PLATFORMS=tpu,cpu

# CUDA comes in Python wheels, and the container runtime mounts the driver.
FROM python:3.12-slim AS cuda
ENV EXTRA="[cuda]" JAX_PLATFORMS=cuda,cpu NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM ${VARIANT}
# More to install, such as gcsfs for models at gs:// URLs.
ARG PACKAGES=""
# Bytecode is written now: the user below cannot, and every start would compile the imports again.
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir --compile "$(echo /wheel/*.whl)${EXTRA}" ${PACKAGES}
COPY configs/serve /etc/jkv
RUN useradd --uid 10001 --create-home jkv && install --directory --owner jkv /models /cache
USER 10001
WORKDIR /home/jkv
ENV HF_HOME=/models XDG_CACHE_HOME=/cache PYTHONUNBUFFERED=1
EXPOSE 50051 8000
ENTRYPOINT ["jkv"]
# It refuses to start without JKV_API_KEYS or another kind of authentication.
CMD ["serve", "--host", "0.0.0.0", "--http-port", "8000"]
