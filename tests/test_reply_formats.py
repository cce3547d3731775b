"""Parsing the action from a reply."""

import json
import random

import pytest

from vldac_lib.reply_formats import ActionFormat, JsonFormat

ACTIONS = ("left", "right", "Go North")
REPLY_FORMATS = {"action": ActionFormat(), "thoughts": JsonFormat(), "free": JsonFormat(constrained=False)}


@pytest.mark.parametrize(
    ("reply", "format_name", "expected_action"),
    [
        (" left\n", "action", "left"),
        ("go north", "action", "Go North"),
        ('{"thoughts": "not right", "action": "LEFT"}', "free", "left"),
        ('```json\n{"thoughts": "a\nb", "action": " right "}\n```', "free", "right"),
        ('{"thoughts": "\\"action\\": \\"right\\"", "action": "left"}', "thoughts", "left"),
    ],
)
def test_a_valid_reply_gives_the_action_in_the_spelling_of_the_env(reply, format_name, expected_action):
    assert REPLY_FORMATS[format_name].parse_action(reply, ACTIONS) == expected_action


@pytest.mark.parametrize("format_name", REPLY_FORMATS)
@pytest.mark.parametrize(
    "reply",
    [
        # Empty
        "",
        " ",
        '{"action": ""}',
        # Two actions
        "left right",
        "left\nleft",
        '{"action": "left", "action": "right"}',
        '{"action": "left"} {"action": "right"}',
        # Not admissible
        "up",
        '{"action": "up"}',
        # Not a JSON object with a string as its action
        "7",
        "null",
        '[["action", "left"]]',
        '{"action": "left"',
        '{"action": ["left"]}',
        '{"action": 1}',
        '{"thoughts": {"action": "left"}}',
        pytest.param("[" * 100_000, id="deep nesting"),
        pytest.param('{"action": ' + "9" * 10_000 + "}", id="huge number"),
    ],
)
def test_empty_ambiguous_inadmissible_and_malformed_replies_are_invalid(reply, format_name):
    assert REPLY_FORMATS[format_name].parse_action(reply, ACTIONS) is None


def test_code_in_a_reply_is_never_executed(tmp_path):
    marker_path = tmp_path / "executed"
    code = f"open({str(marker_path)!r}, 'w') and 'left'"
    reply_format = REPLY_FORMATS["free"]
    assert reply_format.parse_action(f'{{"action": {code}}}', ACTIONS) is None
    assert reply_format.parse_action(json.dumps({"action": code}), None) == code
    assert not marker_path.exists()


def test_actions_that_differ_only_in_case_need_an_exact_match():
    actions = ("ab", "AB")
    assert ActionFormat().parse_action("AB", actions) == "AB"
    assert ActionFormat().parse_action("Ab", actions) is None


@pytest.mark.parametrize("format_name", REPLY_FORMATS)
def test_a_formatted_reply_parses_to_its_action(format_name):
    reply_format = REPLY_FORMATS[format_name]
    rng = random.Random(0)
    for _ in range(300):
        special_characters = rng.choices('"\\{}`,: \né<>', k=rng.randrange(8))
        action = "a" + "".join(special_characters) + "z"
        reply = reply_format.format_reply(action)
        assert reply_format.parse_action(reply, ("left", action)) == action
