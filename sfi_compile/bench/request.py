"""What to measure. docs/reference.md explains each field as a flag; None asks for its default."""

from dataclasses import dataclass

from sfi_compile.bench.sizes import Size

GPU_SIZES = "4x64K,1x128K,16x16K,4x2K,4x8K,4x16K,4x32K,4x256+32K"
CPU_SIZES = "1x4K,1x1K"


@dataclass(frozen=True)
class Request:
    model: str | None
    only: str | None
    sizes: list[Size] | None
    new_tokens: int | None
    batch: int | None
    context: int | None
    layers: int | None
    steps: int | None
    slow_share: float | None
    text: str | None
    code: str | None
    samples: int
    acceptance: str | None
    policies: list[str] | None
    tasks: str
    servers: list[str] | None
    vllm_flags: str | None
    eight_bit: list[str] | None
    draft_weights: str | None
