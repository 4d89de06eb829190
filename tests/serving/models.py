"""Models whose outputs and durations are known, for `kbench pipeline` and `kbench serve`."""

import time
import types

import torch


class Doubler(torch.nn.Module):
    """A row's first number is how many seconds it takes; -1 there is an error."""

    def forward(self, rows):
        if (rows[:, 0] == -1).any():
            raise ValueError("a poisoned row")
        time.sleep(max(0, rows[:, 0].max().item() - 1))
        return rows * 2


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, rows):
        return self.function(rows)


def doubler():
    return Doubler(), torch.zeros(1, 2)


def slow(batch_size=1):
    return Calling(lambda rows: time.sleep(0.02) or rows + 1), torch.zeros(batch_size, 2)


def recurrent():
    return torch.nn.GRU(8, 8, batch_first=True), torch.ones(1, 20, 8)


def centred():
    """Each row's outputs depend on the others."""
    return Calling(lambda rows: rows - rows.mean(0)), torch.zeros(2, 2)


def scaled():
    """The rows depend on each other only where a number is above 1."""
    return Calling(lambda rows: rows / rows.abs().max().clamp(min=1)), torch.zeros(1, 2)


def highest_id():
    return Calling(lambda ids: ids * 0 + ids.max()), torch.ones(1, 2, dtype=torch.int64)


def choosy():
    return Calling(lambda rows: rows if rows.max() < 1 else 1 / 0), torch.zeros(1, 2)


def reusing():
    kept = torch.empty(0)
    return Calling(lambda rows: torch.mul(rows, 2, out=kept.resize_(rows.shape))), torch.zeros(1, 2)


def reusing_for_ids():
    kept = torch.empty(1, 2)
    return Calling(kept.copy_), torch.zeros(1, 2, dtype=torch.int64)


def opaque():
    return Calling(lambda rows: types.SimpleNamespace(rows=rows)), torch.zeros(1, 2)


def wide():
    return Calling(lambda rows: rows.expand(-1, 1 << 20)), torch.zeros(1, 1)


def failing():
    calls = iter(range(1_000_000))

    def predict(rows):
        if next(calls) == 30:
            raise ValueError("the 31st call")
        return rows

    return Calling(predict), torch.zeros(1, 2)


def save_tiny_language_model(folder):
    """A GPT-2 with random weights, over bytes. It answers each prompt differently, in about a millisecond a token."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.GPT2Tokenizer(vocab={text: n for n, text in enumerate([*alphabet, "<|endoftext|>"])})
    sizes = {"vocab_size": 257, "n_positions": 4096, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=256, eos_token_id=256, initializer_range=0.5, tie_word_embeddings=False
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def greedy_texts(name, prompts, new_tokens, model_class="AutoModelForCausalLM"):
    """What transformers itself makes of each prompt, alone."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, model_class).from_pretrained(name, dtype="float32")
    texts = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        [tokens] = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
        start = 0 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        texts.append(tokenizer.decode(tokens[start:], skip_special_tokens=True, clean_up_tokenization_spaces=False))
    return texts
