import dataclasses
import functools
import pickle

import pytest
import torch

from sfi_compile import Config, PaperSelector

METHODS = {"default": "sampled", "fast": "sampled", "paper": "slow-fast", "dense": "dense"}
SHARED = {"sink": 0, "recent": 9, "selected": 9, "tolerance": 0, "max_interval": 32, "boundary_ids": [1]}
SHARED |= {"tokenizer": "a/name", "dense_layers": [0], "compiler": "eager", "strict": True}
SHARED |= {"prefill": "dense", "prefill_limit": 0.001}
PAPER_ONLY = {"min_interval": 4, "trigger": "boundary", "selector": "paper", "layout": "indexed"}


def test_every_option_is_in_one_of_the_two_lists():
    assert {"preset", *SHARED, *PAPER_ONLY} == {field.name for field in dataclasses.fields(Config)}


@pytest.mark.parametrize("preset", METHODS)
def test_only_the_preset_chooses_the_method_and_an_option_changes_only_itself(preset):
    plain = Config(preset=preset)
    for name, value in (SHARED | (PAPER_ONLY if preset == "paper" else {})).items():
        config = Config(preset=preset, **{name: value})
        assert config.method == plain.method == METHODS[preset]
        assert {key for key in vars(config) if vars(config)[key] != vars(plain)[key]} <= {name}
        assert dataclasses.replace(plain, **{name: value}) == config == Config(**dataclasses.asdict(config))
    assert Config(preset=preset, max_interval=1).method == "dense"


@pytest.mark.parametrize("preset", ["default", "fast", "dense"])
@pytest.mark.parametrize("name", PAPER_ONLY)
def test_the_papers_options_name_the_preset_that_they_need(preset, name):
    with pytest.raises(ValueError, match=f"{name} .* needs preset='paper', not '{preset}'"):
        Config(preset=preset, **{name: PAPER_ONLY[name]})


@pytest.mark.parametrize("old", METHODS)
@pytest.mark.parametrize("new", METHODS)
def test_a_copy_with_another_preset_is_that_preset_with_what_was_named(old, new):
    assert dataclasses.replace(Config(preset=old), preset=new) == Config(preset=new)
    named = {"selected": 77, "max_interval": 5, "sink": 1}
    assert dataclasses.replace(Config(preset=old, **named), preset=new) == Config(preset=new, **named)
    usual = Config(preset=old).selected
    assert dataclasses.replace(Config(preset=old), preset=new, selected=usual).selected == usual


def test_the_presets_budgets_and_intervals():
    assert [Config(preset=each).selected for each in ("default", "fast", "paper")] == [3072, 1536, 2048]
    assert [Config(preset=each).max_interval for each in METHODS] == [None, None, 32, 1]


def test_a_config_is_a_frozen_value():
    paper = functools.partial(Config, preset="paper")
    config = paper(boundary_ids=torch.tensor([5, 2, 5]), dense_layers=range(2), selector=PaperSelector(alpha_soft=1))
    same = paper(boundary_ids={2, 5}, dense_layers=[1, 0], selector=PaperSelector(alpha_soft=1.0))
    assert len({config, same, pickle.loads(pickle.dumps(config))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.sink = 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_intervall": 3}, "Unknown option 'max_intervall'. Did you mean 'max_interval'"),
        ({"preset": "papr"}, "Unknown preset 'papr'. Did you mean 'paper'"),
        ({"trigger": "sentence"}, "Unknown trigger 'sentence'. Did you mean 'sentence_start'"),
        ({"selector": "lookahead"}, "Unknown selector 'lookahead'"),
        ({"preset": "classic"}, "Unknown preset 'classic'"),
        *(
            ({name: 2}, "Unknown option")
            for name in ("guard", "drift_limit", "scan", "selection", "reuse", "sketch_bits")
        ),
        ({"layout": 3}, "Unknown layout 3"),
        ({"recent": 0}, "recent must be an integer of at least 1, not 0"),
        ({"selected": 10.5}, "selected must be an integer"),
        ({"sink": True}, "sink must be an integer"),
        ({"selector": PaperSelector}, r"Write PaperSelector\(\)"),
        ({"selector": type("Unhashable", (), {"__call__": id, "__hash__": None})()}, "selector must be hashable"),
        ({"dense_layers": 0}, "dense_layers must be a list of integers"),
        ({"boundary_ids": [-1]}, "Each of boundary_ids must be an integer of at least 0"),
        ({"tokenizer": 3}, "tokenizer must be"),
        ({"strict": "yes"}, "strict must be True or False"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Config(**{"preset": "paper"} | options)


def test_bad_selector_constants_are_named():
    with pytest.raises(ValueError, match="lambda_clip must be a number from 0 to 1"):
        PaperSelector(lambda_clip=2)
