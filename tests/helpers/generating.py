"""Calls of `sfi_compile.generate`, and what to hold them to."""

import torch
from decoding import assert_close, sfi_options
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.backend.cuda_graphs import ReplayedGraph
from sfi_compile.decode.engine.replays import Replays

FULL = {"return_dict_in_generate": True, "output_logits": True}


def generate(model, ids, mask=None, new=10, options=None, **settings):
    return sfi_compile.generate(model, ids, mask, new, sfi_options(**options or {}), **FULL, **settings)


def assert_as_transformers(model, ids, mask=None, new=10, options=None, cache=None, exact=False, ours=None, **settings):
    """`ours` are settings that transformers does not get."""
    ours = generate(model, ids, mask, new, options, cache=cache, exact=exact, **ours or {}, **settings)
    theirs = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=new, **FULL, **settings)
    assert torch.equal(ours.sequences, theirs.sequences)
    # A row's logits mean nothing after its last token.
    tokens = ours.sequences[:, -len(theirs.logits) :]
    ended = torch.isin(tokens, torch.tensor(settings.get("eos_token_id", []), device=DEVICE)).cumsum(1).roll(1, 1) > 0
    ended[:, 0] = False
    if "stop_strings" in settings or "stopping_criteria" in settings:
        ended |= tokens == settings["pad_token_id"]
    assert_close(torch.stack(ours.logits, 1)[~ended], torch.stack(theirs.logits, 1)[~ended])
    return ours


def forced_logits(model, sequences, mask):
    """transformers' own along `sequences`, of which `mask` covers the prompt."""

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, sequences[:, ids.shape[1], None], 0)

    settings = {"attention_mask": mask, "max_length": sequences.shape[1], "logits_processor": [force]}
    return torch.stack(model.generate(sequences[:, : mask.shape[1]], **settings, **FULL).logits, 1)


def lora(**settings):
    import peft

    usual = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**usual | settings)


class Recorder:
    def __init__(self, fail_at=None):
        self.calls, self.fail_at = [], fail_at

    def put(self, ids):
        self.calls.append(ids.tolist())
        if len(self.calls) == self.fail_at:
            raise KeyboardInterrupt

    def end(self):
        self.calls.append("end")


SAMPLED = {"do_sample": True, "seed": 0, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}


@torch.library.custom_op("sfi_tests::read_back", mutates_args=())
def read_back(hidden: torch.Tensor, by_item: bool) -> torch.Tensor:
    hidden.sum().item() if by_item else hidden.tolist()
    return hidden.clone()


read_back.register_fake(lambda hidden, by_item: torch.empty_like(hidden))


def run_uncaptured(monkeypatch):
    """In `sfi_compile.generate` and under `torch.compile`."""
    monkeypatch.setattr(ReplayedGraph, "_repeats_last_step", lambda *_: False)
    monkeypatch.setattr(Replays, "run", lambda self, part, work: work())
