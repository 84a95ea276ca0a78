"""Tiny random checkpoints, and transformers as the reference for what they should say."""

import functools
import inspect
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

VOCAB_SIZE = 300
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}

transformers.logging.disable_progress_bar()


def save_tokenizer(folder, corpus="the quick brown fox jumps over the lazy dog and then hello"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def save_model(folder, family="Llama", seed=0, dtype=torch.bfloat16, shard_size="1GB", **config):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**SHAPE | config)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        # The weights are large enough that a wrong cache, bias or norm changes the tokens.
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def prompt_of(length, seed=0, vocab_size=VOCAB_SIZE):
    return random.Random(f"{length} {seed}").choices(range(3, vocab_size), k=length)


class Reference:
    def __init__(self, model):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._greedy = functools.cache(self._generate)

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def greedy(self, prompt, count):
        """Returns the next tokens. It doesn't stop at an end-of-sequence token."""
        return self._greedy(tuple(prompt), count)

    def reply(self, content, count):
        chat = [{"role": "user", "content": content}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return self.tokenizer.decode(self.greedy(prompt, count), skip_special_tokens=True)

    @torch.no_grad()
    def _generate(self, prompt, count):
        answer = []
        cache = None
        # transformers has renamed this argument, and silently ignores a name that it doesn't know.
        arguments = inspect.signature(self.model.forward).parameters
        cache_name = "cache" if "cache" in arguments else "past_key_values"
        for _ in range(count):
            ids = torch.tensor([answer[-1:] or prompt])
            output = self.model(ids, use_cache=True, logits_to_keep=1, **{cache_name: cache})
            cache = output.past_key_values
            answer.append(int(output.logits[0, -1].argmax()))
        return answer
