"""SFI extends the dense backend that vLLM would choose without it, on each kind of card."""

import importlib.machinery
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

pytestmark = pytest.mark.vllm
CARDS = {"A100": (8, 0), "L40S, 4090": (8, 9), "H100": (9, 0), "B200": (10, 0), "5090": (12, 0)}
LAYERS = {
    "usual": {},
    "gpt-oss": {"head_size": 64, "has_sink": True},
    "FP8": {"kv_cache_dtype": "fp8"},
    "Gemma 3 with images": {"head_size": 256, "use_mm_prefix": True},
    "float32": {"dtype": torch.float32},
    "k6v6": {"kv_cache_dtype": "k6v6"},
}


class AbsentLibraries:
    """Makes up the libraries that only run on a GPU."""

    def find_spec(self, name, *others):
        is_absent = name.startswith(("flashinfer", "vllm._C", "vllm.vllm_flash_attn._vllm"))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def choices():
    """For each card and layer, the name of vLLM's own backend and of the one that SFI extends."""
    sys.meta_path.insert(0, AbsentLibraries())
    for name in ("fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: True)
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Card(CudaPlatformBase):
        capability = None
        get_device_capability = classmethod(lambda cls, device_id=0: cls.capability)
        get_device_name = classmethod(lambda cls, device_id=0: "made up")

    platforms._current_platform, Card.capability = Card(), DeviceCapability(9, 0)
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    config, found = VllmConfig(), {}
    usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"}
    bidirectional = mock.patch("sfi_compile.integrations.vllm.private.Engine.has_bidirectional_parts", False)
    for card, capability in CARDS.items():
        Card.capability = DeviceCapability(*capability)
        selector._cached_get_attn_backend.__wrapped__.cache_clear()
        for name, layer in LAYERS.items():
            with set_current_vllm_config(config), bidirectional:
                config.attention_config.backend = None
                plain = selector.get_attn_backend(**usual | ({} if name == "k6v6" else layer))
                config.attention_config.backend = AttentionBackendEnum["SFI"]
                ours = selector.get_attn_backend(**usual | layer)
            assert ours.get_name() == "SFI" and ours.get_impl_cls().is_sfi and ours.supported_kv_cache_layouts()
            found[f"{card}: {name}"] = plain.get_name(), ours.__base__.get_name()
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the card is made up")
def test_each_card_gets_vllms_own_choice_but_codes_need_one_that_keeps_no_plan(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.1")
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    found = json.loads(result.stdout.splitlines()[-1])
    assert found.pop("B200: k6v6") == ["FLASHINFER", "FLASH_ATTN"]
    assert len(found) == 29 and all(plain == ours for plain, ours in found.values())
    expected = {"A100: usual": "FLASH_ATTN", "A100: gpt-oss": "TRITON_ATTN", "A100: FP8": "FLASHINFER"}
    expected |= {"L40S, 4090: gpt-oss": "TRITON_ATTN", "H100: gpt-oss": "FLASH_ATTN", "B200: usual": "FLASHINFER"}
    expected |= {"H100: Gemma 3 with images": "TRITON_FLASH_ATTN"}
    assert {name: found[name][1] for name in expected} == expected


if __name__ == "__main__":
    print(json.dumps(choices()))
