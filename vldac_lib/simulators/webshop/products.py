"""WebShop's data files, and the conversion of their records into products."""

import codecs
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import ijson

from vldac_lib.errors import UsageError, get_first_line

PRODUCT_FILE_NAMES = ("items_shuffle.json", "items_shuffle_1000.json", "products_1000.jsonl")  # in order of priority
HUMAN_INSTRUCTIONS_FILE_NAME = "items_human_ins.json"
DEFAULT_PRICE = 100.0


class Product(TypedDict):
    """A product as the index stores it in JSON. Changing a key requires a new `catalogue.INDEX_FORMAT`."""

    asin: str  # Amazon's product id
    title: str
    description: str
    bullets: list[str]
    price_tag: str  # the displayed price or price range
    price: float  # a fixed sample from that range
    query: str  # the search that the product was scraped from
    categories: str  # the category path
    options: dict[str, list[str]]  # option name -> its values
    attributes: list[str]
    nouns: list[str] | None  # of the title; None if the tagger has to find them
    request: list[Any] | None  # the synthetic instruction: [text, attributes]
    written: list[list[Any]]  # the human instructions: [text, attributes, option values] each


@dataclass(frozen=True)
class DataFiles:
    products: Path
    attributes: Path
    human_instructions: Path | None

    def list_paths(self) -> list[Path]:
        paths = [self.products, self.attributes]
        if self.human_instructions:
            paths.append(self.human_instructions)
        return paths


def find_data_files(data_directory: Path) -> DataFiles:
    """Return the files in `data_directory`, the value of --webshop-data. Only the human instructions are optional."""
    for file_name in PRODUCT_FILE_NAMES:
        products_path = data_directory / file_name
        if products_path.is_file():
            break
    else:
        raise UsageError(
            f"--webshop-data (or WEBSHOP_DATA) is {data_directory}, which has no {PRODUCT_FILE_NAMES[0]}. "
            "Set it to WebShop's data directory."
        )

    is_subset = "1000" in products_path.name
    attributes_path = data_directory / ("items_ins_v2_1000.json" if is_subset else "items_ins_v2.json")
    if not attributes_path.is_file():
        raise UsageError(
            f"{attributes_path} is missing. WebShop's setup script downloads it with {products_path.name}."
        )
    human_path = data_directory / HUMAN_INSTRUCTIONS_FILE_NAME
    return DataFiles(products_path, attributes_path, human_path if human_path.exists() else None)


def stream_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the elements of a JSON list, or the lines of a `.jsonl` file, without loading the whole file."""
    prefix = "" if path.suffix == ".jsonl" else "item"
    with _open_json(path) as file:
        yield from ijson.items(file, prefix, multiple_values=True, use_float=True)


def stream_items(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the (key, value) pairs of a JSON object, without loading the whole file."""
    with _open_json(path) as file:
        yield from ijson.kvitems(file, "", use_float=True)


@contextmanager
def _open_json(path: Path) -> Iterator[BinaryIO]:
    """Open `path` after any byte order mark, and convert parse errors into `UsageError`."""
    with path.open("rb") as file:
        if file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
            file.seek(0)
        try:
            yield file
        except (ijson.JSONError, UnicodeError) as error:
            raise UsageError(f"{path} is not valid UTF-8 JSON ({get_first_line(error)}). Download it again.") from None


def parse_product(
    record: dict[str, Any], attribute_entry: dict[str, Any], human_instructions: list[dict[str, Any]] | None
) -> Product:
    """Normalize a record of the product file as WebShop's loader does.

    Args:
        attribute_entry: The product's entry in the attribute file, or an empty dict.
        human_instructions: Its entry in the human instruction file. If it has none, the record's own are used.
    """
    bullets = record["small_description"]
    if not isinstance(bullets, list):
        bullets = [bullets]
    prices = _parse_prices(record.get("pricing"))
    synthetic_instruction = None
    if attribute_entry.get("instruction"):
        synthetic_instruction = [attribute_entry["instruction"], attribute_entry["instruction_attributes"]]
    return Product(
        asin=record["asin"],
        title=record["name"],
        description=record["full_description"] or "",
        bullets=[str(bullet or "") for bullet in bullets],
        price_tag=" to ".join(f"${price}" for price in prices),
        price=random.Random(record["asin"]).uniform(prices[0], prices[-1]),
        query=record["query"].lower().strip(),
        categories=record["product_category"],
        options=_parse_options(record["customization_options"] or {}),
        attributes=attribute_entry.get("attributes", []),
        nouns=record.get("nouns"),
        request=synthetic_instruction,
        written=_parse_human_instructions(human_instructions or record.get("instructions") or []),
    )


def _parse_prices(pricing: str | list[float] | None) -> list[float]:
    """Return [price] or [low, high], from a list or from a string such as "$1,200.50 - $1,300.00"."""
    if isinstance(pricing, str):
        amounts = pricing.split("$")[1:]
        pricing = [float(re.sub(r"[^\d.]", "", amount)) for amount in amounts]
    if not pricing:
        return [DEFAULT_PRICE]
    return pricing[:2]


def _parse_options(customization_options: dict[str, list[dict[str, Any]] | None]) -> dict[str, list[str]]:
    options = {}
    for name, choices in customization_options.items():
        if choices is not None:
            options[name.lower()] = [choice["value"].strip().replace("/", " | ").lower() for choice in choices]
    return options


def _parse_human_instructions(entries: list[dict[str, Any]]) -> list[list[Any]]:
    """Return [text, attributes, option values] for each entry that has attributes."""
    instructions = []
    for entry in entries:
        if entry["instruction_attributes"]:
            instructions.append([entry["instruction"], entry["instruction_attributes"], entry["instruction_options"]])
    return instructions
