// A profiling tool, which stands in front of the library and counts the sums.
#include <mpi.h>
#include <stdio.h>

static int sums;

int MPI_Init_thread(int *argc, char ***argv, int wanted, int *given) { return PMPI_Init_thread(argc, argv, wanted, given); }

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    __atomic_add_fetch(&sums, 1, __ATOMIC_RELAXED);
    return PMPI_Allreduce(from, to, count, type, op, comm);
}

int MPI_Finalize(void) {
    printf("the tool saw %d sums\n", sums);
    return PMPI_Finalize();
}
