"""Refuses what a device could never hold. On a CPU, trying can end the process instead of failing."""

import psutil
import torch


def check_memory(what: str, size: int, device: torch.device) -> None:
    """Raises if the device has fewer than `size` bytes in all."""
    if size > (total := total_memory(device)):
        raise ValueError(f"{what} would take {size >> 20:,} MiB, but {device} has {total >> 20:,} MiB in all.")


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total + psutil.swap_memory().total
