"""Zero-copy collectives on any buffer or DLPack array. A strided view is its own datatype.

comm = zcoll.world()
comm.allreduce(grid[:, :, 0])
"""

from ._arrays import empty
from ._call import Status
from ._comm import Comm
from ._request import Request, wait_all, wait_any
from ._window import Window
from ._zcoll import VERSION, Error, Mismatch, RankLost, Timeout

__all__ = [
    "VERSION",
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

__version__ = VERSION.split()[0]

world = Comm.world
