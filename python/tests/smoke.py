"""Run under `weft run`. It needs nothing but the package."""

import asyncio
from array import array

import weft


async def pass_on(world):
    got = array("i", [-1])
    send = world.isend(array("i", [world.rank]), (world.rank + 1) % world.size)
    await asyncio.gather(send, world.irecv(got))
    return got[0]


with weft.join() as world:
    assert list(world.allreduce(array("d", [1, 0.5]))) == [world.size, world.size / 2]
    assert asyncio.run(pass_on(world)) == (world.rank - 1) % world.size
    with world.worker.expose(bytes([world.rank]), write=False) as region:
        keys = world.allgather_object(region.key)
        for rank, key in enumerate(keys):
            assert world.peer(rank).get(bytearray(1), key) == bytes([rank])
        world.barrier()
    print(f"rank {world.rank} of {world.size} is well")
