"""The WebShop environment: navigation between pages with `search[keywords]` and `click[label]`."""

import re
from pathlib import Path

from vldac_lib.simulators.base import BaseEnv, require_extra, select_held_out_task

with require_extra("install vldac's webshop extra"):
    from vldac_lib.simulators.webshop import pages, rendering
    from vldac_lib.simulators.webshop.catalogue import load_catalogue
    from vldac_lib.simulators.webshop.products import Product, find_data_files
    from vldac_lib.simulators.webshop.reward import compute_reward, require_tagger

ACTION_PATTERN = re.compile(r"(search|click)\[(.+)\]")
RESULTS_PER_PAGE = 10
MAX_QUERY_LENGTH = 1000


def format_click(label: str) -> str:
    return f"click[{label.lower()}]"


def list_click_actions(page: rendering.Page) -> list[str]:
    """Return one action per distinct clickable label, except those that `ACTION_PATTERN` could not match."""
    actions = []
    for element in rendering.iterate_elements(page):
        if element.style.is_clickable and element.text and "\n" not in element.text:
            actions.append(format_click(element.text))
    return list(dict.fromkeys(actions))


class WebShop(BaseEnv):
    """Buy a product that matches an instruction. The purchase ends the episode with a reward in [0, 1].

    The catalogue comes from the directory `data_path`, or is generated if that is empty.

    Attributes:
        result_ids: The product ids that the last search returned, or None on the search page.
        page_number: The current page of those results, from 1.
        listed_products: The products on that page.
        product: The open product, or None on the search and results pages.
        detail_tab: The open one of `pages.DETAIL_TABS`, or None.
        selected_options: Option name -> selected value, for the open product.
    """

    def __init__(self, data_path: str = "") -> None:
        super().__init__((rendering.IMAGE_SIZE, rendering.IMAGE_SIZE), has_text=True)
        data_directory = None
        if data_path:
            data_directory = Path(data_path)
            # Report missing files, and then a missing tagger, before the slow indexing starts.
            find_data_files(data_directory)
            require_tagger()
        self.catalogue = load_catalogue(data_directory)
        self.held_out_tasks = len(self.catalogue.test_goal_indices)
        self.tuning_tasks = len(self.catalogue.dev_goal_indices)

    def _reset_state(self) -> None:
        self.goal = self.catalogue.get_goal(self._select_goal_index())
        self.task = f"Buy what this asks for: {self.goal.text}"
        self._show_results(None)

    def _select_goal_index(self) -> int:
        if self.eval_index is None:
            return self.catalogue.get_training_goal_index(self.np_random.random())
        return select_held_out_task(self.eval_index, self.catalogue.test_goal_indices, self.catalogue.dev_goal_indices)

    def _show_results(self, result_ids: list[int] | None, page_number: int = 1) -> None:
        """Close any open product and go to a page of `result_ids`, or to the search page if they are None."""
        self.result_ids = result_ids
        self.page_number = page_number
        start = (page_number - 1) * RESULTS_PER_PAGE
        listed_ids = (result_ids or [])[start : start + RESULTS_PER_PAGE]
        self.listed_products = [self.catalogue.get_product(product_id) for product_id in listed_ids]
        self.product: Product | None = None
        self.detail_tab: str | None = None
        self.selected_options: dict[str, str] = {}

    def _is_valid_action(self, action: str) -> bool:
        return True  # a search works on every page, although only the search page offers it

    def _apply_action(self, action: str) -> tuple[float, bool]:
        """Search or click. A malformed action, or a click on a label that is not on the page, changes nothing."""
        match = ACTION_PATTERN.fullmatch(action.strip())
        if match is None:
            return 0.0, False
        verb = match.group(1)
        argument = match.group(2).lower()
        if verb == "search":
            self._show_results(self.catalogue.search_products(argument[:MAX_QUERY_LENGTH]))
        elif self.actions and f"click[{argument}]" in self.actions:
            return self._click_element(argument)
        return 0.0, False

    def _click_element(self, label: str) -> tuple[float, bool]:
        """Click the element of the current page with the lowercase `label`, and return (reward, terminated)."""
        if label == pages.BACK_TO_SEARCH.lower():
            self._show_results(None)
        elif self.product is None:
            self._click_on_results_page(label)
        elif self.detail_tab:
            self.detail_tab = None  # the only other button of a detail page is PREVIOUS
        elif label == pages.BUY_NOW.lower():
            reward = compute_reward(self.product, self.selected_options.values(), self.goal)
            self.success = reward == 1
            return reward, True
        else:
            self._click_on_product_page(label, self.product)
        return 0.0, False

    def _click_on_results_page(self, label: str) -> None:
        if label == pages.NEXT.lower():
            self._show_results(self.result_ids, self.page_number + 1)
        elif label == pages.PREVIOUS.lower():
            self._show_results(self.result_ids, self.page_number - 1)
        else:
            self.product = next(product for product in self.listed_products if product["asin"].lower() == label)

    def _click_on_product_page(self, label: str, product: Product) -> None:
        # A button's label takes precedence over an option value with the same text.
        if label in (pages.PREVIOUS.lower(), pages.NEXT.lower()):
            self._show_results(self.result_ids, self.page_number)
        elif label.title() in pages.DETAIL_TABS:
            self.detail_tab = label.title()
        else:
            option_name = _get_option_names_by_value(product)[label]
            self.selected_options[option_name] = label

    def _build_page(self) -> rendering.Page:
        instruction = self.goal.text
        if self.result_ids is None:
            return pages.build_search_page(instruction)
        if self.product is None:
            return pages.build_results_page(instruction, self.listed_products, self.page_number, len(self.result_ids))
        if self.detail_tab:
            return pages.build_detail_page(instruction, self.product, self.detail_tab)
        return pages.build_product_page(instruction, self.product, self.selected_options)

    def _get_observation(self) -> tuple[dict, dict]:
        page = self._build_page()
        self.actions = list_click_actions(page) or None  # the search page takes free text
        observation = {"image": rendering.render_screenshot(page), "text": rendering.render_text(page)}
        state = {
            "wanted": self.goal.product["asin"],
            "item": self.product["asin"] if self.product else None,
            "chosen": dict(self.selected_options),
        }
        info = {"state": state, "tasks": self.catalogue.label}
        if self.actions is None:
            info["actions_text"] = "search[keywords]"
        return observation, info

    def expert_action(self) -> str:
        """Search for the title of the goal's product, open it, select the goal's options and buy it."""
        target = self.goal.product
        if self.result_ids is None:
            query = " ".join(target["title"].split())
            return f"search[{query}]"
        if self.product is None:
            if any(product["asin"] == target["asin"] for product in self.listed_products):
                return format_click(target["asin"])
            has_next_page = self.page_number * RESULTS_PER_PAGE < len(self.result_ids)
            return format_click(pages.NEXT if has_next_page else pages.BACK_TO_SEARCH)
        if self.detail_tab or self.product["asin"] != target["asin"]:
            return format_click(pages.PREVIOUS)
        for name, value in self._get_target_options().items():
            if self.selected_options.get(name) != value:
                return f"click[{value}]"
        return format_click(pages.BUY_NOW)

    def _get_target_options(self) -> dict[str, str]:
        """Return option name -> value for those of the goal's options that its product offers."""
        option_names = _get_option_names_by_value(self.goal.product)
        target_options = {}
        for _, value in self.goal.options:
            if value in option_names:
                target_options[option_names[value]] = value
        return target_options

    def random_action(self) -> str:
        """Search for a random word of the instruction. This is for the search page, which has no action list."""
        keyword = self._sample_choice(self.goal.text.split())
        return f"search[{keyword}]"


def _get_option_names_by_value(product: Product) -> dict[str, str]:
    """Return option value -> option name. A value that several options share belongs to the last of them."""
    option_names = {}
    for name, values in product["options"].items():
        for value in values:
            option_names[value] = name
    return option_names
