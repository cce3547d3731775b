"""The library behind vldac's scripts. __init__.pyi lists its exports, each of which is imported on first use.

So a script that imports this module answers `--help` and reports mistakes before torch loads.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
