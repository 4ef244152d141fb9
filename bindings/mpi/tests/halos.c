// Exchanges strided halos on a ring and sums over it, for some seconds, and checks every number.
// usage: halos SECONDS
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 20000 };
static long field[2 * CELLS], ghosts[2][CELLS];

int main(int argc, char **argv) {
    int rank, size;
    long step = 0, sums[2] = {0, 0};
    MPI_Datatype face;
    MPI_Init(&argc, &argv), MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Type_vector(CELLS, 1, 2, MPI_LONG, &face), MPI_Type_commit(&face);
    const int beside[] = {(rank + size - 1) % size, (rank + 1) % size};
    for (double end = MPI_Wtime() + atof(argv[1]); !sums[1]; step++) {
        MPI_Request all[4];
        for (int i = 0; i < 2 * CELLS; i++) field[i] = step + i * size + rank;
        for (int side = 0; side < 2; side++) MPI_Irecv(ghosts[side], CELLS, MPI_LONG, beside[side], side, MPI_COMM_WORLD, &all[side]);
        for (int side = 0; side < 2; side++) MPI_Isend(field + side, 1, face, beside[!side], side, MPI_COMM_WORLD, &all[2 + side]);
        for (int i = 0; i < 4; i++) MPI_Wait(&all[i], MPI_STATUS_IGNORE);
        sums[0] = 0, sums[1] = MPI_Wtime() > end;
        for (int i = 0; i < 2 * CELLS; i++) sums[0] += ghosts[i % 2][i / 2] == step + i * size + beside[i % 2];
        MPI_Allreduce(MPI_IN_PLACE, sums, 2, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (sums[0] != 2L * CELLS * size) MPI_Abort(MPI_COMM_WORLD, 1);
        if (step == 3 && rank == 0) puts("at work"), fflush(stdout);
    }
    if (rank == 0) printf("%ld steps, all right\n", step);
    MPI_Type_free(&face);
    return MPI_Finalize();
}
