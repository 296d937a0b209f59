FROM python:3.11-slim-bookworm

RUN apt-get update && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*

# The folders that become volumes belong to the account that the services run as.
RUN useradd --create-home --uid 1000 mlsched \
    && install -d -o mlsched -g mlsched /var/lib/mlsched /outputs

# torch first: it is by far the largest layer, and it changes least.
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt torch scikit-learn

COPY pyproject.toml README.md LICENSE /src/
COPY mlsched /src/mlsched
COPY beat /src/beat
COPY workers /src/workers
COPY examples /src/examples
RUN pip install --no-cache-dir -c /src/constraints.txt '/src[all]'

USER 1000:1000
WORKDIR /var/lib/mlsched
ENV MLSCHED_HOME=/var/lib/mlsched
CMD ["mlsched", "--help"]
