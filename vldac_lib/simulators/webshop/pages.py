"""The layout of WebShop's four pages: search, results, product and product detail."""

from vldac_lib.simulators.webshop.products import Product
from vldac_lib.simulators.webshop.rendering import (
    BUTTON,
    HEADING,
    LINK,
    OPTION,
    PRICE,
    SELECTED_OPTION,
    TEXT,
    Element,
    Page,
    Row,
)

# Button labels.
BACK_TO_SEARCH = "Back to Search"
NEXT = "Next >"
PREVIOUS = "< Prev"
BUY_NOW = "Buy Now"
DETAIL_TABS = ("Description", "Features", "Reviews")


def build_search_page(instruction: str) -> Page:
    return [[Element("WebShop", HEADING)], _build_instruction_row(instruction), [Element("Search", HEADING)]]


def build_results_page(instruction: str, products: list[Product], page_number: int, result_count: int) -> Page:
    """List `products`, which are page `page_number` (from 1) of `result_count` search results."""
    navigation_row = [Element(f"Page {page_number} (Total results: {result_count})", HEADING)]
    if page_number > 1:
        navigation_row.append(Element(PREVIOUS, BUTTON))
    navigation_row.append(Element(NEXT, BUTTON))

    page = [_build_instruction_row(instruction), _build_button_row(BACK_TO_SEARCH), navigation_row]
    for product in products:
        link = Element(product["asin"], LINK)
        page.append([link, Element(product["title"], TEXT), Element(product["price_tag"], PRICE)])
    return page


def build_product_page(instruction: str, product: Product, selected_options: dict[str, str]) -> Page:
    """Show `product`, with the values in `selected_options` (option name -> value) highlighted."""
    page = [_build_instruction_row(instruction), _build_button_row(BACK_TO_SEARCH, PREVIOUS)]
    for name, values in product["options"].items():
        option_row = [Element(name, HEADING)]
        for value in values:
            style = SELECTED_OPTION if selected_options.get(name) == value else OPTION
            option_row.append(Element(value, style))
        page.append(option_row)
    page.append([Element(product["title"], TEXT)])
    page.append([Element(f"Price: {product['price_tag']}", PRICE), Element("Rating: N.A.", TEXT)])
    page.append(_build_button_row(*DETAIL_TABS, BUY_NOW))
    return page


def build_detail_page(instruction: str, product: Product, detail_tab: str) -> Page:
    """Show `detail_tab`, one of `DETAIL_TABS`, of `product`."""
    paragraphs_by_tab = {"Description": [product["description"]], "Features": product["bullets"], "Reviews": []}
    page = [_build_instruction_row(instruction), _build_button_row(BACK_TO_SEARCH, PREVIOUS)]
    for paragraph in paragraphs_by_tab[detail_tab]:
        page.append([Element(paragraph, TEXT)])
    return page


def _build_instruction_row(instruction: str) -> Row:
    return [Element("Instruction:", HEADING), Element(instruction, TEXT)]


def _build_button_row(*labels: str) -> Row:
    return [Element(label, BUTTON) for label in labels]
