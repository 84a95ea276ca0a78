"""Writes a random checkpoint, whose weights are drawn on the device."""

import shutil
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu_host.measurement import Measurement

WEIGHT_STD = 0.02


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    """Every token has a text, so that the gateway detokenizes as it would for a real model."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    texts = alphabet + [f"t{token_id}" for token_id in range(len(alphabet), vocab_size)]
    tokenizer = Tokenizer(models.BPE({text: index for index, text in enumerate(texts)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


@torch.no_grad()
def main() -> None:
    measurement = Measurement.from_arguments()
    measurement.need_device()
    shutil.rmtree(measurement.checkpoint, ignore_errors=True)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**measurement.shape.config())
    with torch.device(measurement.workload.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=WEIGHT_STD)
    # With small embeddings, all tokens would soon look alike, and would choose the same experts.
    model.get_input_embeddings().weight.normal_()
    model.save_pretrained(measurement.checkpoint, max_shard_size="4GB")
    save_tokenizer(measurement.checkpoint, config.vocab_size)
    measurement.record(f"{measurement.model}, parameters", model.num_parameters())


if __name__ == "__main__":
    main()
