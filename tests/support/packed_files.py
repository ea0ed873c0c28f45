"""Writes GPTQ, AWQ and compressed-tensors checkpoints, whose weights are known from their definition."""

from typing import NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from tests.support.checkpoints import edit_json, edit_tensors


class Scheme(NamedTuple):
    method: str = "gptq"  # Or gptq_v2, awq or compressed-tensors.
    bits: int = 4
    group_size: int = 32
    symmetric: bool = True
    reordered: bool = False

    def __str__(self):
        return "-".join(map(str, self))

    def config(self):
        method, bits, size, symmetric, reordered = self
        if method == "awq":
            return {"quant_method": "awq", "bits": bits, "group_size": size, "zero_point": True, "version": "GEMM"}
        if method.startswith("gptq"):
            sizes = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": reordered}
            return {"quant_method": "gptq", "checkpoint_format": method, **sizes}
        strategy = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
        weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, **strategy}
        return {
            "quant_method": method,
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
            "ignore": ["lm_head"],
        }


def _words(codes, bits):
    """Packs along the last axis, lowest bits first."""
    codes = torch.nn.functional.pad(codes.long(), (0, -codes.shape[1] % (32 // bits)))
    return (codes.reshape(len(codes), -1, 32 // bits) << torch.arange(0, 32, bits)).sum(-1)


def pack_matrix(weights, scheme):
    """Rounds [outputs, inputs] to the nearest codes. Returns the tensors to store, and the weights that they mean."""
    method, bits, size, symmetric, reordered = scheme
    inputs, top = weights.shape[1], 2**bits - 1
    groups = torch.arange(inputs) // (inputs if size == -1 else size)
    if reordered:  # As in a real file, matrices that share their inputs have one order; here, all of one shape do.
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    members = [weights[:, groups == group] for group in range(int(groups.max()) + 1)]
    low = torch.stack([it.amin(1) for it in members], 1).clamp(max=0)
    high = torch.stack([it.amax(1) for it in members], 1).clamp(min=1e-3)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    codes = ((weights / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    if method == "awq":
        evens_first = torch.arange(len(codes)).reshape(-1, 4, 2).transpose(1, 2).flatten()
        words = {"qweight": _words(codes[evens_first].T, 4), "qzeros": _words(zeros[evens_first].T, 4)}
    elif method.startswith("gptq"):
        ones = _words(torch.ones(1, 32 // bits), bits) * (method == "gptq")
        words = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - ones, "g_idx": groups}
    else:
        words = {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(codes.shape)}
        words |= {"weight_g_idx": groups} if reordered else {}
        words |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    floats = {"weight_scale": scales} if method == "compressed-tensors" else {"scales": scales.T}
    parts = {name: it.int() for name, it in words.items()} | floats
    return {name: it.contiguous() for name, it in parts.items()}, (codes - zeros[:, groups]) * scales[:, groups]


def fit_tables_to_int8(model):
    """The embedding and the head of a quantised file take eight bits, which then change none of their values."""
    for table in (model.get_output_embeddings().weight.data, model.get_input_embeddings().weight.data):
        table.copy_((table * 256).round().clamp(-127, 127) / 256)
        table[:, 0] = 127 / 256
    for name, parameter in model.named_parameters():
        if name.endswith(("model.norm.weight", "ln_f.weight", "r.final_layer_norm.weight", "final_layernorm.weight")):
            parameter.data.fill_(1)  # Quantising moves part of it into the head.


def save_packed(folder, model, scheme, choose=None):
    """Gives the model the rounded weights. `choose` takes a module's name, and gives its own scheme or None."""
    packed = {}
    for name, module in model.named_modules():
        own = choose(name) if choose else None if name == "lm_head" else scheme
        if own and isinstance(module, torch.nn.Linear | Conv1D):
            weights = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
            packed[name], rounded = pack_matrix(weights, own)
            weights.copy_(rounded)
    model.save_pretrained(folder)
    edit_tensors(
        folder,
        lambda tensors: (
            {key: it for key, it in tensors.items() if key.removesuffix(".weight") not in packed}
            | {f"{name}.{part}": it for name, parts in packed.items() for part, it in parts.items()}
        ),
    )
    edit_json(folder / "config.json", quantization_config=scheme.config())
    return model
