"""Run under torchrun. On the first attempt, rank 1 dies in the middle of the job."""

import os
import signal

import torch
import torch.distributed as dist

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("weft")
for step in range(10):
    if (attempt, step, dist.get_rank()) == (0, 5, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total := torch.ones(1))
os.write(1, f"attempt {attempt} counted {total.item():.0f}\n".encode())
