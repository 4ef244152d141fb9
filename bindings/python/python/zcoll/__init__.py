"""Zero-copy collectives on any buffer or DLPack array. A strided view is its own datatype.

comm = zcoll.world()
comm.allreduce(grid[:, :, 0])
"""

from ._arrays import empty
from ._call import Status
from ._comm import Comm
from ._request import Request, wait_all, wait_any
from ._window import Window
from ._zcoll import Error, Mismatch, RankLost, Timeout

__all__ = [
    "Comm",
    "Error",
    "Mismatch",
    "RankLost",
    "Request",
    "Status",
    "Timeout",
    "Window",
    "empty",
    "wait_all",
    "wait_any",
    "world",
]

world = Comm.world
