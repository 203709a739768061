# From the repository's root: docker build -f deploy/gpu.Dockerfile -t symbol-zoo:gpu .
# CUDA comes as wheels, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 libquadmath0 \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
# MXNet's CUDA build needs NumPy 1, which ends with Python 3.12 and is not the pinned one.
RUN pip install --no-cache-dir '/source[cu112]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

RUN useradd --uid 1000 --create-home zoo && install -d -o zoo -g zoo /work
USER 1000
WORKDIR /work
CMD ["python", "-m", "train", "gpus=1"]
