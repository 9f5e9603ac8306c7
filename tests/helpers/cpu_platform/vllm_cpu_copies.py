"""The copies of vLLM's CPU offloading, for a cache that is itself on the CPU."""

import ctypes

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class Stream(CopyStream):
    def submit(self, batch, num_ops):
        for source, target, size in zip(*(each[:num_ops].tolist() for each in batch.payload), strict=True):
            ctypes.memmove(target, source, size)

    def done(self):
        return True

    def _nothing(self, *others):
        pass

    wait_for_compute = make_compute_wait = wait_for = abort = synchronize = elapsed_seconds = _nothing


class Copies(CopyEngine):
    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        arrays = [np.empty(num_ops, dtype=dtype) for dtype in (np.uint64, np.uint64, np.int64)]
        return CopyBatch(*arrays, payload=arrays)


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, **settings):
        return Copies()


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Runtime")
