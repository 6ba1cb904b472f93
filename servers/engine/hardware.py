"""The device, and the dtype and batch sizes that suit it."""

from dataclasses import dataclass

import torch

_GIB = 2**30
_CPU_CACHE_GIB = 2
_GPU_CACHE_SHARE = 0.6  # of what the weights leave free; the rest is for activations


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    fast_dtype: torch.dtype
    max_step_tokens: int
    max_sequences: int  # at most max_step_tokens, so that decoding never waits
    max_in_flight: int  # advice to clients: more adds latency and little throughput
    max_bucket_cost: int

    def default_cache_bytes(self, num_models: int) -> int:
        """For each model. Call it once all weights are loaded."""
        if self.device.type == "cpu":
            return _CPU_CACHE_GIB * _GIB
        return int(torch.cuda.mem_get_info(self.device)[0] * _GPU_CACHE_SHARE / num_models)


def detect() -> Hardware:
    if torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        return Hardware(torch.device("cuda"), dtype, 4096, 512, 512, 2**22)
    # Emulated bfloat16 is several times slower than float32.
    features = torch.cpu.get_capabilities()
    has_bfloat16 = features.get("avx512_bf16") or features.get("amx_bf16")
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32
    return Hardware(torch.device("cpu"), dtype, 2048, 256, 128, 2**16)


if __name__ == "__main__":  # the GiB free on the GPU, for the launcher
    print(torch.cuda.mem_get_info()[0] // _GIB if torch.cuda.is_available() else 0)
