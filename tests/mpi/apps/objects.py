"""mpi4py: pickled objects, buffers and a window."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
left, right = (rank - 1) % size, (rank + 1) % size

for length in (0, 100, 3_000_000):
    got = world.sendrecv({"from": rank, "bytes": bytes([rank]) * length}, right, source=left)
    assert got == {"from": left, "bytes": bytes([left]) * length}
assert world.allgather(rank) == list(range(size))

numbers = array("d", [rank] * 10_000)
world.Allreduce(MPI.IN_PLACE, numbers)
assert set(numbers) == {size * (size - 1) / 2}

window = MPI.Win.Create(numbers, comm=world)
window.Fence()
mine = array("d", [rank])
window.Put(mine, right)
window.Fence()
assert numbers[0] == left
window.Free()

world.Barrier()
if rank == 0:
    print("passed")
