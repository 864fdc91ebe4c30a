import torch
from sglang.srt.platforms import cpu, device_mixin, interface

BACKEND = "torch_native"


def block_slots(*, req_pool_indices, req_to_token, start_offset, draft_token_num, **unused):
    tables = req_to_token[req_pool_indices]
    return tables.gather(1, start_offset.long()[:, None] + torch.arange(draft_token_num)).long().flatten()


class PlainCpu(cpu.CpuSRTPlatform):
    _enum = device_mixin.PlatformEnum.OOT
    capabilities = interface.PlatformCapabilities()

    def get_default_attention_backend(self):
        return BACKEND

    def get_default_speculative_draft_attention_backend(self, algorithm):
        return BACKEND

    def supports_speculative_algorithm(self, algorithm):
        return algorithm is not None

    def supports_speculative_draft_attention_backend(self, algorithm, backend):
        return backend == BACKEND

    def get_speculative_cache_locs_fn(self):
        return block_slots
