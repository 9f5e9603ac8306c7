"""The JSON that the release at commit f48bb0a wrote is still read, and today's still has all that it had."""

import json

import pytest
from programs import COMMANDS, FIXTURES, run_command


def stored(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def layout_of(value, path=""):
    """Each leaf's path and kind. A list's entries share a path."""
    if isinstance(value, dict):
        return {leaf for key, each in value.items() for leaf in layout_of(each, f"{path}/{key}")}
    if isinstance(value, list):
        return {(path, "list"), *(leaf for each in value for leaf in layout_of(each, f"{path}[]"))}
    is_number = type(value) in (int, float) or path.endswith("/acceptance_rate")  # null if by chance nothing is drafted
    return {(path, "number" if is_number else type(value).__name__)}


@pytest.mark.parametrize("name", COMMANDS)
def test_todays_file_has_the_released_keys(name, tmp_path):
    released, written = stored(name), run_command(name, tmp_path)
    assert layout_of(released) - layout_of(written) == set()
    assert written["version"] == released["version"] == 1

    if name == "projection":  # which read the released acceptance.json
        (row,) = written["exact"]["costs"]
        assert [each["task"] for each in row["projections"]] == ["prose", "code", "quote"]
    if name == "eval":
        labels = ("task", "policy", "budget", "samples")
        rows = [[[row[label] for label in labels] for row in each["summary"]] for each in (released, written)]
        assert all(row in rows[1] for row in rows[0])
        assert {path.name for path in tmp_path.glob("*.png")} >= {"quality.png", "retention.png"}
