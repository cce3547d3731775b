"""Builds the on-disk index of a catalogue in one streaming pass: a product database, a BM25 index and the goals."""

import array
import json
import math
import random
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import Stemmer

from vldac_lib.errors import UsageError
from vldac_lib.simulators.webshop.products import Product, parse_product

# The files of an index, besides those that bm25s writes.
DATABASE_FILE_NAME = "products.db"
GOALS_FILE_NAME = "goals.npy"  # int32 [goal_count, 2]: the product id, and the goal's index within the product
WEIGHTS_FILE_NAME = "weights.npy"  # float64 [goal_count]: cumulative sampling weights
METADATA_FILE_NAME = "about.json"  # written last, so it marks a complete index

DATABASE_SCHEMA = """
pragma journal_mode = off;
create temp table attributes (asin text primary key, entry text);
create table products (id integer primary key, asin text unique, entry text);
create table words (word text primary key, id integer) without rowid;
"""

TEST_GOAL_COUNT = 500
DEV_GOAL_COUNT = 1000
MIN_GOAL_COUNT = 6  # a small catalogue's test split is a sixth of its goals
MAX_GOALS_PER_PRODUCT = 100_000
GOAL_SHUFFLE_SEED = 233  # WebShop's seed, which reproduces its split
MAX_ASIN_LENGTH = 10

BM25_K1 = 0.9
BM25_B = 0.4
STEMMER = Stemmer.Stemmer("porter")
STOPWORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)


def tokenize_text(text: str) -> list[str]:
    """Return the stems of the words in a document or query, without stopwords."""
    words = re.findall(r"\w+", text.lower())
    return STEMMER.stemWords([word for word in words if word not in STOPWORDS])


def split_goals(goal_count: int) -> tuple[range, range]:
    """Return the goal indices of the test split and of the development split. All later goals are for training."""
    if goal_count > TEST_GOAL_COUNT + DEV_GOAL_COUNT:
        test_count = TEST_GOAL_COUNT
        dev_count = DEV_GOAL_COUNT
    else:
        test_count = goal_count // 6
        dev_count = goal_count // 3
    return range(test_count), range(test_count, test_count + dev_count)


def build_index(
    index_directory: Path,
    records: Iterable[dict[str, Any]],
    attribute_items: Iterable[tuple[str, dict[str, Any]]],
    human_instructions: dict[str, list],
) -> None:
    """Write an index into the empty `index_directory`.

    Args:
        records: The records of the product file.
        attribute_items: The (ASIN, entry) pairs of the attribute file.
        human_instructions: The crowd workers' instructions, by ASIN.
    """
    search_builder = SearchIndexBuilder()
    goal_builder = GoalTableBuilder()
    product_count = 0
    with closing(sqlite3.connect(index_directory / DATABASE_FILE_NAME)) as database:
        database.executescript(DATABASE_SCHEMA)
        attribute_rows = ((asin, json.dumps(entry)) for asin, entry in attribute_items)
        database.executemany("insert or replace into attributes values (?, ?)", attribute_rows)

        for record_number, record in enumerate(records, start=1):
            try:
                asin = record["asin"]
                if not _is_valid_asin(asin) or _contains_product(database, asin):
                    continue
                product = parse_product(record, _get_attribute_entry(database, asin), human_instructions.get(asin))
                search_text = _build_search_text(product)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise UsageError(
                    f"product {record_number} of the catalogue is not in WebShop's format ({error!r})."
                ) from None
            product_id = product_count
            database.execute("insert into products values (?, ?, ?)", (product_id, asin, json.dumps(product)))
            search_builder.add_document(search_text)
            goal_builder.add_product(product_id, product)
            product_count += 1

        database.executemany("insert into words values (?, ?)", search_builder.vocabulary.items())
        database.commit()

    goals, cumulative_weights = goal_builder.build_table()
    if len(goals) < MIN_GOAL_COUNT:
        raise UsageError(
            f"the catalogue's {product_count} products give {len(goals)} goals, too few to split: "
            f"the minimum is {MIN_GOAL_COUNT}."
        )
    np.save(index_directory / GOALS_FILE_NAME, goals)
    np.save(index_directory / WEIGHTS_FILE_NAME, cumulative_weights)
    search_builder.save_index(index_directory)
    metadata = {"products": product_count, "by_people": goal_builder.uses_human_goals}
    (index_directory / METADATA_FILE_NAME).write_text(json.dumps(metadata))


def _is_valid_asin(asin: str) -> bool:
    return asin != "nan" and len(asin) <= MAX_ASIN_LENGTH


def _contains_product(database: sqlite3.Connection, asin: str) -> bool:
    return database.execute("select 1 from products where asin = ?", [asin]).fetchone() is not None


def _get_attribute_entry(database: sqlite3.Connection, asin: str) -> dict[str, Any]:
    row = database.execute("select entry from attributes where asin = ?", [asin]).fetchone()
    return json.loads(row[0]) if row else {}


def _build_search_text(product: Product) -> str:
    """Return the text that searches match: the title, the description, the first bullet and the options."""
    option_texts = [f"{name}: {', '.join(values)}" for name, values in product["options"].items()]
    return " ".join([product["title"], product["description"], *product["bullets"][:1], ", and ".join(option_texts)])


class SearchIndexBuilder:
    """Collects one tokenized document per product, in order of product id."""

    def __init__(self) -> None:
        self.vocabulary: dict[str, int] = {}
        self.documents: list[array.array] = []  # token ids, in arrays because lists need more memory

    def add_document(self, text: str) -> None:
        token_ids = [self.vocabulary.setdefault(token, len(self.vocabulary)) for token in tokenize_text(text)]
        self.documents.append(array.array("i", token_ids))

    def save_index(self, index_directory: Path) -> None:
        retriever = bm25s.BM25(k1=BM25_K1, b=BM25_B, method="lucene")
        retriever.index(bm25s.tokenization.Tokenized(self.documents, self.vocabulary), show_progress=False)
        retriever.save(index_directory, show_progress=False)


class GoalTableBuilder:
    """Collects the goals of each product: one per human instruction, and one synthetic goal per option combination."""

    def __init__(self) -> None:
        self.human_goals: list[tuple[int, int]] = []  # (product id, instruction index)
        self.synthetic_products: list[tuple[int, int, list[str]]] = []  # (product id, goal count, attributes)
        self.attribute_counts: Counter[str] = Counter()  # how many synthetic goals have each attribute

    @property
    def uses_human_goals(self) -> bool:
        """Whether the human goals fill the held-out splits and leave at least one for training."""
        return len(self.human_goals) > TEST_GOAL_COUNT + DEV_GOAL_COUNT

    def add_product(self, product_id: int, product: Product) -> None:
        for instruction_index in range(len(product["written"])):
            self.human_goals.append((product_id, instruction_index))
        if product["request"]:
            _, attributes = product["request"]
            combination_count = math.prod(len(values) for values in product["options"].values())
            goal_count = min(combination_count, MAX_GOALS_PER_PRODUCT)
            self.synthetic_products.append((product_id, goal_count, attributes))
            for attribute in set(attributes):
                self.attribute_counts[attribute] += goal_count

    def build_table(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the shuffled goals, [goal_count, 2], and their cumulative sampling weights, [goal_count].

        A synthetic goal's weight is the mean inverse frequency of its attributes. Human goals have equal weights.
        """
        goals: list[tuple[int, int]] = []
        product_weights = {}
        if self.uses_human_goals:
            goals.extend(self.human_goals)
        else:
            for product_id, goal_count, attributes in self.synthetic_products:
                goals.extend((product_id, combination_index) for combination_index in range(goal_count))
                if goal_count and attributes:
                    inverse_frequencies = [1 / self.attribute_counts[attribute] for attribute in attributes]
                    product_weights[product_id] = float(np.mean(inverse_frequencies))
        random.Random(GOAL_SHUFFLE_SEED).shuffle(goals)
        weights = [product_weights.get(product_id, 1.0) for product_id, _ in goals]
        return np.array(goals, np.int32), np.cumsum(weights)
