"""The ways to put a transformers model on the backend."""

import torch
import transformers

GREEDY = {"max_new_tokens": 13, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def compile_config(**keywords):
    config = transformers.CompileConfig(**keywords)
    config._compile_all_devices = True
    return config


def wrapper(model, options):
    return torch.compile(model, backend="sfi", options=options).generate


def in_place(model, options):
    model.compile(backend="sfi", options=options)
    return model.generate


def compiled_forward(model, options):
    model.forward = torch.compile(model.forward, backend="sfi", options=options)
    return model.generate
