FROM lmsysorg/sglang:v1.0.1

COPY . /opt/blockdraft
# The image's own SGLang, torch, transformers and kernels stay as they are, so constraints.txt is not used here.
RUN python3 -m pip list --format=freeze | grep -iE '^(sglang|torch|triton|transformers|tokenizers|xgrammar)==' >/tmp/keep.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/keep.txt /opt/blockdraft

ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache SGLANG_CACHE_DIR=/cache/sglang \
    TRITON_CACHE_DIR=/cache/triton TORCHINDUCTOR_CACHE_DIR=/cache/inductor BLOCKDRAFT_OUTPUT_ROOT=/workspace
WORKDIR /workspace
ENTRYPOINT ["/opt/blockdraft/docker/entry.sh"]
