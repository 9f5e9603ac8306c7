import dataclasses
import pickle

import pytest
import torch

from sfi_compile import Config, LookaheadSelector, PaperSelector


def method_of(config):
    return config.trigger, config.selector, config.guard, config.layout


def test_presets_and_overrides():
    assert method_of(Config()) == ("sentence_start", "lookahead", "drift", "indexed")
    assert method_of(Config(preset="paper")) == ("boundary", "paper", None, "packed")
    assert method_of(Config(preset="paper", guard=0.5, layout="indexed")) == ("boundary", "paper", 0.5, "indexed")
    assert Config(guard=None).guard is None
    for config in (Config(preset="classic"), Config(preset="paper")):
        assert (config.sink, config.recent, config.selected) == (4, 256, 2048)
        assert config.min_interval == 4


def test_a_sample_has_a_budget_of_its_own_and_top_k_keeps_the_classic_one():
    assert (Config().selected, Config(sketch_bits=4).selected, Config(preset="fast").selected) == (3072, 3072, 1536)
    for options in ({"selector": "paper"}, {"layout": "packed"}, {"guard": 0.3}, {"selection": "top_k"}):
        assert Config(**options).selected == 2048 and Config(**options, selected=3072).selected == 3072


SAMPLED, CLASSIC = ("sketch", "sample", False), ("keys", "top_k", True)


def choices_of(config):
    return config.scan, config.selection, config.reuse


@pytest.mark.parametrize(
    ("options", "choices"),
    [
        *(({"preset": preset}, SAMPLED) for preset in ("default", "fast")),
        *(({"preset": preset}, CLASSIC) for preset in ("classic", "paper")),
        ({"selected": 9, "recent": 9, "sink": 0, "layout": "indexed", "dense_layers": [0], "sketch_bits": 4}, SAMPLED),
        *(({"selector": each}, CLASSIC) for each in ("paper", LookaheadSelector(decay=1), len)),
        *(
            ({name: value}, CLASSIC)
            for name, value in {"layout": "packed", "guard": 0.3, "trigger": "interval"}.items()
        ),
        *(({name: 8}, CLASSIC) for name in ("max_interval", "min_interval", "drift_limit")),
        ({"guard": None}, CLASSIC),
        ({"scan": "keys"}, ("keys", "sample", True)),
        ({"selection": "top_k"}, ("sketch", "top_k", False)),
        ({"reuse": True, "drift_limit": 0.02}, ("sketch", "sample", True)),
        ({"sketch_bits": 4, "max_interval": 4}, ("sketch", "sample", True)),
    ],
    ids=str,
)
def test_options_choose_the_method_alike_in_a_new_config_and_in_a_copy(options, choices):
    config = Config(**options)
    assert choices_of(config) == choices
    assert dataclasses.replace(config) == Config(**vars(config)) == config
    assert choices_of(dataclasses.replace(config, selected=5, max_interval=1 if config.reuse else 64)) == choices
    if options.keys().isdisjoint({"preset", "sketch_bits", "scan", "reuse"}):
        assert choices_of(dataclasses.replace(Config(), **options)) == choices


def test_naming_a_released_option_at_its_usual_value_still_gets_the_classic_method():
    assert choices_of(Config(selector="lookahead")) == choices_of(Config(guard="drift")) == CLASSIC


def test_only_the_drift_guard_lengthens_the_default_interval():
    options = ({}, {"guard": 0.5}, {"guard": None}, {"preset": "paper"}, {"max_interval": 7})
    assert [Config(**each).max_interval for each in options] == [64, 32, 32, 32, 7]


def test_a_config_is_a_frozen_value():
    config = Config(boundary_ids=torch.tensor([5, 2, 5]), dense_layers=range(2), selector=PaperSelector(alpha_soft=1))
    same = Config(boundary_ids={2, 5}, dense_layers=[1, 0], selector=PaperSelector(alpha_soft=1.0))
    assert len({config, same, pickle.loads(pickle.dumps(config))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.sink = 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_intervall": 3}, "Unknown option 'max_intervall'. Did you mean 'max_interval'"),
        ({"preset": "papr"}, "Unknown preset 'papr'. Did you mean 'paper'"),
        ({"trigger": "sentence"}, "Unknown trigger 'sentence'. Did you mean 'sentence_start'"),
        ({"selector": "look-ahead"}, "Unknown selector 'look-ahead'. Did you mean 'lookahead'"),
        ({"layout": None}, "Unknown layout None"),
        ({"recent": 0}, "recent must be an integer of at least 1, not 0"),
        ({"selected": 10.5}, "selected must be an integer"),
        ({"sink": True}, "sink must be an integer"),
        ({"guard": 2}, "guard must be a number from 0 to 1, not 2"),
        ({"guard": float("nan")}, "guard must be a number"),
        ({"guard": False}, "guard must be a number"),
        ({"guard": "drfit"}, "Unknown guard 'drfit'. Did you mean 'drift'"),
        ({"drift_limit": -1}, "drift_limit must be a number of at least 0"),
        ({"selector": PaperSelector}, r"Write PaperSelector\(\)"),
        ({"selector": type("Unhashable", (), {"__call__": id, "__hash__": None})()}, "selector must be hashable"),
        ({"dense_layers": 0}, "dense_layers must be a list of integers"),
        ({"boundary_ids": [-1]}, "Each of boundary_ids must be an integer of at least 0"),
        ({"tokenizer": 3}, "tokenizer must be"),
        ({"scan": "skech"}, "Did you mean 'sketch'"),
        ({"sketch_bits": 3}, "sketch_bits must be 2 or 4"),
        ({"reuse": "no"}, "reuse must be True or False"),
        ({"scan": "keys", "sketch_bits": 4}, "sketch_bits needs scan='sketch'"),
        ({"scan": "keys", "reuse": False}, "pass max_interval=1"),
        ({"reuse": False, "guard": "drift"}, "guard says when .* needs reuse=True"),
        ({"scan": "sketch", "selector": "paper"}, "selector other than look-ahead needs scan='keys'"),
        ({"selection": "sample", "guard": 0.3}, "far guard needs scan='keys' and selection='top_k'"),
        ({"preset": "paper", "selection": "sample", "selector": "lookahead"}, "packed layout needs"),
        ({"strict": "yes"}, "strict must be True or False"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Config(**options)


def test_bad_selector_constants_are_named():
    with pytest.raises(ValueError, match="lambda_clip must be a number from 0 to 1"):
        PaperSelector(lambda_clip=2)
    with pytest.raises(ValueError, match="decay must be a number of at least 0"):
        LookaheadSelector(decay=-1)
