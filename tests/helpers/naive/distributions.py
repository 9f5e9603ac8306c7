"""What transformers would sample from, and a test of counts against it."""

import torch
import transformers
from scipy import stats

from sfi_compile.decode.engine.sampling import Sampler, Stages
from sfi_compile.decode.settings import Settings

PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


ALL = {"repetition_penalty": 1.5, "temperature": 1.3, "top_k": 12, "top_p": 0.9, "min_p": 0.05}


def chances_in_transformers(ids, logits, settings):
    for name, processor in PROCESSORS.items():
        logits = processor(settings[name])(ids, logits) if name in settings else logits
    return logits.double().softmax(-1)


def p_value(tokens, expected):
    """Chi-squared against the expected counts, with the rare tokens pooled."""
    counts, expected = tokens.flatten().bincount(minlength=len(expected)).cpu().double(), expected.cpu()
    if counts[expected == 0].any():
        return 0
    rare = expected < 5
    counts, expected = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (counts, expected))
    return stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue


def sampler_for(ids, vocabulary, device, **settings):
    chosen = Settings(max_new_tokens=1, do_sample=True, seed=0, **settings)
    sampler = Sampler(Stages.of(chosen, vocabulary, device), len(ids), vocabulary, device)
    sampler.load(chosen, ids)
    return sampler
