"""The device, and the dtype and batch sizes that suit it."""

from dataclasses import dataclass

import torch

_GIB = 2**30
_CPU_CACHE_GIB = 2
_MAX_LANES = 4  # each holds Python's global lock for a tenth of its time
_GPU_CACHE_SHARE = 0.6  # of what the weights leave free; the rest is for activations
_OUT_OF_MEMORY_SIGNS = ("can't allocate memory", "out of memory", "ALLOC_FAILED", "bad_alloc")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    fast_dtype: torch.dtype
    packed_dtypes: tuple[torch.dtype, ...]  # those that oneDNN multiplies faster than torch does
    max_step_tokens: int
    max_sequences: int  # at most max_step_tokens, so that decoding never waits
    max_bucket_cost: int
    num_lanes: int = 1


def default_cache_bytes(device: torch.device, num_models: int) -> int:
    """For each model. Call it once all weights are loaded."""
    if device.type != "cuda":
        return _CPU_CACHE_GIB * _GIB
    return int(torch.cuda.mem_get_info(device)[0] * _GPU_CACHE_SHARE / num_models)


def is_out_of_memory(error: Exception) -> bool:
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS)


def detect() -> Hardware:
    if torch.cuda.is_available():
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        return Hardware(torch.device("cuda"), dtype, (), 4096, 512, 2**22)
    features = torch.cpu.get_capabilities()
    # Emulated bfloat16 is several times slower than float32.
    has_bfloat16 = features.get("avx512_bf16") or features.get("amx_bf16")
    dtypes = (torch.bfloat16, torch.float32) if has_bfloat16 else (torch.float32,)
    can_pack = features.get("avx2") and torch.backends.mkldnn.is_available()
    num_lanes = torch.get_num_threads() if torch.get_num_threads() <= _MAX_LANES else 1
    packed = dtypes if can_pack else ()
    if packed and not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # as ONEDNN_MAX_CPU_ISA sets
        packed = (torch.float32,)
    return Hardware(torch.device("cpu"), dtypes[0], packed, 2048, 512, 2**16, num_lanes)


if __name__ == "__main__":  # the GiB free on the GPU, for the launcher
    print(torch.cuda.mem_get_info()[0] // _GIB if torch.cuda.is_available() else 0)
