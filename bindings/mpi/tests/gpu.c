// Buffers on a GPU, in a program that loads the driver only after its first collective. The MPI itself need not know of GPUs.
// usage: gpu DRIVER
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
// Every argument of these functions of the driver is an integer or an address.
#define CUDA(name, ...) EXPECT(((int (*)())dlsym(driver, name))(__VA_ARGS__) == 0)

enum { COUNT = 200000, MOST_RANKS = 4 };

static void *driver;
static int rank, size;
static double seen[2 * COUNT * MOST_RANKS];

static void transfer(void *to, const void *from, size_t count) {
    CUDA("cuMemcpyAsync", to, from, count * sizeof(double), NULL);
    CUDA("cuStreamSynchronize", NULL);
}

// Puts first + i in every other double, and -1 in the gaps.
static double *spaced_from(double first, int count) {
    double *memory;
    CUDA("cuMemAlloc_v2", &memory, 2 * count * sizeof(double));
    for (int i = 0; i < count; i++) seen[2 * i] = first + i, seen[2 * i + 1] = -1;
    return transfer(memory, seen, 2 * count), memory;
}

static int holds(const double *memory, double first, double step, int count) {
    transfer(seen, memory, 2 * count);
    for (int i = 0; i < count; i++)
        if (seen[2 * i] != first + step * i || seen[2 * i + 1] != -1) return 0;
    return 1;
}

static void collectives(MPI_Datatype spaced, int count) {
    double *own = spaced_from(rank, count), *result = spaced_from(0, count), *all = spaced_from(count * size * rank, count * size);
    MPI_Request request;
    MPI_Allreduce(own, result, count, spaced, MPI_SUM, WORLD);
    EXPECT(holds(result, size * (size - 1) / 2, size, count));
    MPI_Ibcast(own, count, spaced, 1, WORLD, &request), MPI_Wait(&request, IGNORE);
    EXPECT(holds(own, 1, 1, count));
    MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, count, spaced, WORLD);
    for (int from = 0; from < size; from++) EXPECT(holds(all + 2 * count * from, count * (size * from + rank), 1, count));
}

static void messages(MPI_Datatype spaced, int count) {
    int right = (rank + 1) % size, left = (rank + size - 1) % size, position = 0;
    double *own = spaced_from(rank, count), *room = spaced_from(0, count), *on_host = malloc(count * sizeof(double));
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Irecv(room, count, spaced, left, 0, WORLD, &requests[0]);
    MPI_Isend(own, count, spaced, right, 0, WORLD, &requests[1]);
    MPI_Waitall(2, requests, statuses);
    EXPECT(holds(room, left, 1, count));
    MPI_Sendrecv(own, count, spaced, right, 1, on_host, count, MPI_DOUBLE, left, 1, WORLD, IGNORE);
    EXPECT(on_host[0] == left && on_host[count - 1] == left + count - 1);
    MPI_Sendrecv_replace(room, count, spaced, left, 2, right, 2, WORLD, IGNORE);
    EXPECT(holds(room, rank, 1, count));
    // The packed bytes are on the GPU too.
    double *packed = spaced_from(0, count), *copy = spaced_from(0.5, count);
    MPI_Pack(own, count, spaced, packed, count * sizeof(double), &position, WORLD);
    position = 0, MPI_Unpack(packed, count * sizeof(double), &position, copy, count, spaced, WORLD);
    EXPECT(holds(copy, rank, 1, count));
    free(on_host);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    EXPECT(argc == 2 && 2 <= size && size <= MOST_RANKS);
    int ranks = 1, flags, is_active;
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, WORLD);
    EXPECT((driver = dlopen(argv[1], RTLD_NOW)));
    CUDA("cuInit", 0);
    // zcoll makes no context of its own.
    MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_MAX, WORLD);
    CUDA("cuDevicePrimaryCtxGetState", 0, &flags, &is_active);
    EXPECT(ranks == size && !is_active);
    void *context;
    CUDA("cuDevicePrimaryCtxRetain", &context, 0);
    CUDA("cuCtxPushCurrent_v2", context);

    MPI_Datatype spaced;
    MPI_Type_create_resized(MPI_DOUBLE, 0, 2 * sizeof(double), &spaced), MPI_Type_commit(&spaced);
    const int counts[] = {1, 1, 1, 700, COUNT};
    for (int each = 0; each < 5; each++) collectives(spaced, counts[each]), messages(spaced, counts[each]);
    // A short call of a predefined type, which comes again and again.
    double *sum = spaced_from(1, 1);
    for (int turn = 0; turn < 4; turn++) MPI_Allreduce(MPI_IN_PLACE, sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    EXPECT(holds(sum, size * size * size * size, 0, 1));
    MPI_Type_free(&spaced);
    if (rank == 0) puts("gpu: passed");
    return MPI_Finalize();
}
