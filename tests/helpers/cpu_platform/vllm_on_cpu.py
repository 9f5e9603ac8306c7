"""With this folder on the path, vLLM's CUDA wheel runs its GPU model runner on a CPU, in Triton's interpreter."""


def name_platform():
    from interpreting import use_the_interpreter

    use_the_interpreter()
    return "vllm_cpu_platform.Platform"
