// What the standard says of the calls that the library takes. It passes with and without the library.
// usage: semantics [mismatch|gpu LIBRARY]
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(WORLD, 1)))
enum { MOST = 8 };
static int rank, size;

static MPI_Datatype committed(MPI_Datatype type) {
    MPI_Type_commit(&type);
    return type;
}

// Ranks describe one stream as doubles, as bytes, as a packed buffer, and by absolute addresses.
static void one_stream_in_many_types(void) {
    for (int way = 0; way < 4; way++) {
        double values[2] = {rank == 0 ? 1.5 : 0, rank == 0 ? 2.5 : 0}, packed[2];
        MPI_Aint addresses[2];
        MPI_Datatype type;
        MPI_Get_address(&values[0], &addresses[0]), MPI_Get_address(&values[1], &addresses[1]);
        MPI_Type_create_hindexed_block(2, 1, addresses, MPI_DOUBLE, &type);
        type = committed(type);
        if (rank == 0 || way == 0) MPI_Bcast(values, 2, MPI_DOUBLE, 0, WORLD);
        else if (way == 1) MPI_Bcast(values, 16, MPI_BYTE, 0, WORLD);
        else if (way == 2) MPI_Bcast(MPI_BOTTOM, 1, type, 0, WORLD);
        else MPI_Bcast(packed, 16, MPI_PACKED, 0, WORLD), MPI_Unpack(packed, 16, &(int){0}, values, 2, MPI_DOUBLE, WORLD);
        EXPECT(values[0] == 1.5 && values[1] == 2.5);
        MPI_Type_free(&type);
    }
    long one = 1, sum;
    MPI_Allreduce(&one, &sum, 1, rank ? MPI_LONG : MPI_LONG_LONG, MPI_SUM, WORLD);
    EXPECT(sum == size);
}

static MPI_Datatype constructed(int kind) {
    MPI_Datatype type, inner;
    int lens[] = {2, 0, 3}, places[] = {9, 4, 1}, sizes[] = {6, 7}, some[] = {2, 3}, starts[] = {1, 4};
    int ways[] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_BLOCK}, blocks[] = {2, MPI_DISTRIBUTE_DFLT_DARG};
    MPI_Aint bytes[] = {80, 3, 17};
    MPI_Datatype fields[] = {MPI_SHORT_INT, MPI_CHAR, MPI_LONG_DOUBLE};
    MPI_Type_create_hvector(2, 1, 9, MPI_INT, &inner);
    switch (kind) {
    case 0: MPI_Type_vector(3, 2, 4, inner, &type); break;
    case 1: MPI_Type_indexed(3, lens, places, MPI_DOUBLE_INT, &type); break;
    case 2: MPI_Type_create_hindexed(3, lens, bytes, MPI_SHORT, &type); break;
    case 3: MPI_Type_create_indexed_block(3, 2, places, inner, &type); break;
    case 4: MPI_Type_create_struct(3, lens, bytes, fields, &type); break;
    case 5: MPI_Type_create_subarray(2, sizes, some, starts, MPI_ORDER_FORTRAN, MPI_FLOAT, &type); break;
    case 6: MPI_Type_create_darray(4, 1, 2, sizes, ways, blocks, (int[]){2, 2}, MPI_ORDER_C, MPI_INT, &type); break;
    case 7: MPI_Type_create_resized(inner, -3, 21, &type); break;
    default:
        // Too deep to import.
        for (int depth = 0; depth < 300; depth++) MPI_Type_contiguous(1, inner, &type), MPI_Type_free(&inner), inner = type;
        MPI_Type_dup(inner, &type);
    }
    MPI_Type_free(&inner);
    return committed(type);
}

// Point-to-point calls are the host's own, and so the reference. Each type is freed, so handles come round again.
static void every_constructor(void) {
    for (int turn = 0; turn < 18; turn++) {
        MPI_Datatype type = constructed(turn % 9);
        unsigned char source[2000], expected[2000] = {0}, got[2000] = {0}, packed[2000], reference[2000];
        int position = 0, bytes;
        for (int i = 0; i < 2000; i++) source[i] = i * 7 + 1;
        MPI_Type_size(type, &bytes);
        // A communicator that is made in the background keeps its messages with the host, which so gives the right answer.
        MPI_Comm hosts;
        MPI_Request making;
        MPI_Comm_idup(MPI_COMM_SELF, &hosts, &making), MPI_Wait(&making, MPI_STATUS_IGNORE);
        MPI_Sendrecv(source, 2, type, 0, 0, expected, 2, type, 0, 0, hosts, MPI_STATUS_IGNORE);
        MPI_Sendrecv(source, 2, type, 0, 0, reference, 2 * bytes, MPI_PACKED, 0, 0, hosts, MPI_STATUS_IGNORE);
        MPI_Comm_free(&hosts);
        MPI_Bcast(rank ? got : source, 2, type, 0, WORLD);
        EXPECT(rank == 0 || !memcmp(got, expected, 2000));
        MPI_Pack(source, 2, type, packed, 2000, &position, WORLD);
        EXPECT(position == 2 * bytes && !memcmp(packed, reference, position));
        MPI_Type_free(&type);
    }
}

static void in_place(void) {
    int all[2 * MOST], ones[MOST], places[MOST], own = rank;
    for (int r = 0; r < size; r++) all[r] = r == rank ? r : -1, ones[r] = 1, places[r] = 2 * r;
    MPI_Gather(rank ? &own : MPI_IN_PLACE, 1, MPI_INT, all, 1, MPI_INT, 0, WORLD);
    for (int r = 0; r < size && rank == 0; r++) EXPECT(all[r]++ == r);
    MPI_Scatter(all, 1, MPI_INT, rank ? &own : MPI_IN_PLACE, 1, MPI_INT, 0, WORLD);
    EXPECT(rank == 0 || own == rank + 1);
    for (int r = 0; r < size; r++) all[2 * r] = 10 * rank + r, all[2 * r + 1] = -1;
    MPI_Alltoallv(MPI_IN_PLACE, NULL, NULL, MPI_DATATYPE_NULL, all, ones, places, MPI_INT, WORLD);
    for (int r = 0; r < size; r++) EXPECT(all[2 * r] == 10 * r + rank && all[2 * r + 1] == -1);
    for (int r = 0; r < size; r++) all[r] = r;
    MPI_Reduce_scatter(MPI_IN_PLACE, all, ones, MPI_INT, MPI_SUM, WORLD);
    EXPECT(all[0] == rank * size);
}

typedef struct { char unused; long scale, shift; } Map;

static void compose(void *first, void *then, int *count, MPI_Datatype *type) {
    (void)type;
    for (Map *a = first, *b = then; b < (Map *)then + *count; a++, b++)
        b->shift += a->shift * b->scale, b->scale *= a->scale;
}

static void own_ops_and_odd_types(void) {
    static Map maps[5000];
    MPI_Datatype fields, type;
    MPI_Op op;
    MPI_Type_create_hindexed_block(1, 2, (MPI_Aint[]){8}, MPI_LONG, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(Map), &type);
    MPI_Op_create(compose, 0, &op);
    for (int i = 0; i < 5000; i++) maps[i] = (Map){7, 10, rank + 1};
    MPI_Allreduce(MPI_IN_PLACE, maps, 5000, committed(type), op, WORLD);
    long digits = 0;
    for (int r = 0; r < size; r++) digits = 10 * digits + r + 1;
    EXPECT(maps[0].shift == digits && maps[4999].shift == digits && maps[4999].unused == 7);
    MPI_Op_free(&op), MPI_Type_free(&type), MPI_Type_free(&fields);

    struct { short value; int index; } pairs[2] = {{(short)rank, rank}, {(short)-rank, rank}};
    long double wide = 1;
    MPI_Allreduce(MPI_IN_PLACE, pairs, 2, MPI_SHORT_INT, MPI_MAXLOC, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    EXPECT(pairs[0].index == size - 1 && pairs[1].index == 0 && wide == size);
}

// Rank 1 reaches the barrier only if rank 0, already in it, goes on receiving.
static void progress(void) {
    static char long_message[8 << 20];
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Irecv(long_message, sizeof long_message, MPI_CHAR, 1, 0, WORLD, &request);
    if (rank == 1) MPI_Ssend(long_message, sizeof long_message, MPI_CHAR, 0, 0, WORLD);
    MPI_Barrier(WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void *sum_often(void *comm) {
    int ranks, sum;
    MPI_Comm_size(*(MPI_Comm *)comm, &ranks);
    for (int turn = 0; turn < 20; turn++)
        MPI_Allreduce(&turn, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm), EXPECT(sum == turn * ranks);
    return NULL;
}

static void communicators_and_threads(void) {
    for (int turn = 0; turn < 4; turn++) {
        MPI_Comm comms[2], bridge;
        pthread_t thread;
        MPI_Comm_split(WORLD, rank > 0 && turn % 2, -rank, &comms[0]);
        MPI_Comm_dup(WORLD, &comms[1]);
        pthread_create(&thread, NULL, sum_often, &comms[0]);
        sum_often(&comms[1]);
        pthread_join(thread, NULL);
        if (turn % 2) {
            MPI_Intercomm_create(comms[0], 0, WORLD, rank ? 0 : size - 1, 0, &bridge);
            MPI_Barrier(bridge), MPI_Comm_free(&bridge);
        }
        MPI_Comm_free(&comms[0]), MPI_Comm_free(&comms[1]);
    }
}

// The same addresses come again and again, now and then with other counts, places or ops behind them.
static void repeated_calls(void) {
    int counts[MOST], places[MOST], own[2], all[3 * MOST], result;
    for (int step = 0; step < 24; step++) {
        int count = 1 + step / 4 % 2, shift = step / 8 % 2;
        for (int p = 0; p < size; p++) counts[p] = count, places[p] = 3 * p + shift;
        for (int kind = 0; kind < 2; kind++) {
            own[0] = own[1] = 100 * step + rank;
            for (int i = 0; i < 3 * size; i++) all[i] = -1;
            if (kind) MPI_Allgatherv(own, count, MPI_INT, all, counts, places, MPI_INT, WORLD);
            else MPI_Gatherv(own, count, MPI_INT, all, counts, places, MPI_INT, 0, WORLD);
            for (int i = 0; i < 3 * size && (kind || rank == 0); i++)
                EXPECT(all[i] == (i % 3 >= shift && i % 3 < shift + count ? 100 * step + i / 3 : -1));
        }
        MPI_Allreduce(own, &result, 1, MPI_INT, count == 1 ? MPI_MIN : MPI_MAX, WORLD);
        EXPECT(result == 100 * step + (count == 1 ? 0 : size - 1));
    }
}

static void errors(int mismatch) {
    int values[4] = {0};
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    EXPECT(MPI_Bcast(values, 1, MPI_INT, size, comm) != MPI_SUCCESS);
    EXPECT(MPI_Bcast(values, -1, MPI_INT, 0, comm) != MPI_SUCCESS);
    EXPECT(MPI_Allreduce(MPI_IN_PLACE, values, 1, MPI_FLOAT, MPI_BAND, comm) != MPI_SUCCESS);
#ifndef OPEN_MPI
    int classes[3];
    MPI_Error_class(MPI_Allreduce(NULL, values, 1, MPI_INT, MPI_SUM, comm), &classes[0]);
    MPI_Error_class(MPI_Bcast(NULL, 1, MPI_INT, 0, comm), &classes[1]);
    MPI_Error_class(MPI_Allgather(values, 1, MPI_INT, NULL, 1, MPI_INT, comm), &classes[2]);
    for (int i = 0; i < 3; i++) EXPECT(classes[i] == MPI_ERR_BUFFER);
#if MPI_VERSION == 4 && MPI_SUBVERSION == 0
    // Later ones do not check this.
    EXPECT(MPI_Pack(NULL, 1, MPI_INT, values, 4, &(int){0}, comm) != MPI_SUCCESS);
#endif
#endif
    // The host would hang, or return wrong numbers.
    if (mismatch) EXPECT(MPI_Allreduce(MPI_IN_PLACE, values, rank ? 4 : 3, MPI_INT, MPI_SUM, comm) != MPI_SUCCESS);
    MPI_Comm_free(&comm);
}

int main(int argc, char **argv) {
    int threads;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    EXPECT(threads == MPI_THREAD_MULTIPLE && 2 <= size && size <= MOST);
    communicators_and_threads();
    one_stream_in_many_types();
    // One rank loads a GPU runtime after the others have agreed to take the world's calls.
    if (argc > 2 && rank == 1) EXPECT(dlopen(argv[2], RTLD_NOW));
    every_constructor();
    in_place();
    own_ops_and_odd_types();
    progress();
    repeated_calls();
    errors(argc == 2);
    if (rank == 0) puts("semantics: passed");
    return MPI_Finalize();
}
