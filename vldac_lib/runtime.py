"""The per-process objects that the components of a run share."""

from dataclasses import dataclass, field

from vldac_lib.distributed import ProcessGroup
from vldac_lib.profiler import Profiler


@dataclass(frozen=True)
class Runtime:
    """The default is a single process with a new profiler."""

    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    profiler: Profiler = field(default_factory=Profiler)
