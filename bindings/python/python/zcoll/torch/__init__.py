"""The `torch.distributed` backend `zcoll`, for CPU and CUDA tensors. Importing this module registers it.

torch.distributed.init_process_group("zcoll")
"""

import torch
import torch.distributed as dist

if not hasattr(dist, "BackendBase"):
    raise ImportError(f"zcoll's backend needs PyTorch 2.16 or later, and this is {torch.__version__}; upgrade it")

from ._backend import Backend

__all__ = ["Backend", "register"]


def register() -> None:
    """Makes the name `zcoll` known to PyTorch. It is the package's entry point there."""
    if "zcoll" not in dist.Backend.backend_list:
        dist.Backend.register_backend("zcoll", Backend.create, extended_api=True, devices=["cpu", "cuda"])


register()
