// `zcoll bench overlap --csv` through the MPI interface.
// usage: mpiexec -n 2 overlap        (docs/performance.md has the method)
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD
enum { SAMPLES = 31, ROW = 16, TRIAL = 20000 };
enum { ALLREDUCE, BCAST, HALO };
static int rank, ranks, kind, count;
static double *input, *output;
static MPI_Datatype face;

static void compute(double steps) {
    volatile double seed = 1;
    double value = seed;
    for (long step = 0; step < (long)steps; step++) value = value * 0.999 + 0.001;
    seed = value;
}

static void rest(double seconds) {
    long ns = seconds < 1e-6 ? 1000 : seconds * 1e9;
    nanosleep(&(struct timespec){ns / 1000000000, ns % 1000000000}, NULL);
}

static double sample(int has_call, void (*between)(double), double amount) {
    MPI_Request requests[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Status statuses[2];
    for (int i = 0; i < (kind == HALO ? 2 : 1) * count; i++) input[i] = rank + 1, output[i] = 0;
    MPI_Barrier(WORLD);
    double took = -MPI_Wtime();
    if (has_call && kind == ALLREDUCE) MPI_Iallreduce(input, output, count, MPI_DOUBLE, MPI_SUM, WORLD, requests);
    if (has_call && kind == BCAST) MPI_Ibcast(rank ? output : input, count, MPI_DOUBLE, 0, WORLD, requests);
    if (has_call && kind == HALO) {
        MPI_Irecv(output, 1, face, (rank + ranks - 1) % ranks, 0, WORLD, &requests[0]);
        MPI_Isend(input, 1, face, (rank + 1) % ranks, 0, WORLD, &requests[1]);
    }
    between(amount);
    MPI_Waitall(2, requests, statuses);
    took += MPI_Wtime();
    MPI_Allreduce(MPI_IN_PLACE, &took, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return took;
}

static int rising(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double middle(double *times) {
    qsort(times, SAMPLES, sizeof *times, rising);
    return times[SAMPLES / 2];
}

static double median(int has_call, void (*between)(double), double amount) {
    double times[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) times[i] = sample(has_call, between, amount);
    return middle(times);
}

static void measure(const char *name) {
    double call = median(1, compute, 0), times[5][SAMPLES];
    double asked = 2 * call - median(0, rest, call), steps = TRIAL * call / median(0, compute, TRIAL);
    for (int i = 0; i < SAMPLES; i++) {
        times[0][i] = sample(1, compute, 0);
        for (int has_call = 0; has_call < 2; has_call++) times[1 + has_call][i] = sample(has_call, compute, steps);
        for (int has_call = 0; has_call < 2; has_call++) times[3 + has_call][i] = sample(has_call, rest, asked);
    }
    int expected[] = {ranks * (ranks + 1) / 2, rank > 0, (rank + ranks - 1) % ranks + 1};
    if (output[0] != expected[kind]) MPI_Abort(WORLD, 1);
    call = middle(times[0]);
    double hidden = (call + middle(times[3]) - middle(times[4])) / call;
    if (rank == 0)
        printf("%s,%d,%.0f,%.3f,%.3f\n", name, 8 * count, call * 1e9, hidden < 0 ? 0 : hidden > 1 ? 1 : hidden,
               middle(times[2]) / (call + middle(times[1])));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    prctl(PR_SET_TIMERSLACK, 1);
    if (rank == 0) puts("call,bytes,call_ns,hidden,with_computing");
    for (kind = ALLREDUCE; kind <= HALO; kind++) {
        for (count = 8 << 10; count <= 2 << 20; count *= 4) {
            input = malloc(16 * (size_t)count), output = malloc(16 * (size_t)count);
            MPI_Type_vector(count / ROW, ROW, 2 * ROW, MPI_DOUBLE, &face), MPI_Type_commit(&face);
            measure((const char *[]){"allreduce", "bcast", "halo"}[kind]);
            MPI_Type_free(&face), free(input), free(output);
        }
    }
    return MPI_Finalize();
}
