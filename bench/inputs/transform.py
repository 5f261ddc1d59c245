"""FFTs in three dimensions and back. mpi4py-fft transposes by MPI_Alltoallw on subarrays."""

import numpy as np
from mpi4py import MPI
from mpi4py_fft import PFFT, newDistArray

SHAPE, PAIRS = (64, 64, 64), 100

world = MPI.COMM_WORLD
fft = PFFT(world, SHAPE, dtype=complex, planner_effort="FFTW_ESTIMATE")
field = newDistArray(fft, False)
field[:] = np.random.default_rng(4711).random(SHAPE)[field.local_slice()]
# Weighted by position, so that a block in the wrong place changes the norm.
weights = np.arange(np.prod(SHAPE)).reshape(SHAPE)[fft.local_slice(True)]
norm = world.allreduce(float(np.sum(weights * np.abs(fft.forward(field)) ** 2))) ** 0.5

start = MPI.Wtime()
restored = field
for _ in range(PAIRS):
    restored = fft.backward(fft.forward(restored))
seconds = MPI.Wtime() - start

verdict = "restored" if world.allreduce(np.allclose(restored, field), MPI.LAND) else "wrong"
if world.rank == 0:
    print(f"{verdict} seconds {seconds} norm {norm}")
