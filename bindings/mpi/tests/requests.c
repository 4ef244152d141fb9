// What the standard says of non-blocking, persistent and neighbourhood collectives.
// usage: requests [single|mismatch]
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(WORLD, 1)))
#ifdef MPI_ABI_VERSION
#define MPI_Request_c2f MPI_Request_toint
#define MPI_Request_f2c MPI_Request_fromint
#endif
enum { LONG = 1 << 20 };
static int rank, size, sums[LONG];

// Rank 1 starts only after a message that rank 0 sends after its start, and then waits in the host while it is needed.
static void no_start_waits(MPI_Comm comm) {
    MPI_Request request;
    for (int i = 0; i < LONG; i++) sums[i] = 1;
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Iallreduce(MPI_IN_PLACE, sums, LONG, MPI_INT, MPI_SUM, comm, &request);
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    EXPECT(request == MPI_REQUEST_NULL && sums[0] == size && sums[LONG - 1] == size);
}

static void new_communicators(void) {
    MPI_Comm made[3];
    MPI_Request request;
    no_start_waits(WORLD);
    MPI_Comm_split(WORLD, 0, 0, &made[0]);
    MPI_Cart_create(WORLD, 1, &size, (int[]){0}, 0, &made[1]);
    MPI_Comm_idup(WORLD, &made[2], &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < 3; i++) no_start_waits(made[i]), MPI_Comm_free(&made[i]);
}

static void every_completion(void) {
    for (int form = 0; form < 7; form++) {
        int sum = 1, root = rank, got = -1, left = 4, flag = 0, index, count, indices[5];
        MPI_Request all[5] = {[2] = MPI_REQUEST_NULL};
        MPI_Status statuses[5], received = {0};
        MPI_Iallreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, &all[0]);
        MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, 9, WORLD, &all[1]);
        MPI_Ibcast(&root, 1, MPI_INT, 1, WORLD, &all[3]);
        MPI_Barrier(WORLD);
        MPI_Isend(&rank, 1, MPI_INT, (rank + 1) % size, 9, WORLD, &all[4]);
        all[0] = MPI_Request_f2c(MPI_Request_c2f(all[0]));
        while (form == 6 && !flag) MPI_Request_get_status(all[0], &flag, statuses);
        EXPECT(all[0] != MPI_REQUEST_NULL && (form < 6 || sum == size));
        if (form == 0 || form == 6) MPI_Waitall(5, all, statuses), left = 0, received = statuses[1];
        while (form == 1 && left) MPI_Testall(5, all, &flag, statuses), left *= !flag, received = statuses[1];
        while (form == 2 && left) MPI_Waitany(5, all, &index, statuses), left--, received = index == 1 ? *statuses : received;
        while (form == 3 && left) {
            MPI_Testany(5, all, &index, &flag, statuses);
            EXPECT(!flag || index != MPI_UNDEFINED);
            if (flag) left--, received = index == 1 ? *statuses : received;
        }
        while (left) {
            (form == 4 ? MPI_Waitsome : MPI_Testsome)(5, all, &count, indices, statuses);
            EXPECT(count >= (form == 4));
            for (left -= count; count--;) received = indices[count] == 1 ? statuses[count] : received;
        }
        for (int i = 0; i < 5; i++) EXPECT(all[i] == MPI_REQUEST_NULL);
        EXPECT(sum == size && root == 1 && got == (rank + size - 1) % size && received.MPI_SOURCE == got);
    }
}

// The type is too deep to import and holds addresses, and it is freed with the communicator before the wait.
static void handles_freed_meanwhile(void) {
    int value = rank;
    MPI_Aint address;
    MPI_Datatype type, outer;
    MPI_Comm comm;
    MPI_Request request;
    MPI_Get_address(&value, &address);
    MPI_Type_create_hindexed_block(1, 1, &address, MPI_INT, &type);
    for (int depth = 0; depth < 300; depth++) MPI_Type_contiguous(1, type, &outer), MPI_Type_free(&type), type = outer;
    MPI_Type_commit(&type), MPI_Comm_dup(WORLD, &comm);
    MPI_Ibcast(MPI_BOTTOM, 1, type, 1, comm, &request);
    MPI_Type_free(&type), MPI_Comm_free(&comm);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(value == 1);
}

// The hosts need the same order of starts on every rank, although the standard does not.
static void persistent(int is_taken) {
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    int sum, all[8], got;
    MPI_Request requests[3];
    MPI_Status statuses[3];
    MPI_Allreduce_init(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[is_taken && rank]);
    MPI_Alltoall_init(MPI_IN_PLACE, 0, MPI_INT, all, 1, MPI_INT, WORLD, MPI_INFO_NULL, &requests[!(is_taken && rank)]);
    MPI_Recv_init(&got, 1, MPI_INT, rank, 0, WORLD, &requests[2]);
    for (int turn = 0; turn < 3; turn++) {
        sum = turn;
        for (int r = 0; r < size; r++) all[r] = turn + 10 * rank;
        MPI_Startall(3, requests);
        MPI_Send(&turn, 1, MPI_INT, rank, 0, WORLD);
        MPI_Waitall(3, requests, statuses);
        EXPECT(sum == turn * size && all[size - 1] == turn + 10 * (size - 1) && got == turn);
    }
    for (int i = 0; i < 3; i++) MPI_Wait(&requests[i], statuses), MPI_Request_free(&requests[i]);
#endif
    (void)is_taken;
}

// One axis is open, and along the other each rank is its own neighbour twice.
static void neighbours(int is_taken) {
    int out[4], in[4] = {-1, -1, -1, -1}, next = (rank + 1) % size, last = (rank + size - 1) % size;
    MPI_Comm grid, graph;
    MPI_Request request;
    for (int i = 0; i < 4; i++) out[i] = 10 * rank + i;
    MPI_Cart_create(WORLD, 2, (int[]){size, 1}, (int[]){0, 1}, 0, &grid);
    MPI_Neighbor_alltoall(out, 1, MPI_INT, in, 1, MPI_INT, grid);
    EXPECT(in[0] == (rank ? 10 * last + 1 : -1) && in[1] == (next ? 10 * next : -1));
    EXPECT(!is_taken || (in[2] == out[3] && in[3] == out[2]));
    MPI_Dist_graph_create_adjacent(WORLD, 2, (int[]){last, last}, (int[]){1, 1}, 2, (int[]){next, next}, (int[]){1, 1},
                                   MPI_INFO_NULL, 0, &graph);
    MPI_Ineighbor_allgatherv(out, 2, MPI_INT, in, (int[]){2, 2}, (int[]){2, 0}, MPI_INT, graph, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(in[0] == 10 * last && in[3] == 10 * last + 1);
    MPI_Comm_free(&grid), MPI_Comm_free(&graph);
}

static void *sum_often(void *comm) {
    for (int turn = 0, sum; turn < 50; turn++) {
        MPI_Request request;
        MPI_Iallreduce(&turn, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE), EXPECT(sum == turn * size);
    }
    return NULL;
}

static void threads(void) {
    MPI_Comm comms[2];
    pthread_t thread;
    MPI_Comm_dup(WORLD, &comms[0]), MPI_Comm_dup(WORLD, &comms[1]);
    pthread_create(&thread, NULL, sum_often, &comms[0]);
    sum_often(&comms[1]), pthread_join(thread, NULL);
}

// The host would hang, or return wrong numbers.
static void mismatch(void) {
    MPI_Request request;
    MPI_Status status;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Iallreduce(MPI_IN_PLACE, sums, rank ? 4 : 3, MPI_INT, MPI_SUM, WORLD, &request);
    EXPECT(MPI_Waitall(1, &request, &status) == MPI_ERR_IN_STATUS && status.MPI_ERROR == MPI_ERR_OTHER);
}

// The messages come out of order, one at a time and then all together.
static void any_of_very_many(void) {
    enum { MANY = 8000, STEP = 3571 };
    static MPI_Request all[MANY];
    static int rooms[MANY], seen[MANY];
    int index, flag;
    for (int i = 0; i < MANY; i++) MPI_Irecv(&rooms[i], 1, MPI_INT, rank, i, WORLD, &all[i]);
    for (int i = 0, tag = 0; i < MANY; i++, tag = (tag + STEP) % MANY) {
        MPI_Send(&tag, 1, MPI_INT, rank, tag, WORLD);
        if (i >= MANY / 2) continue;
        MPI_Waitany(MANY, all, &index, MPI_STATUS_IGNORE);
        EXPECT(index == tag && rooms[tag] == tag && all[tag] == MPI_REQUEST_NULL && !seen[tag]++);
    }
    for (int left = MANY / 2; left > 0; left -= flag) {
        MPI_Testany(MANY, all, &index, &flag, MPI_STATUS_IGNORE);
        EXPECT(!flag || (index != MPI_UNDEFINED && rooms[index] == index && !seen[index]++));
    }
    MPI_Waitany(MANY, all, &index, MPI_STATUS_IGNORE);
    EXPECT(index == MPI_UNDEFINED);
}

int main(int argc, char **argv) {
    int level, is_taken = !getenv("ZCOLL_MPI") && !getenv("ZCOLL_PROGRESS");
    const char *way = argc > 1 ? argv[1] : "";
    MPI_Init_thread(&argc, &argv, strcmp(way, "single") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    EXPECT(2 <= size && size <= 8);
    new_communicators();
    every_completion();
    any_of_very_many();
    if (is_taken) handles_freed_meanwhile();
    persistent(is_taken);
    neighbours(is_taken);
    if (level == MPI_THREAD_MULTIPLE) threads();
    if (!strcmp(way, "mismatch")) mismatch();
    if (rank == 0) puts("requests: passed");
    return MPI_Finalize();
}
