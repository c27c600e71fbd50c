# One image for V100 and A100. These wheels carry their own CUDA 12.8 and include sm_70, which
# PyPI's later ones do not, so the host needs only the NVIDIA driver and container toolkit.
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir torch==2.9.1 torchaudio==2.9.1

COPY pyproject.toml README.md LICENSE /opt/w2v/
COPY configs /opt/w2v/configs
COPY w2v /opt/w2v/w2v
RUN pip install --no-cache-dir "/opt/w2v[h5,onnx]" torch==2.9.1 torchaudio==2.9.1

# With --user there is no home folder, so caches go beside the runs.
WORKDIR /workspace
ENV W2V_CACHE=/workspace/.cache/w2v MPLCONFIGDIR=/tmp/matplotlib
ENTRYPOINT ["w2v"]
