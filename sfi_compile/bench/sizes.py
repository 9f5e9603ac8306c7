"""The sizes that the sweep visits."""

import re
from dataclasses import dataclass

_WINDOWS = 4
_PATTERN = re.compile(r"([1-9]\d*)x([1-9]\d*K?)(?:\+([1-9]\d*K?))?", re.IGNORECASE)


@dataclass(frozen=True)
class Size:
    batch: int
    context: int
    new_tokens: int = 0  # of a long generation; with none, the row is about one point

    @property
    def starts(self) -> list[int]:
        """Where steps are timed. A long generation is sampled in the middle of each of its equal parts."""
        if not self.new_tokens:
            return [self.context]
        return [self.context + self.new_tokens * (2 * part + 1) // (2 * _WINDOWS) for part in range(_WINDOWS)]

    def length(self, steps: int) -> int:
        return max(self.starts[-1] + steps, self.context + self.new_tokens)

    def __str__(self) -> str:
        return f"{self.batch} × {short(self.context)}" + (f" + {short(self.new_tokens)}" if self.new_tokens else "")


def short(count: int) -> str:
    return f"{count // 1024}K" if count % 1024 == 0 else str(count)


def parse_sizes(text: str) -> list[Size]:
    sizes = []
    for part in text.split(","):
        if not (match := _PATTERN.fullmatch(part.strip())):
            raise ValueError(f"must be like 4x64K or 4x256+32K, not {part!r}")
        numbers = [each.upper() for each in match.groups() if each]
        sizes.append(Size(*(int(each.rstrip("K")) * (1024 if "K" in each else 1) for each in numbers)))
    return sizes
