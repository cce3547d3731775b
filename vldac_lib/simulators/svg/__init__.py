"""SVG: reproduce a target image as an SVG drawing."""

from vldac_lib.simulators.svg.env import Svg

__all__ = ["Svg"]
