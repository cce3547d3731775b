"""Navigation: walk to a named object in AI2-THOR 5."""

from vldac_lib.simulators.navigation.env import Navigation

__all__ = ["Navigation"]
