"""Integrates pi across MPI ranks: spoolctl submit --cpus 2 --env OMP_NUM_THREADS=1 -- mpirun python mpi_pi.py"""

from mpi4py import MPI

STEPS = 100_000

world = MPI.COMM_WORLD
share = sum(4 / (1 + ((step + 0.5) / STEPS) ** 2) for step in range(world.rank, STEPS, world.size))
total = world.reduce(share / STEPS)
if world.rank == 0:
    print(f"{total:.6f} from {world.size} ranks")
