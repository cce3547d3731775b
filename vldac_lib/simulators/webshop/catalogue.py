"""Read access to products, search and goals, through a cached index on disk that all workers share."""

import fcntl
import hashlib
import itertools
import json
import math
import random
import shutil
import sqlite3
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import bm25s
import numpy as np

from vldac_lib.simulators.data_files import get_cache_directory
from vldac_lib.simulators.webshop import generator, indexing
from vldac_lib.simulators.webshop.products import DataFiles, Product, find_data_files, stream_items, stream_records

INDEX_FORMAT = 1  # part of the cache key; increment it when the contents of an index change
MAX_SEARCH_RESULTS = 50
PRICE_LIMITS = [float(dollars) for dollars in range(10, 1000, 10)]
PRICE_LIMIT_CANDIDATE_COUNT = 4


@dataclass(frozen=True)
class Goal:
    product: Product  # the product that the instruction was written for
    text: str  # the instruction
    attributes: list[str]
    options: list[tuple[str | None, str]]  # (name, value); the name is None in a human goal
    price_limit: float


class Catalogue:
    """A read-only view of the index in `index_directory`, whose arrays are memory-mapped.

    Args:
        source_name: Names the data in `label`, which environments report as `info["tasks"]`.
    """

    def __init__(self, index_directory: Path, source_name: str) -> None:
        metadata = json.loads((index_directory / indexing.METADATA_FILE_NAME).read_text())
        self.uses_human_goals = metadata["by_people"]
        goal_type = "human" if self.uses_human_goals else "synthetic"
        self.label = f"{source_name}, {metadata['products']} products, {goal_type} goals"

        database_uri = (index_directory / indexing.DATABASE_FILE_NAME).absolute().as_uri()
        self.database = sqlite3.connect(f"{database_uri}?immutable=1", uri=True)
        self.retriever = bm25s.BM25.load(index_directory, mmap=True, load_vocab=False, show_progress=False)
        self.goals = np.load(index_directory / indexing.GOALS_FILE_NAME, mmap_mode="r")
        self.cumulative_weights = np.load(index_directory / indexing.WEIGHTS_FILE_NAME, mmap_mode="r")
        self.test_goal_indices, self.dev_goal_indices = indexing.split_goals(len(self.goals))

    def get_product(self, product_id: int) -> Product:
        (entry,) = self.database.execute("select entry from products where id = ?", [product_id]).fetchone()
        return json.loads(entry)

    def search_products(self, query: str) -> list[int]:
        """Return up to `MAX_SEARCH_RESULTS` product ids, by descending BM25 score and then by id."""
        token_ids = []
        for token in indexing.tokenize_text(query):
            row = self.database.execute("select id from words where word = ?", [token]).fetchone()
            if row:
                token_ids.append(row[0])
        if not token_ids:
            return []

        scores = self.retriever.get_scores_from_ids(token_ids)  # [product_count]
        min_score = 0
        if len(scores) > MAX_SEARCH_RESULTS:
            min_score = np.partition(scores, -MAX_SEARCH_RESULTS)[-MAX_SEARCH_RESULTS]
        product_ids = np.flatnonzero((scores >= min_score) & (scores > 0))
        ranking = np.argsort(-scores[product_ids], kind="stable")
        return product_ids[ranking[:MAX_SEARCH_RESULTS]].tolist()

    def get_training_goal_index(self, quantile: float) -> int:
        """Return the goal index at `quantile`, in [0, 1), of the weighted distribution of training goals."""
        held_out_weight = self.cumulative_weights[self.dev_goal_indices.stop - 1]
        training_weight = self.cumulative_weights[-1] - held_out_weight
        target_weight = held_out_weight + quantile * training_weight
        return int(np.searchsorted(self.cumulative_weights[:-1], target_weight, side="right"))

    def get_goal(self, goal_index: int) -> Goal:
        product_id, index_in_product = self.goals[goal_index].tolist()
        product = self.get_product(product_id)
        if self.uses_human_goals:
            return _build_human_goal(product, index_in_product)
        return _build_synthetic_goal(product, index_in_product)


def _build_human_goal(product: Product, instruction_index: int) -> Goal:
    text, attributes, option_values = product["written"][instruction_index]
    options: list[tuple[str | None, str]] = [(None, value) for value in option_values]
    price_limit = _sample_price_limit(product["price"], seed=f"{product['asin']} {instruction_index}")
    return Goal(product, _append_price_limit(text.strip("."), price_limit), attributes, options, price_limit)


def _build_synthetic_goal(product: Product, combination_index: int) -> Goal:
    """Return the goal for one combination of option values. All of a product's combinations share a price limit."""
    assert product["request"] is not None
    text, attributes = product["request"]
    option_names = sorted(product["options"])
    combinations = itertools.product(*(product["options"][name] for name in option_names))
    option_values = next(itertools.islice(combinations, combination_index, None))
    options: list[tuple[str | None, str]] = list(zip(option_names, option_values, strict=True))
    if options:
        text += " with " + ", and ".join(f"{name}: {value}" for name, value in options)
    price_limit = _sample_price_limit(product["price"], seed=f"{product['asin']} ")
    return Goal(product, _append_price_limit(text, price_limit), attributes, options, price_limit)


def _sample_price_limit(price: float, seed: str) -> float:
    """Return the larger of two of the nearest `PRICE_LIMITS` above `price`, or infinity if there are not two."""
    higher_limits = [limit for limit in PRICE_LIMITS if limit > price]
    candidates = higher_limits[:PRICE_LIMIT_CANDIDATE_COUNT]
    if len(candidates) < 2:
        return math.inf
    return max(random.Random(seed).sample(candidates, 2))


def _append_price_limit(text: str, price_limit: float) -> str:
    if math.isinf(price_limit):
        return text
    return f"{text}, and price lower than {price_limit:.2f} dollars"


@cache
def load_catalogue(data_directory: Path | None) -> Catalogue:
    """Return the catalogue of WebShop's files in `data_directory`, or the generated one if that is None.

    If no index is cached, the first process builds it while the others wait on a file lock.
    """
    if data_directory is None:
        data_files = None
        source_paths = [Path(generator.__file__)]
        source_name = "vldac's own catalogue"
    else:
        data_files = find_data_files(data_directory)
        source_paths = data_files.list_paths()
        source_name = data_files.products.name

    index_directory = _get_index_directory(source_paths)
    index_directory.parent.mkdir(parents=True, exist_ok=True)
    with index_directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not (index_directory / indexing.METADATA_FILE_NAME).exists():
            shutil.rmtree(index_directory, ignore_errors=True)  # left by an interrupted build
            index_directory.mkdir()
            if data_files is None:
                _index_generated_products(index_directory)
            else:
                _index_data_files(index_directory, data_files)
    return Catalogue(index_directory, source_name)


def _get_index_directory(source_paths: list[Path]) -> Path:
    """Return a cache directory whose name depends on `INDEX_FORMAT` and on each file's path, size and mtime."""
    cache_key: list[object] = [INDEX_FORMAT]
    for path in source_paths:
        file_status = path.stat()
        cache_key.append((str(path.resolve()), file_status.st_size, file_status.st_mtime_ns))
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()
    return get_cache_directory() / f"webshop-{digest[:16]}"


def _index_generated_products(index_directory: Path) -> None:
    records, attribute_entries = generator.generate_products(generator.DEFAULT_PRODUCT_COUNT)
    indexing.build_index(index_directory, records, attribute_entries.items(), human_instructions={})


def _index_data_files(index_directory: Path, data_files: DataFiles) -> None:
    print(f"Indexing {data_files.products} into {index_directory}, once.", file=sys.stderr)
    human_instructions = {}
    if data_files.human_instructions:
        human_instructions = dict(stream_items(data_files.human_instructions))
    records = stream_records(data_files.products)
    attribute_items = stream_items(data_files.attributes)
    indexing.build_index(index_directory, records, attribute_items, human_instructions)
