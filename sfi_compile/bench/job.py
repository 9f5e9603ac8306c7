"""A run of the benchmark: its flags, its model and its sizes."""

import re
from argparse import Namespace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.bench.shapes import SHAPES, made_up_ids, shapes_config
from sfi_compile.evaluation.inputs import texts
from sfi_compile.evaluation.inputs.plan import Plan
from sfi_compile.instruments import budget_of, check_memory
from sfi_compile.models.config import attention_shape, layer_count, position_limit, will_slide
from sfi_compile.models.loading import load_config, load_model, random_model, tokenizer_for

_SIZE = re.compile(r"([1-9]\d*)X([1-9]\d*K?)(?:\+([1-9]\d*K?))?")
_LEAST_NEW_TOKENS = 16


class Size(NamedTuple):
    batch: int
    context: int
    new_tokens: int = 0  # of a long generation, which only servers are timed on

    def __str__(self) -> str:
        return f"{self.batch} × {short(self.context)}" + (f" + {short(self.new_tokens)}" if self.new_tokens else "")


def short(count: int) -> str:
    return f"{count // 1024}K" if count % 1024 == 0 else str(count)


def parse_size(text: str) -> Size:
    if not (match := _SIZE.fullmatch(text.strip().upper())):
        raise ValueError(f"--sizes must be like 4x64K or 4x256+32K, not {text!r}.")
    return Size(*(int(each.rstrip("K")) * (1024 if "K" in each else 1) for each in match.groups() if each))


def text_rows(ids: list[int], batch: int, length: int) -> Tensor:
    """Rows that start evenly spread over the text, which repeats if it is short."""
    places = torch.arange(batch)[:, None] * (len(ids) // batch) + torch.arange(length)
    return torch.tensor(ids)[places % len(ids)]


class Job:
    """What every part is given. `options` are those of SFI's that the user named."""

    def __init__(self, flags: Namespace, options: dict[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        self.flags = flags
        self.device = device
        self.dtype = dtype
        self.on_gpu = device.type == "cuda"
        self.steps: int = flags.steps or (256 if self.on_gpu else 32)
        text = texts.read_text(flags.text) if flags.text else texts.python_reference()
        self.name: str = flags.model or ("qwen3-4b" if self.on_gpu else "smollm2-135m")
        self.is_random = self.name in SHAPES
        self.model_config = config = shapes_config(self.name) if self.is_random else load_config(self.name)
        if flags.layers:
            if flags.layers > config.num_hidden_layers:
                raise ValueError(f"--layers is {flags.layers}, but {self.name} has {config.num_hidden_layers}.")
            config.num_hidden_layers = flags.layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[: flags.layers]
        if self.is_random:
            self.load_model = partial(random_model, config, device, dtype)
            self.options: dict[str, Any] = options | {"boundary_ids": [0]}
            self.ids = made_up_ids(text, config.vocab_size)
        else:
            self.load_model = partial(load_model, self.name, config, device, dtype)
            self.options = options | {"tokenizer": tokenizer_for(self.name)}
            self.ids = self.options["tokenizer"](text, verbose=False).input_ids
        self.config = Config(**self.options)

    def sizes(self, on_gpu: str, on_cpu: str) -> list[Size]:
        """The sizes that the flags ask for, or else these."""
        flags = self.flags
        sizes = [parse_size(each) for each in (flags.sizes or (on_gpu if self.on_gpu else on_cpu)).split(",")]
        if flags.only != "serving" and any(size.new_tokens for size in sizes):
            raise ValueError("Only for serving does --sizes take a +. Use --steps, or --new-tokens for exact mode.")
        if not flags.sizes and (flags.batch or flags.context):
            return [Size(flags.batch or sizes[0].batch, flags.context or sizes[0].context)]
        return sizes

    def new_tokens(self, default: int, part: str) -> int:
        """The length of a reply that the flags ask for, or else that."""
        if (count := self.flags.new_tokens or default) < _LEAST_NEW_TOKENS:
            raise ValueError(f"--new-tokens must be at least {_LEAST_NEW_TOKENS} for {part}, not {count}.")
        return count

    def check_size(self, batch: int, length: int, layers: int = 0) -> None:
        """Raises unless the model has the positions, and the device the memory for `layers`, or the model's own."""
        config = self.model_config
        if not self.is_random and not layers and (limit := position_limit(config)) and length > limit:
            problem = f"The run needs {length} positions, but the model allows at most {limit}"
            raise ValueError(f"{problem}. Lower --context or --sizes.")
        _, heads, head_size = attention_shape(config)
        width = getattr(config, "kv_lora_rank", None) or 2 * heads * head_size
        layers = layers or sum(not will_slide(config, layer) for layer in range(layer_count(config)))
        size = layers * batch * length * width * self.dtype.itemsize
        check_memory(f"A cache of {batch:,} × {length:,} positions", size, self.device)

    def plan(self, configs: list[Config], **changes: Any) -> Plan:
        """A checkpoint's trials of `sfi eval`, with those `changes` to the flags."""
        flags = Namespace(**vars(self.flags) | changes, seed=0, reasoning_tokens=None)
        if (budget := min(map(budget_of, configs))) >= flags.context:
            raise ValueError(
                f"A budget of {budget} positions covers the context of {flags.context}, so SFI would equal dense. "
                "Pass a smaller --selected or a longer --context."
            )
        return Plan(flags, self.model_config, self.config.tokenizer, configs)
