/* Short calls through MPI, for benches/instructions/run to count. It runs on two ranks. */
#include <mpi.h>
#include <stdio.h>

enum { BATCHES = 7, CALLS = 100 };

#define CASES(X) \
    X("barrier", MPI_Barrier(W)) \
    X("allreduce", MPI_Allreduce(a, b, 1, MPI_DOUBLE, MPI_SUM, W)) \
    X("allreduce of changing length", MPI_Allreduce(a, b, 1 + i % 25, MPI_DOUBLE, MPI_SUM, W)) \
    X("bcast", MPI_Bcast(a, 1, MPI_DOUBLE, i % 2, W)) \
    X("bcast of a vector type", MPI_Bcast(a, 1, strided, i % 2, W)) \
    X("reduce", MPI_Reduce(a, b, 1, MPI_DOUBLE, MPI_SUM, i % 2, W)) \
    X("allgather", MPI_Allgather(a, 1, MPI_DOUBLE, b, 1, MPI_DOUBLE, W)) \
    X("alltoall", MPI_Alltoall(a, 1, MPI_DOUBLE, b, 1, MPI_DOUBLE, W)) \
    X("alltoallv", MPI_Alltoallv(a, ones, places, MPI_DOUBLE, b, ones, places, MPI_DOUBLE, W)) \
    X("iallreduce and wait", MPI_Iallreduce(a, b, 1, MPI_DOUBLE, MPI_SUM, W, pair); MPI_Wait(pair, MPI_STATUS_IGNORE)) \
    X("send and recv", MPI_Send(a, 1, MPI_DOUBLE, peer, 0, W); MPI_Recv(b, 1, MPI_DOUBLE, peer, 0, W, MPI_STATUS_IGNORE)) \
    X("sendrecv", MPI_Sendrecv(a, 1, MPI_DOUBLE, peer, 0, b, 1, MPI_DOUBLE, peer, 0, W, MPI_STATUS_IGNORE)) \
    X("irecv, isend and waitall", MPI_Irecv(b, 1, MPI_DOUBLE, peer, 0, W, pair); \
      MPI_Isend(a, 1, MPI_DOUBLE, peer, 0, W, pair + 1); MPI_Waitall(2, pair, statuses)) \
    X("empty iprobe", MPI_Iprobe(peer, 9, W, &flag, MPI_STATUS_IGNORE))

#define W MPI_COMM_WORLD
#define NAME(name, calls) name,
#define RUN(name, calls) \
    if (which == number++) \
        for (int i = 0; i < CALLS; i++) { calls; }

static const char *names[] = {CASES(NAME)};
static const int ones[] = {1, 1}, places[] = {0, 1};
static double a[64], b[64];
static MPI_Datatype strided;
static MPI_Status *volatile statuses = MPI_STATUSES_IGNORE;

/* Callgrind counts only within this function, and writes its count each time that it returns. */
__attribute__((noipa)) void counted_batch(unsigned which, int peer) {
    MPI_Request pair[2];
    unsigned number = 0;
    int flag;
    CASES(RUN)
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(W, &rank);
    MPI_Type_vector(4, 1, 2, MPI_DOUBLE, &strided);
    MPI_Type_commit(&strided);
    for (unsigned which = 0; which < sizeof names / sizeof *names; which++)
        for (int batch = 0; batch < BATCHES; batch++) {
            MPI_Barrier(W);
            counted_batch(which, 1 - rank);
            if (rank == 0) printf("batch,%s,%d\n", names[which], CALLS);
        }
    MPI_Type_free(&strided);
    return MPI_Finalize();
}
