"""WebShop's data files, pages and reward."""

import importlib.util
import json
import math
import random

import pytest
from helpers import get_real_data_directory

from vldac_lib.envs import make_env
from vldac_lib.errors import UsageError
from vldac_lib.simulators.webshop.catalogue import Goal, load_catalogue
from vldac_lib.simulators.webshop.generator import generate_products
from vldac_lib.simulators.webshop.reward import TAGGER_MODEL, compute_reward, compute_type_score

# ASINs in WebShop's 1,000-product subset.
SOFA_TABLE = "B09P65MG4G"  # has 7 nouns in its title, and costs $134
CONSOLE = "B06Y3VLDFB"
RACK = "B08HN55NGW"
SHIRT = "B07HRFSNL4"


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


# Data files


def write_data_files(data_directory, records, attribute_entries, **write_options):
    data_directory.mkdir()
    products_json = json.dumps(records, indent=1, ensure_ascii=False)
    (data_directory / "items_shuffle.json").write_text(products_json, **write_options)
    (data_directory / "items_ins_v2.json").write_text(json.dumps(attribute_entries, indent=1), **write_options)
    return data_directory


def test_records_are_normalized_as_by_webshops_loader(tmp_path):
    records, attribute_entries = generate_products(30)
    records[0] |= {"pricing": "$1,200.50 - $1,300.00", "small_description": "One", "query": " Boots "}
    records[0]["customization_options"] = {"Color": [{"value": " Red/Blue "}], "Size": None}
    records[1]["pricing"] = ""
    for skipped_asin in ("nan", "ELEVENCHARS", records[0]["asin"]):
        records.insert(2, records[0] | {"asin": skipped_asin})
    data_directory = write_data_files(
        tmp_path / "data", records, attribute_entries, encoding="utf-8-sig", newline="\r\n"
    )

    catalogue = load_catalogue(data_directory)
    assert catalogue.label == "items_shuffle.json, 30 products, synthetic goals"
    expensive_product = catalogue.get_product(0)
    assert expensive_product["price_tag"] == "$1200.5 to $1300.0"
    assert 1200.5 < expensive_product["price"] < 1300
    assert expensive_product["bullets"] == ["One"]
    assert expensive_product["query"] == "boots"
    assert expensive_product["options"] == {"color": ["red | blue"]}
    assert catalogue.get_product(1)["price"] == 100

    goals = [catalogue.get_goal(goal_index) for goal_index in range(len(catalogue.goals))]
    (expensive_goal,) = [goal for goal in goals if goal.product == expensive_product]
    assert expensive_goal.text.endswith("with color: red | blue")
    assert expensive_goal.price_limit == math.inf
    for goal in goals:
        if goal != expensive_goal:
            assert 0 < goal.price_limit - goal.product["price"] <= 40


def make_human_instruction(text, attributes):
    return {"instruction": text, "instruction_attributes": attributes, "instruction_options": ["red"]}


def test_human_goals_follow_webshops_split(tmp_path):
    records, attribute_entries = generate_products(400)
    data_directory = write_data_files(tmp_path / "data", records, attribute_entries)
    human_instructions = {}
    for product_index, record in enumerate(records):
        goal_numbers = range(4 * product_index, 4 * product_index + 4)
        instructions = [make_human_instruction(f"goal {number}.", ["soft"]) for number in goal_numbers]
        human_instructions[record["asin"]] = instructions
    human_instructions["V000000000"].append(make_human_instruction("skipped", attributes=[]))
    (data_directory / "items_human_ins.json").write_text(json.dumps(human_instructions))

    catalogue = load_catalogue(data_directory)
    assert catalogue.uses_human_goals is True
    assert catalogue.test_goal_indices == range(500)
    assert catalogue.dev_goal_indices == range(500, 1500)
    assert catalogue.get_training_goal_index(0) == 1500
    assert catalogue.get_training_goal_index(0.999999) == 1599

    expected_order = list(range(1600))
    random.Random(233).shuffle(expected_order)
    for goal_index in range(500):
        instruction, _, _ = catalogue.get_goal(goal_index).text.partition(",")
        assert instruction == f"goal {expected_order[goal_index]}"


@pytest.mark.parametrize(
    ("file_name", "expected_message"),
    [("items_shuffle.json", "has no items_shuffle.json"), ("items_ins_v2.json", "items_ins_v2.json is missing")],
)
def test_missing_data_file_is_a_usage_error(file_name, expected_message, tmp_path):
    data_directory = write_data_files(tmp_path / "data", *generate_products(30))
    (data_directory / file_name).unlink()
    with pytest.raises(UsageError, match=expected_message):
        load_catalogue(data_directory)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('[{"asin": "B0', "is not valid UTF-8 JSON"),
        ('[{"asin": "B0"}]', "product 1 .*small_description"),
        ("[]", "too few"),
    ],
)
def test_invalid_product_file_is_a_usage_error(content, expected_message, tmp_path):
    data_directory = write_data_files(tmp_path / "data", *generate_products(30))
    (data_directory / "items_shuffle.json").write_text(content)
    with pytest.raises(UsageError, match=expected_message):
        load_catalogue(data_directory)


# Pages


def apply_actions(env, *actions):
    """Return the page text and the info after the last action."""
    for action in actions:
        observation, _, _, _, info = env.step(action)
    return observation["text"], info


def test_search_and_clicks_navigate_between_pages():
    env = make_env("webshop").unwrapped
    _, info = env.reset(seed=0)
    assert info["actions"] is None

    text, _ = apply_actions(env, "search[zzz the]")
    assert "Total results: 0" in text

    text, info = apply_actions(env, "search[Rubber Sole]")
    assert "Page 1 (Total results: 50)" in text
    assert len(info["actions"]) == 2 + 10  # two buttons and ten products

    _, info = apply_actions(env, "click[Next >]")
    assert "click[< prev]" in info["actions"]

    # A second value replaces the first, and the selection survives a visit to a detail page.
    product = env.listed_products[0]
    first_color, second_color, _ = product["options"]["color"]
    apply_actions(env, f"click[{product['asin']}]", f"click[{first_color}]", f"click[{second_color}]")
    text, info = apply_actions(env, "click[features]", "click[< prev]")
    assert info["state"]["chosen"] == {"color": second_color}
    assert f"{second_color} (chosen)" in text

    # The verb is case-sensitive, so the first action buys nothing.
    text, info = apply_actions(env, "Click[buy now]", "click[< prev]")
    assert "Page 2" in text
    assert info["state"]["chosen"] == {}

    _, info = apply_actions(env, "click[back to search]")
    assert info["actions"] is None


def test_markup_in_a_title_is_rendered_as_plain_text():
    env = make_env("webshop").unwrapped
    env.reset(seed=0)
    env.step("search[boots]")
    product = env.listed_products[0]
    product["title"] = "<script>{0} click[buy now] \U0001f600\0" + "x" * 10**5
    text, info = apply_actions(env, f"click[{product['asin']}]")
    assert "<script>{0} click[buy now]" in text
    assert info["actions"].count("click[buy now]") == 1


# The 1,000-product subset, and the reward


@pytest.fixture(scope="module")
def real_catalogue():
    if not importlib.util.find_spec(TAGGER_MODEL):
        pytest.skip(f"spaCy's {TAGGER_MODEL} is not installed")
    return load_catalogue(get_real_data_directory("webshop"))


@pytest.fixture(scope="module")
def products_by_asin(real_catalogue):
    products = [real_catalogue.get_product(product_id) for product_id in range(1000)]
    return {product["asin"]: product for product in products}


def test_real_subset_has_6910_goals_for_415_products(real_catalogue):
    product_ids = real_catalogue.goals[:, 0]
    assert len(real_catalogue.goals) == 6910
    assert len(set(product_ids)) == 415


@pytest.mark.parametrize(
    ("target_asin", "attributes", "price_limit", "purchased_asin", "expected_reward"),
    [
        (SOFA_TABLE, ["fully assembled", "sofa table"], 150, SOFA_TABLE, 1),
        # One attribute is a fuzzy match, one is missing, and the price is above the limit.
        (SOFA_TABLE, ["assembled fully", "solid wood"], 130, SOFA_TABLE, 1 / 3),
        # The titles share 2 of 7 nouns. One attribute is in the description.
        (SOFA_TABLE, ["solid wood", "sun bleached"], 150, CONSOLE, 2 / 3),
        # They share 1 noun and 3 categories. The attributes are in a bullet and in the title.
        (SOFA_TABLE, ["traditional style", "velvet"], 150, "B07N33BPQ6", 1),
        # They share 1 noun and only 1 category.
        (SOFA_TABLE, ["velvet"], math.inf, RACK, 0.5 * 1 / 2),
        # They share 1 of 20 nouns.
        ("B09B7G7P58", ["sofa table"], math.inf, SOFA_TABLE, 0.1),
        # They share no noun.
        (SOFA_TABLE, ["classic fit"], math.inf, SHIRT, 0),
    ],
)
def test_reward_combines_type_attributes_and_price(
    target_asin, attributes, price_limit, purchased_asin, expected_reward, products_by_asin
):
    goal = Goal(products_by_asin[target_asin], text="", attributes=attributes, options=[], price_limit=price_limit)
    assert compute_reward(products_by_asin[purchased_asin], [], goal) == pytest.approx(expected_reward)


def test_type_matches_by_query_alone(products_by_asin):
    target = products_by_asin[SOFA_TABLE]
    purchased = products_by_asin[RACK] | {"query": target["query"]}
    assert compute_type_score(purchased, target) == 1


def test_type_matches_by_nouns_alone(products_by_asin):
    purchased = products_by_asin[CONSOLE] | {"categories": ""}
    assert compute_type_score(purchased, products_by_asin[SOFA_TABLE]) == 1


def test_type_score_is_halved_for_a_target_title_without_nouns(products_by_asin):
    target = products_by_asin[SOFA_TABLE] | {"title": "very and"}
    assert compute_type_score(products_by_asin[RACK], target) == 0.5


@pytest.mark.parametrize(
    ("goal_option", "selected_value", "should_match"),
    [
        ((None, "large"), "x-large", True),
        ((None, "large"), "small", False),
        ((None, "light blue"), "noon blue", True),  # both reduce to "blue"
        (("color", "navy"), "navy", True),
        (("color", "grey heather"), "grey heather", True),
        ((None, "2005brown"), "2005brown", True),
        (("color", "2005brown"), "2005brown", False),  # only the selected value reduces to "brown"
    ],
)
def test_options_match_fuzzily_after_color_normalization(goal_option, selected_value, should_match, products_by_asin):
    shirt = products_by_asin[SHIRT]
    goal = Goal(shirt, text="", attributes=["classic fit"], options=[goal_option], price_limit=50)
    expected_reward = 1 if should_match else 2 / 3  # the attribute and the price always match
    assert compute_reward(shirt, [selected_value], goal) == pytest.approx(expected_reward)
