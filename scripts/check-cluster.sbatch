#!/bin/bash
# Checks a cluster's results and then its links:  sbatch --nodes 16 scripts/check-cluster.sbatch
# `zcoll` has to be on PATH. REQUIRE=tcp suits a cluster with no RDMA, and MPI=pmix a Slurm without PMI-2.
#SBATCH --job-name=zcoll-check
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:20:00
set -euo pipefail

srun --mpi="${MPI:-pmi2}" zcoll check --require "${REQUIRE:-verbs}"
srun --mpi="${MPI:-pmi2}" zcoll bench pairs
