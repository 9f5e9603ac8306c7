"""Puts a naive reading of the method into any transformers model, in place of the softmax of its decode steps."""

import contextlib
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def naive_weights(model, tokens, dense_layers, naive):
    """For one generation, whose steps feed `tokens`. `dense_layers` names the attention modules to leave alone."""
    mode = _NaiveSoftmax(model, tokens, naive)
    with contextlib.ExitStack() as stack:
        stack.enter_context(model.register_forward_pre_hook(lambda *_: mode.begin_call()))
        for layer in map(model.get_submodule, dense_layers):
            stack.enter_context(layer.register_forward_pre_hook(lambda *_: setattr(mode, "is_dense", True)))
            stack.enter_context(layer.register_forward_hook(lambda *_: setattr(mode, "is_dense", False)))
        with mode:
            yield mode.naive


class _NaiveSoftmax(TorchFunctionMode):
    def __init__(self, model, tokens, naive):
        config = model.config
        self.naive, self.tokens, self.step, self.is_dense = naive, tokens, -2, False
        self.kv_heads = 1 if getattr(config, "multi_query", False) else getattr(config, "num_key_value_heads", None)
        self.has_sink = any(name.endswith(".sinks") for name, _ in model.named_parameters())

    def begin_call(self):
        self.step, self.layer = self.step + 1, 0
        if self.step >= 0:
            self.naive.fed.append(self.tokens[:, self.step])

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.step >= 0 and not self.is_dense:
            if function is F.scaled_dot_product_attention:
                return self.attend(*args, **kwargs or {})
            if function in (F.softmax, torch.softmax, torch.Tensor.softmax) and args[0].dim() > 2:
                return self.softmax(args[0])
        return function(*args, **kwargs or {})

    def attend(self, query, key, value, attn_mask=None, dropout_p=0, is_causal=False, scale=None, enable_gqa=False):
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = query @ key.mT * (scale or query.shape[3] ** -0.5)
        if attn_mask is not None:
            scores = scores + (attn_mask if attn_mask.is_floating_point() else attn_mask.float().log())
        return self.softmax(scores) @ value

    def softmax(self, scores):
        """The scores pose as a bias, and V is the identity, so the output is the weights.

        The keys are made up, so the paper's Selector must give their norms no weight.
        """
        bias = scores.reshape(len(self.tokens), -1, 1, scores.shape[-1])
        bias, sinks = (
            (bias[..., :-1] - bias[..., -1:], bias.new_zeros(bias.shape[1])) if self.has_sink else (bias, None)
        )
        rows, heads, _, length = bias.shape
        keys = bias.new_ones(rows, self.kv_heads or heads, length, 1)
        values = torch.eye(length, device=bias.device).expand(*keys.shape[:3], length)
        layer, self.layer = SimpleNamespace(layer_idx=self.layer), self.layer + 1
        query = bias.new_zeros(rows, heads, 1, 1)
        weights, _ = self.naive.attend(layer, query, keys, values, bias > -1e4, s_aux=sinks, bias=bias)
        return F.pad(weights, (0, int(self.has_sink))).reshape(scores.shape)
