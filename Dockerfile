FROM python:3.11-slim-bookworm

# torch.compile needs a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends redis-server g++ \
    && rm -rf /var/lib/apt/lists/*

# The folders that become volumes belong to the account that the services run as.
RUN useradd --create-home --uid 1000 mlsched \
    && install -d -o mlsched -g mlsched /var/lib/mlsched /outputs

# torch first: it is by far the largest layer, and it changes least. PyPI's build needs NVIDIA's
# driver 580 or later. For an older one, TORCH_INDEX names PyTorch's index for another CUDA.
ARG TORCH_INDEX
COPY constraints.txt /src/
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} \
        "$(grep ^torch== /src/constraints.txt)" \
    && pip install --no-cache-dir -c /src/constraints.txt scikit-learn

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
