FROM lmsysorg/sglang:v1.0.1

COPY . /opt/blockdraft
RUN python3 /opt/blockdraft/docker/install.py

ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache SGLANG_CACHE_DIR=/cache/sglang \
    TRITON_CACHE_DIR=/cache/triton TORCHINDUCTOR_CACHE_DIR=/cache/inductor BLOCKDRAFT_OUTPUT_ROOT=/workspace
WORKDIR /workspace
ENTRYPOINT ["/opt/blockdraft/docker/entry.sh"]
