# From the repository's root: docker build -f deploy/torch.Dockerfile -t symbol-zoo:torch .
# The PyTorch engine, for cards from Turing on and driver 580 or later. Run it with --shm-size=1g.
FROM python:3.14-slim-trixie

# compile=true needs g++.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libgomp1 libquadmath0 \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt '/source[torch]'
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton would write below the home folder, which a pod may mount read-only.
ENV TRITON_CACHE_DIR=/tmp/triton

RUN useradd --uid 1000 --create-home zoo && install -d -o zoo -g zoo /work
USER 1000
WORKDIR /work
CMD ["python", "-m", "train", "gpus=1"]
