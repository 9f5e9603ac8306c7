"""The checked arguments of one call of `generate`."""

from dataclasses import dataclass

from sfi_compile.config import Config
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.monitor import Monitor
from sfi_compile.decode.settings import Settings
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.hf_generate.rules import Rules


@dataclass(frozen=True)
class Request:
    decoder: Decoder
    cache: Cache
    config: Config
    settings: Settings
    rules: Rules
    monitor: Monitor
