# From the repository's root: docker build -f deploy/cpu.Dockerfile -t symbol-zoo:cpu .
FROM python:3.14-slim-trixie

RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 libquadmath0 \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir -c /source/constraints.txt /source

RUN useradd --uid 1000 --create-home zoo && install -d -o zoo -g zoo /work
USER 1000
WORKDIR /work
CMD ["python", "-m", "train"]
