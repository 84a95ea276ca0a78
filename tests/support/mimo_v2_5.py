"""A tiny MiMo-V2.5 as it is published: in FP8, with Q, K and V fused in chunks."""

import torch
from safetensors.torch import load_file, save_file

from tests.support import families, quantise
from tests.support.loaded import edit_config

NUM_CHUNKS = 2
"""This is the number of KV heads in a full layer. A window layer has twice as many."""
NUM_HEADS = 8
"""A full layer's chunk then has 272 rows, so it ends within a block, and a block has K and V."""


def _publish(config):
    families.publish_mimo_keys(config)
    config["architectures"] = ["MiMoV2ForCausalLM"]
    config["model_type"] = "mimo_v2"
    config["attention_projection_layout"] = "fused_qkv"
    config["rope_scaling"] = {"rope_type": "default", "type": "default"}
    config["quantization_config"] = quantise.FORMATS["fp8-blocks"].quantization_config


def _fuse(projections):
    """Returns the fused layer's tensors, and the exact chunks that they stand for."""
    by_chunk = zip(*(x.float().chunk(NUM_CHUNKS) for x in projections), strict=True)
    stored, exact = zip(
        *(quantise.fp8(torch.cat(rows), quantise.BLOCK, "weight_scale_inv") for rows in by_chunk),
        strict=True,
    )
    return {key: torch.cat([chunk[key] for chunk in stored]) for key in stored[0]}, exact


def split_by_chunk(chunks, sizes):
    parts = [chunk.split([size // NUM_CHUNKS for size in sizes]) for chunk in chunks]
    return [torch.cat(projection) for projection in zip(*parts, strict=True)]


def split_three_ways(chunks, sizes):
    return torch.cat(chunks).split(sizes)


def save(folder, split=split_by_chunk, predictable=False):
    """Returns the published checkpoint, and one in floats whose Q, K and V `split` has parted."""
    source = families.save(folder / "source", "mimo", predictable, num_attention_heads=NUM_HEADS)
    others, unfused = quantise.save(source, folder, "fp8-blocks")
    stored = load_file(others / "model.safetensors")
    exact = load_file(unfused / "model.safetensors")
    for attention in [name.removesuffix(".q_proj.weight") for name in exact if "q_proj" in name]:
        names = [f"{attention}.{x}_proj.weight" for x in "qkv"]
        projections = [exact[name] for name in names]
        fused, chunks = _fuse(projections)
        for name, weight in zip(names, split(chunks, list(map(len, projections))), strict=True):
            exact[name] = weight.clone()
            del stored[name], stored[f"{name}_scale_inv"]
        stored |= {f"{attention}.qkv_proj.{key}": x for key, x in fused.items()}
    published = edit_config(source, folder / "published", _publish)
    save_file(stored, published / "model.safetensors", {"format": "pt"})
    save_file(exact, unfused / "model.safetensors", {"format": "pt"})
    return published, unfused
