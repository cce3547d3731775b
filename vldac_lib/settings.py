"""How a setting is declared and checked: bounds as field metadata, and types. A plain field is unbounded."""

import math
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from vldac_lib.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Bounds:
    """The interval from 0 to `maximum`, of finite numbers."""

    includes_zero: bool
    maximum: float

    def __contains__(self, value: float) -> bool:
        if value == 0:
            return self.includes_zero
        return 0 < value <= self.maximum and value != math.inf

    def __str__(self) -> str:
        lower_bound = "0 or more" if self.includes_zero else "above 0"
        upper_bound = "finite" if self.maximum == math.inf else f"at most {self.maximum}"
        return f"{lower_bound} and {upper_bound}"


def positive(default: T, maximum: float = math.inf, resumable: bool = False, adjustable: bool = False) -> T:
    """Declare a number, or a tuple of numbers, above 0. The two options are as in the functions of their names."""
    bounds = Bounds(includes_zero=False, maximum=maximum)
    return field(default=default, metadata={"bounds": bounds, "resumable": resumable, "adjustable": adjustable})


def non_negative(default: T, maximum: float = math.inf, resumable: bool = False, adjustable: bool = False) -> T:
    """Like `positive`, for numbers of 0 or more."""
    bounds = Bounds(includes_zero=True, maximum=maximum)
    return field(default=default, metadata={"bounds": bounds, "resumable": resumable, "adjustable": adjustable})


def resumable(default: T) -> T:
    """Declare a setting that `--resume` may change, and that reports ignore, because it does not affect results."""
    return field(default=default, metadata={"resumable": True})


def adjustable(default: T) -> T:
    """Declare a setting that `--resume` may change although it affects results. The run records the change."""
    return field(default=default, metadata={"adjustable": True})


def get_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def get_setting_types(config_class: type) -> dict[str, Any]:
    type_hints = get_type_hints(config_class)
    return {setting.name: type_hints[setting.name] for setting in fields(config_class)}


def get_resumable_settings(config_class: type) -> list[str]:
    return [setting.name for setting in fields(config_class) if setting.metadata.get("resumable")]


def get_adjustable_settings(config_class: type) -> list[str]:
    return [setting.name for setting in fields(config_class) if setting.metadata.get("adjustable")]


def describe_type(type_hint: Any) -> str:
    if type(type_hint) is type:
        return type_hint.__name__
    return str(type_hint).removeprefix("typing.")


def is_union(type_hint: Any) -> bool:
    return get_origin(type_hint) in (Union, UnionType)


def _has_type(value: Any, type_hint: Any) -> bool:
    """Return whether `value` matches `type_hint`. Types that no built-in setting has are not checked."""
    arguments = get_args(type_hint)
    if is_union(type_hint):
        return any(_has_type(value, argument) for argument in arguments)
    if get_origin(type_hint) is Literal:
        return value in arguments
    if get_origin(type_hint) is tuple and arguments[-1] is Ellipsis:
        return isinstance(value, tuple) and all(_has_type(item, arguments[0]) for item in value)
    if type_hint is float:
        return isinstance(value, int | float)
    if type_hint in (int, bool, str, NoneType):
        return isinstance(value, type_hint)
    return True


def check_types_and_bounds(config: Any) -> None:
    """Raise `UsageError` for the first field of the dataclass `config` whose value is invalid."""
    types = get_setting_types(type(config))
    for setting in fields(config):
        flag = get_flag(setting.name)
        value = getattr(config, setting.name)
        if not _has_type(value, types[setting.name]):
            raise UsageError(f"{flag} is {value!r}; it must be {describe_type(types[setting.name])}.")
        bounds = setting.metadata.get("bounds")
        if bounds is None or value is None:
            continue
        numbers = value if isinstance(value, tuple) else (value,)
        for number in numbers:
            if number not in bounds:
                raise UsageError(f"{flag} is {number}; it must be {bounds}.")
