"""A rank dies, the others raise, and the next attempt starts from the same store.

torchrun --standalone --nproc-per-node 2 --max-restarts 1 bindings/python/tests/torch_restart.py
"""

import os
import signal
import sys

import torch
import torch.distributed as dist

# The agent must not end the survivor before it has seen the error.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.init_process_group("zcoll")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
loss = model(torch.ones(4)).sum()
dist.barrier()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    loss.backward()
except RuntimeError as error:
    sys.exit(f"the survivor raised: {str(error).splitlines()[0]}")
print(f"restart: attempt {os.environ['TORCHELASTIC_RESTART_COUNT']} passed")
