"""Generates products in the format of WebShop's data files, so that the environment runs without a download."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

DEFAULT_PRODUCT_COUNT = 600
CATALOGUE_SEED = 0
ATTRIBUTES_PER_PRODUCT = 3
ATTRIBUTES_PER_INSTRUCTION = 2
VALUES_PER_OPTION = 3
MODEL_NUMBER_RANGE = (100, 1000)
PRICE_RANGE = (8, 180)

BRAND_PREFIXES = ("Al", "Bro", "Cor", "Dun", "El", "Fen")
BRAND_SUFFIXES = ("vik", "mar", "ton", "lo")
BRANDS = [prefix + suffix for prefix, suffix in itertools.product(BRAND_PREFIXES, BRAND_SUFFIXES)]
COLORS = ["black", "blue", "green", "grey", "navy", "orange", "pink", "red", "white", "yellow"]


@dataclass(frozen=True)
class Category:
    path: str  # separated by U+203A, as in WebShop's data
    product_types: list[str]
    attributes: list[str]
    sizes: list[str]


CATEGORIES = [
    Category(
        path="Clothing \u203a Tops",
        product_types=["shirt", "hoodie", "sweater", "jacket", "vest"],
        attributes=["machine wash", "long sleeve", "slim fit", "quick dry", "organic cotton", "wrinkle resistant"],
        sizes=["small", "medium", "large", "tall"],
    ),
    Category(
        path="Clothing \u203a Shoes",
        product_types=["sneakers", "boots", "sandals", "slippers", "loafers"],
        attributes=["rubber sole", "non slip", "memory foam", "arch support", "lace up", "water resistant"],
        sizes=["6", "7", "8", "9", "10", "11"],
    ),
    Category(
        path="Home \u203a Furniture",
        product_types=["table", "chair", "bookcase", "stool", "bench"],
        attributes=["solid wood", "easy assemble", "steel frame", "space saving", "mid century", "heavy duty"],
        sizes=["24 inch", "36 inch", "48 inch"],
    ),
    Category(
        path="Electronics \u203a Audio",
        product_types=["headphones", "speaker", "earbuds", "microphone", "soundbar"],
        attributes=["noise cancelling", "fast charging", "hands free", "stereo sound", "long lasting", "plug play"],
        sizes=[],
    ),
]


def generate_products(product_count: int) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """Return the contents of a product file (a list of records) and of its attribute file (an entry per ASIN)."""
    rng = random.Random(CATALOGUE_SEED)
    records = []
    attribute_entries = {}
    for product_index in range(product_count):
        asin = f"V{product_index:09d}"
        record, attribute_entry = _generate_product(rng, asin)
        records.append(record)
        attribute_entries[asin] = attribute_entry
    return records, attribute_entries


def _generate_product(rng: random.Random, asin: str) -> tuple[dict[str, Any], dict[str, Any]]:
    category = rng.choice(CATEGORIES)
    product_type = rng.choice(category.product_types)
    brand = rng.choice(BRANDS)
    attributes = rng.sample(category.attributes, ATTRIBUTES_PER_PRODUCT)
    options = {"Color": _sample_option_values(rng, COLORS)}
    if category.sizes:
        options["Size"] = _sample_option_values(rng, category.sizes)
    model_number = rng.randrange(*MODEL_NUMBER_RANGE)
    price = rng.uniform(*PRICE_RANGE)
    instruction_attributes = rng.sample(attributes, ATTRIBUTES_PER_INSTRUCTION)

    record = {
        "asin": asin,
        "query": product_type,
        "product_category": category.path,
        "name": f"{brand} {attributes[0].title()} {product_type.title()} {model_number}",
        "nouns": [brand.lower(), product_type],  # the nouns of the name, so that the reward needs no tagger
        "full_description": f"The {brand} {product_type}: {', '.join(attributes)}, and made for every day.",
        "small_description": [attribute.capitalize() for attribute in attributes],
        "pricing": f"${price:.2f}",
        "customization_options": options,
    }
    attribute_entry = {
        "attributes": attributes,
        "instruction": f"Find me {brand} {product_type} with {', '.join(instruction_attributes)}",
        "instruction_attributes": instruction_attributes,
    }
    return record, attribute_entry


def _sample_option_values(rng: random.Random, values: list[str]) -> list[dict[str, str]]:
    return [{"value": value} for value in rng.sample(values, VALUES_PER_OPTION)]
