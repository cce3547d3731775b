"""WebShop's reward for a purchase (Yao et al. 2022). Its fuzzy matching is kept, so that scores are comparable."""

import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

from thefuzz import fuzz

from vldac_lib.errors import UsageError
from vldac_lib.simulators.webshop.catalogue import Goal
from vldac_lib.simulators.webshop.products import Product

TAGGER_MODEL = "en_core_web_sm"
NOUN_TAGS = ("NOUN", "PROPN")
CATEGORY_SEPARATOR = "\u203a"
FUZZY_MATCH_THRESHOLD = 85  # of thefuzz's similarity, from 0 to 100

# The title overlap is the fraction of the target title's nouns that the purchased title has too.
LOW_TITLE_OVERLAP = 0.1
HIGH_TITLE_OVERLAP = 0.2
DEFAULT_TITLE_OVERLAP = 0.2  # for a target title without nouns
MIN_SHARED_CATEGORIES = 2

_COLOR_NAMES = """
alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy camel camo caramel
champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream crystal dark denim
eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo ivory ivy khaki
lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor mushroom mustard
natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire seashell silver
skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white wine yellow
"""
COLORS = _COLOR_NAMES.split()


def compute_reward(purchased: Product, selected_options: Iterable[str], goal: Goal) -> float:
    """Return the type score times the fraction of the goal's attributes, options and price limit that are satisfied.

    Args:
        selected_options: The option values that were selected at the purchase.
    """
    matches = [_has_attribute(purchased, attribute) for attribute in goal.attributes]
    selected_values = [_normalize_color(value) for value in selected_options]
    for name, value in goal.options:
        matches.append(_has_fuzzy_match(_normalize_goal_option(name, value), selected_values))
    matches.append(purchased["price"] <= goal.price_limit)
    return compute_type_score(purchased, goal.product) * matches.count(True) / len(matches)


def compute_type_score(purchased: Product, target: Product) -> float:
    """Return how closely the type of `purchased` matches that of `target`: 0, 0.1, 0.5 or 1."""
    title_overlap = _compute_title_overlap(purchased, target)
    if title_overlap == 0:
        return 0.0
    if title_overlap < LOW_TITLE_OVERLAP:
        return 0.1
    shared_categories = _get_categories(purchased) & _get_categories(target)
    query_matches = purchased["query"] == target["query"]
    category_matches = len(shared_categories) >= MIN_SHARED_CATEGORIES
    if query_matches or category_matches or title_overlap > HIGH_TITLE_OVERLAP:
        return 1.0
    return 0.5


def _compute_title_overlap(purchased: Product, target: Product) -> float:
    target_nouns = _get_title_nouns(target)
    if not target_nouns:
        return DEFAULT_TITLE_OVERLAP
    shared_nouns = set(_get_title_nouns(purchased)) & set(target_nouns)
    return len(shared_nouns) / len(target_nouns)


def _get_categories(product: Product) -> set[str]:
    return {category.strip() for category in product["categories"].split(CATEGORY_SEPARATOR)}


def _has_attribute(product: Product, attribute: str) -> bool:
    if _has_fuzzy_match(attribute, product["attributes"]):
        return True
    texts = (product["title"], " ".join(product["bullets"]), product["description"])
    return any(attribute in text.lower() for text in texts)


def _has_fuzzy_match(expected: str, candidates: Iterable[str]) -> bool:
    return any(fuzz.token_set_ratio(expected, candidate) > FUZZY_MATCH_THRESHOLD for candidate in candidates)


def _normalize_color(value: str) -> str:
    """Return the first of `COLORS` that is a substring of `value`, or `value` itself if none is."""
    for color in COLORS:
        if color in value:
            return color
    return value


def _normalize_goal_option(name: str | None, value: str) -> str:
    """Return the text that a selected option must match.

    As in WebShop, a synthetic goal's option, which has a `name`, reduces to a color only if it equals that color.
    """
    if name is None:
        return _normalize_color(value)
    for color in COLORS:
        if color in (name, value):
            return color
    return f"{name} {value}"


def require_tagger() -> None:
    """Raise `UsageError` unless the part-of-speech tagger, which WebShop's own data needs, is installed."""
    if not importlib.util.find_spec(TAGGER_MODEL):
        raise UsageError(
            f"--webshop-data is set, so the reward needs spaCy's {TAGGER_MODEL} to find the nouns of a title: "
            f"python -m spacy download {TAGGER_MODEL}"
        )


def _get_title_nouns(product: Product) -> list[str]:
    if product["nouns"]:
        return product["nouns"]
    tagger = _load_tagger()
    return [token.text.lower() for token in tagger(product["title"]) if token.pos_ in NOUN_TAGS]


@cache
def _load_tagger() -> Any:
    # spaCy would import torch into every worker. A None entry in sys.modules makes that optional import fail.
    block_torch = "torch" not in sys.modules
    if block_torch:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import spacy

        return spacy.load(TAGGER_MODEL, exclude=["parser", "ner", "lemmatizer"])
    finally:
        if block_torch:
            del sys.modules["torch"]
