"""One program over many shards, on threads or on a Dask cluster.

`device.py` and `packed.py` run each op on every component. `mapped.py` runs a whole compiled function on every shard.
Both stand on a backend, `threads.py` or `cluster.py`; only the latter imports Dask.
"""

from autodiff.parallel.device import ParallelDevice
from autodiff.parallel.mapped import data_parallel

__all__ = ["ParallelDevice", "data_parallel"]
