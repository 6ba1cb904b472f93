"""The nodes per second that this machine would reach if a model were only its matrix products."""

import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import loomwork
from loomwork.servers.engine.hardware import detect
from loomwork.servers.engine.linear import Linear

_ROWS = 2048
_SECONDS = 2


def matmul_flops(model: str) -> float:
    """Of the model's widest layer, in bfloat16, on all cores, with nothing in between."""
    config = AutoConfig.from_pretrained(model)
    weight = torch.randn(config.intermediate_size, config.hidden_size).bfloat16()
    layer, inputs = (
        Linear(weight, None, detect()),
        torch.randn(_ROWS, config.hidden_size).bfloat16(),
    )
    layer(inputs)
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < _SECONDS:
        layer(inputs)
        count += 1
    return 2 * _ROWS * weight.numel() * count / seconds


def flops_per_node(job: loomwork.Job, prefill_tokens: float) -> float:
    """The linear layers alone. A step's last token is never computed."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.generator.model))
    body = sum(weight.numel() for weight in network.model.layers.parameters())
    step_tokens = job.generator.step_tokens
    num_readouts = step_tokens + len(job.scorer[0].questions)
    head = network.lm_head.weight.numel()
    return 2 * (body * (prefill_tokens + step_tokens - 1) + head * num_readouts)
