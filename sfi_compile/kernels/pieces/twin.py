from sfi_compile.kernels.step import Shape, Step


def deal(step: Step, shape: Shape) -> None:
    """The other twins visit rows one by one, and need no pieces."""
