"""A Llama-style decoder in plain PyTorch that knows nothing about SFI, and gets it from `torch.compile`."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor, nn

import sfi_compile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Attention(nn.Module):
    def __init__(self, config: SimpleNamespace, max_length: int) -> None:
        super().__init__()
        width, self.head_size = config.hidden_size, config.hidden_size // config.num_attention_heads
        self.q_proj, self.o_proj = linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = (linear(width, config.num_key_value_heads * self.head_size) for _ in range(2))
        for name in ("keys", "values"):
            cache = torch.zeros(1, config.num_key_value_heads, max_length, self.head_size)
            self.register_buffer(name, cache, persistent=False)

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2) for project in projections)
        self.keys[:, :, positions] = rotate(k, angles)
        self.values[:, :, positions] = v
        attended = F.scaled_dot_product_attention(rotate(q, angles), self.keys, self.values, mask, enable_gqa=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: SimpleNamespace, max_length: int) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.input_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.self_attn = Attention(config, max_length)
        self.post_attention_layernorm = nn.RMSNorm(width, config.rms_norm_eps)
        self.gate_proj, self.up_proj, self.down_proj = linear(width, inner), linear(width, inner), linear(inner, width)

    def forward(self, x: Tensor, positions: Tensor, angles: Tensor, mask: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), positions, angles, mask)
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Decoder(nn.Module):
    def __init__(self, config: SimpleNamespace, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, max_length) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        head_size = config.hidden_size // config.num_attention_heads
        frequencies = config.rope_theta ** (-torch.arange(0, head_size, 2) / head_size)
        self.register_buffer("frequencies", frequencies, persistent=False)

    @classmethod
    def load(cls, name: str, max_length: int) -> "Decoder":
        config = SimpleNamespace(**json.loads(Path(hf_hub_download(name, "config.json")).read_text()))
        weights = load_file(hf_hub_download(name, "model.safetensors"))
        decoder = cls(config, max_length)
        decoder.load_state_dict({key.removeprefix("model.").replace("mlp.", ""): w for key, w in weights.items()})
        return decoder

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """The logits after the last of `ids`."""
        angles = positions[:, None] * self.frequencies
        mask = torch.arange(self.max_length, device=ids.device) <= positions[:, None]
        x = self.embed_tokens(ids)
        for layer in self.layers:
            x = layer(x, positions, angles, mask)
        return F.linear(self.norm(x[:, -1]), self.embed_tokens.weight)


@torch.no_grad()
def main(new_tokens: int = 48) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = Tokenizer.from_pretrained(NAME)
    question = f"{topics['with']}\nWhat is the with statement for?"
    prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    decoder = Decoder.load(NAME, max_length=len(prompt) + new_tokens).to(device)

    # The default budget is for longer texts. It would read all of this one.
    compiled = torch.compile(decoder, backend="sfi", options={"selected": 128, "recent": 128})

    positions = torch.arange(decoder.max_length, device=device)
    tokens = [decoder(torch.tensor([prompt], device=device), positions[: len(prompt)]).argmax(-1, keepdim=True)]
    with sfi_compile.report() as report:
        for position in positions[len(prompt) : -1].split(1):
            tokens.append(compiled(tokens[-1], position).argmax(-1, keepdim=True))
    print(tokenizer.decode(torch.cat(tokens, 1)[0].tolist()))
    print(report)


if __name__ == "__main__":
    main()
