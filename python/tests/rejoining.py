"""Run under `weft run --restart 1`. Rank 0 dies once, and all meet again."""

import os
import signal

import weft

world = weft.join()
if os.environ["WEFT_RESTARTS"] == "0":
    world.allgather_object(None)
    if world.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    world = world.rejoin()
with world:
    print(world.allgather_object(os.environ["WEFT_RESTARTS"]))
