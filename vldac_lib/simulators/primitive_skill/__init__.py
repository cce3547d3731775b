"""VAGEN's PrimitiveSkill tasks on ManiSkill 3: a Franka arm picks, places and pushes at millimetre coordinates.

Lengths are in millimetres throughout this package, and are converted to metres where they are passed to ManiSkill.
"""

from vldac_lib.simulators.primitive_skill.env import PrimitiveSkill

__all__ = ["PrimitiveSkill"]
