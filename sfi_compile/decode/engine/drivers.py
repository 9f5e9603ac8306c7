"""The choice of a loop's driver, which `generate` and the instruments that measure it share."""

from sfi_compile.decode.engine.loop import Driver, Loop
from sfi_compile.decode.engine.overlapped import run_overlapped
from sfi_compile.decode.engine.synchronous import run_synchronously


def driver_for(loop: Loop) -> Driver:
    return run_synchronously if loop.rules.processes else run_overlapped
