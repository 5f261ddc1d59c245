"""Poisson's equation on a square, by PETSc's conjugate gradients."""

import time

from petsc4py import PETSc

SIDE, SOLVES = 96, 60

matrix = PETSc.Mat().createAIJ([SIDE * SIDE] * 2, nnz=(5, 2))
for row in range(*matrix.getOwnershipRange()):
    y, x = divmod(row, SIDE)
    matrix[row, row] = 4
    for i, j in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
        if 0 <= i < SIDE and 0 <= j < SIDE:
            matrix[row, j * SIDE + i] = -1
matrix.assemble()
solution, load = matrix.createVecs()
load.set(1)

solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(rtol=1e-10)
solver.solve(load, solution)
start = time.perf_counter()
for _ in range(SOLVES):
    solver.solve(load, solution)
seconds = time.perf_counter() - start

residual = (matrix * solution - load).norm() / load.norm()
verdict = "converged" if solver.getConvergedReason() > 0 and residual < 1e-8 else "wrong"
PETSc.Sys.Print(f"{verdict} seconds {seconds} norm {solution.norm()}")
