// A profiling tool, which counts the sums and the commits. Like mpiP it crashes unless it has seen MPI start.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int *counts;

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *given) {
    counts = calloc(2, sizeof *counts);
    return PMPI_Init_thread(argc, argv, wanted, given);
}

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    __atomic_add_fetch(&counts[0], 1, __ATOMIC_RELAXED);
    return PMPI_Allreduce(from, to, count, type, op, comm);
}

int MPI_Type_commit(MPI_Datatype *type) {
    __atomic_add_fetch(&counts[1], 1, __ATOMIC_RELAXED);
    return PMPI_Type_commit(type);
}

int MPI_Finalize(void) {
    printf("the tool saw %d sums and %d commits\n", counts[0], counts[1]);
    return PMPI_Finalize();
}
