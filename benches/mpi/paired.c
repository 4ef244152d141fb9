// Times every collective of the host MPI against the preloaded library, sample by sample in one
// process, so that both meet the same core placement. Both must give the same bytes.
// usage: mpiexec -n N env LD_PRELOAD=zcoll.so paired [OPERATION...]
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define F64 MPI_DOUBLE
enum { MAX_RANKS = 256, MAX_SAMPLES = 101, HOST = 0, OURS = 1 };
static int rank, ranks, side, n, turn; // n doubles for each rank
static int counts[MAX_RANKS], places[MAX_RANKS], mine[MAX_RANKS], ones[MAX_RANKS];
static double *in, *out;
static void *host;

// The function of that name in the host's library, or the first in the process.
#define CALL(name, ...) ({ \
    static __typeof__(&MPI_##name) both[2]; \
    if (!both[HOST]) both[HOST] = dlsym(host, "MPI_" #name), both[OURS] = dlsym(RTLD_DEFAULT, "MPI_" #name); \
    both[side](__VA_ARGS__); })
#define WAIT(name, ...) ({ MPI_Request request; CALL(name, __VA_ARGS__, &request); CALL(Wait, &request, MPI_STATUS_IGNORE); })
static int root(void) { return turn++ % ranks; }

static void barrier(void) { CALL(Barrier, WORLD); }
static void bcast(void) { CALL(Bcast, out, n, F64, root(), WORLD); }
static void reduce(void) { CALL(Reduce, in, out, n, F64, MPI_SUM, root(), WORLD); }
static void allreduce(void) { CALL(Allreduce, in, out, n, F64, MPI_SUM, WORLD); }
static void scan(void) { CALL(Scan, in, out, n, F64, MPI_SUM, WORLD); }
static void reduce_scatter(void) { CALL(Reduce_scatter_block, in, out, n, F64, MPI_SUM, WORLD); }
static void gather(void) { CALL(Gather, in, n, F64, out, n, F64, root(), WORLD); }
static void scatter(void) { CALL(Scatter, in, n, F64, out, n, F64, root(), WORLD); }
static void allgather(void) { CALL(Allgather, in, n, F64, out, n, F64, WORLD); }
static void alltoall(void) { CALL(Alltoall, in, n, F64, out, n, F64, WORLD); }
static void gatherv(void) { CALL(Gatherv, in, counts[rank], F64, out, counts, places, F64, root(), WORLD); }
static void scatterv(void) { CALL(Scatterv, in, counts, places, F64, out, counts[rank], F64, root(), WORLD); }
static void allgatherv(void) { CALL(Allgatherv, in, counts[rank], F64, out, counts, places, F64, WORLD); }
static void alltoallv(void) { CALL(Alltoallv, in, counts, places, F64, out, mine, places, F64, WORLD); }
static void iallreduce(void) { WAIT(Iallreduce, in, out, n, F64, MPI_SUM, WORLD); }
static void ibcast(void) { WAIT(Ibcast, out, n, F64, root(), WORLD); }
static void ialltoall(void) { WAIT(Ialltoall, in, n, F64, out, n, F64, WORLD); }

// Particle codes send other counts at every step.
static void alltoallv_changing(void) {
    int to[MAX_RANKS], from[MAX_RANKS], step = turn++;
    for (int p = 0; p < ranks; p++) to[p] = n - (step + rank + 2 * p) % 61 * n / 122, from[p] = n - (step + p + 2 * rank) % 61 * n / 122;
    CALL(Alltoallv, in, to, places, F64, out, from, places, F64, WORLD);
}

// A halo on a ring: every third double, to and from both neighbours.
static MPI_Comm ring;
static MPI_Datatype faces[2];
static void halo(void) {
    MPI_Aint at[2] = {0, sizeof(double)};
    CALL(Neighbor_alltoallw, in, ones, at, faces, out, ones, at, faces, ring);
}

// What a library does with the communicator that it is given.
static void dup_use_free(void) {
    MPI_Comm comm;
    CALL(Comm_dup, WORLD, &comm);
    CALL(Allreduce, in, out, n, F64, MPI_SUM, comm);
    CALL(Comm_free, &comm);
}

// Point-to-point calls, which run when they or `messages` are named.
static int beside(int step) { return (rank + ranks + step) % ranks; }
static void pingpong(void) {
    for (int half = 0; half < 2 && (rank ^ 1) < ranks; half++)
        half == rank % 2 ? CALL(Send, in, n, F64, rank ^ 1, 0, WORLD) : CALL(Recv, out, n, F64, rank ^ 1, 0, WORLD, MPI_STATUS_IGNORE);
}
static void sendrecv(void) { CALL(Sendrecv, in, n, F64, beside(1), 0, out, n, F64, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE); }
static void swap(int pieces, int apart, int count, MPI_Datatype type) {
    MPI_Request requests[8];
    for (int i = 0; i < pieces; i++) CALL(Irecv, out + i * apart, count, type, beside(i % 2 ? 1 : -1), i, WORLD, &requests[i]);
    for (int i = 0; i < pieces; i++) CALL(Isend, in + i * apart, count, type, beside(i % 2 ? -1 : 1), i, WORLD, &requests[pieces + i]);
    CALL(Waitall, 2 * pieces, requests, MPI_STATUSES_IGNORE);
}
static MPI_Datatype rows; // runs of 8 doubles, 24 apart
static int row(void) { return n < 8 ? n : 8; }
static void isend_packed(void) { swap(4, n, n, F64); }
static void isend_strided(void) { swap(2, 1, 1, faces[0]); }
static void isend_rows(void) { swap(2, row(), 1, rows); }

// What real programs do, and a loop over one call does not. These run when they or `habits` are named.
static MPI_Datatype fresh(void) { // As BLACS makes one for each message: a part of a matrix, or a triangle.
    MPI_Datatype type;
    int step = turn++, columns = n < 16 ? 1 : 8 + step % 8, lengths[16], starts[16];
    for (int c = 0; c < columns; c++) lengths[c] = 1 + (n - 1) / columns * (c + 1) / columns, starts[c] = c * (2 * n / columns);
    step % 2 ? CALL(Type_indexed, columns, lengths, starts, F64, &type) : CALL(Type_vector, columns, n / columns, 2 * n / columns, F64, &type);
    return CALL(Type_commit, &type), type;
}
#define WITH_FRESH(name, call) static void name(void) { MPI_Datatype type = fresh(); call; CALL(Type_free, &type); }
WITH_FRESH(fresh_bcast, CALL(Bcast, out, 1, type, turn / 2 % ranks, WORLD))
WITH_FRESH(fresh_sendrecv, CALL(Sendrecv, in, 1, type, beside(1), 0, out, 1, type, beside(-1), 0, WORLD, MPI_STATUS_IGNORE))
WITH_FRESH(fresh_pack, CALL(Pack, in, 1, type, out, 8 * n, &(int){0}, WORLD))
static void changing_calls(void) {
    int step = turn++, count = n + step % 13;
    CALL(Bcast, out, count, MPI_INT16_T, step % ranks, step % 2 ? WORLD : ring);
    CALL(Allreduce, in, out, count, MPI_UINT8_T, step % 3 ? MPI_BOR : MPI_BXOR, step % 2 ? ring : WORLD);
}
enum { MANY = 128 };
static void many_requests(void) {
    MPI_Request requests[MANY];
    for (int i = 0; i < MANY; i++) CALL(Irecv, (char *)out + i % (8 * n), i < 8 * n, MPI_BYTE, beside(-1), i, WORLD, &requests[i]);
    for (int i = 0; i < MANY; i++) CALL(Send, (char *)in + i % (8 * n), i < 8 * n, MPI_BYTE, beside(1), i, WORLD);
    for (int i = 0, index; i < MANY; i++) CALL(Waitany, MANY, requests, &index, MPI_STATUS_IGNORE);
}
static void polling(void) {
    MPI_Request requests[8];
    int flag, index;
    for (int i = 0; i < 8; i++) CALL(Irecv, out, 0, F64, rank, i, WORLD, &requests[i]);
    for (int i = 0; i < 50; i++) CALL(Iprobe, MPI_ANY_SOURCE, 99, WORLD, &flag, MPI_STATUS_IGNORE), CALL(Testany, 8, requests, &index, &flag, MPI_STATUS_IGNORE);
    for (int i = 0; i < 8; i++) CALL(Send, in, 0, F64, rank, i, WORLD);
    CALL(Waitall, 8, requests, MPI_STATUSES_IGNORE);
}

#define OPERATION(name, sizes) {#name, name, sizes, "collectives"}
#define MESSAGE(name) {#name, name, 5, "messages"}
#define HABIT(name, sizes) {#name, name, sizes, "habits"}
static const struct { const char *name; void (*run)(void); int sizes; const char *group; } operations[] = {
    OPERATION(barrier, 1), OPERATION(bcast, 5), OPERATION(reduce, 5), OPERATION(allreduce, 5), OPERATION(scan, 5),
    OPERATION(reduce_scatter, 5), OPERATION(gather, 5), OPERATION(scatter, 5), OPERATION(allgather, 5),
    OPERATION(alltoall, 5), OPERATION(gatherv, 5), OPERATION(scatterv, 5), OPERATION(allgatherv, 5),
    OPERATION(alltoallv, 5), OPERATION(alltoallv_changing, 5), OPERATION(iallreduce, 5), OPERATION(ibcast, 5),
    OPERATION(ialltoall, 5), OPERATION(halo, 5), OPERATION(dup_use_free, 1),
    MESSAGE(pingpong), MESSAGE(sendrecv), MESSAGE(isend_packed), MESSAGE(isend_strided), MESSAGE(isend_rows),
    HABIT(fresh_bcast, 4), HABIT(fresh_sendrecv, 4), HABIT(fresh_pack, 4), HABIT(changing_calls, 3), HABIT(many_requests, 1), HABIT(polling, 1),
};
static const int lengths[] = {1, 64, 1024, 16384, 262144};

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }
static size_t doubles(void) { return (size_t)n * (ranks + 3); }
static void fill(void) { for (size_t i = 0; i < doubles(); i++) in[i] = i % 1000 + rank, out[i] = i % 7 - rank; }

static void check(void (*run)(void), const char *name) {
    double *hosts = malloc(doubles() * sizeof(double));
    for (side = HOST; side <= OURS; side++) {
        fill(), turn = 0, run();
        if (side == HOST) memcpy(hosts, out, doubles() * sizeof(double));
    }
    // Off the root, a host may leave anything in a reduction's output.
    if ((run != reduce || !rank) && memcmp(hosts, out, doubles() * sizeof(double)))
        fprintf(stderr, "paired: rank %d: %s of %d doubles differs\n", rank, name, n), MPI_Abort(WORLD, 1);
    free(hosts);
}

// Each side's first calls are untimed, so that it is awake and warm when its sample starts.
static double sample(void (*run)(void), int which, int calls) {
    side = which, turn = 0, run(), side = HOST, barrier();
    for (size_t i = 0; i < doubles(); i += 8) in[i] += 1, out[i] += 1;
    barrier(), side = which;
    double took = -MPI_Wtime();
    for (int i = 0; i < calls; i++) run();
    took = (took + MPI_Wtime()) / calls, side = HOST;
    CALL(Allreduce, MPI_IN_PLACE, &took, 1, F64, MPI_MAX, WORLD);
    return took;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &ranks);
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "MPI_Get_library_version"), &library);
    host = dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    int samples = getenv("SAMPLES") ? atoi(getenv("SAMPLES")) : 31;
    if (!host || ranks > MAX_RANKS || samples < 1 || samples > MAX_SAMPLES) MPI_Abort(WORLD, 2);
    MPI_Cart_create(WORLD, 1, &ranks, (int[]){1}, 0, &ring);
    if (!rank) puts("operation,bytes,host_ns,ours_ns,speedup");
    for (size_t o = 0; o < sizeof operations / sizeof *operations; o++) {
        int wanted = argc == 1 && !strcmp(operations[o].group, "collectives");
        for (int a = 1; a < argc; a++) wanted |= !strcmp(argv[a], operations[o].name) || !strcmp(argv[a], operations[o].group);
        for (int s = 0; wanted && s < operations[o].sizes; s++) {
            n = lengths[s], in = malloc(doubles() * sizeof(double)), out = malloc(doubles() * sizeof(double));
            for (int p = 0; p < ranks; p++) counts[p] = n - p % 2 * n / 4, places[p] = p * n, ones[p] = ones[1] = 1;
            for (int p = 0; p < ranks; p++) mine[p] = counts[rank];
            MPI_Type_vector(n, 1, 3, F64, &faces[0]), MPI_Type_commit(&faces[0]), faces[1] = faces[0];
            MPI_Type_vector(n / row(), row(), 3 * row(), F64, &rows), MPI_Type_commit(&rows);
            check(operations[o].run, operations[o].name);
            double times[2][MAX_SAMPLES], ratios[MAX_SAMPLES];
            for (int i = 0; i < samples; i++) {
                for (int k = 0; k < 2; k++) times[(i + k) % 2][i] = sample(operations[o].run, (i + k) % 2, n <= 1024 ? 20 : 1);
                ratios[i] = times[HOST][i] / times[OURS][i];
            }
            for (int k = 0; k < 3; k++) qsort(k < 2 ? times[k] : ratios, samples, sizeof(double), ascending);
            if (!rank) printf("%s,%d,%.0f,%.0f,%.3f\n", operations[o].name, 8 * n, 1e9 * times[HOST][samples / 2],
                              1e9 * times[OURS][samples / 2], ratios[samples / 2]), fflush(stdout);
            MPI_Type_free(&faces[0]), MPI_Type_free(&rows), free(in), free(out);
        }
    }
    return MPI_Finalize();
}
