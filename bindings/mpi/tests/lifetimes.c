// What callbacks, reused handles, sessions and other launches must not change. It passes with and without the library.
// usage: lifetimes [spawn|child]
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(WORLD, 1)))
static int rank, callbacks;

static void sum_ones(MPI_Comm comm) {
    int ranks, sum = 1, later = 1;
    MPI_Request request;
    MPI_Comm_size(comm, &ranks);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, comm);
    MPI_Iallreduce(MPI_IN_PLACE, &later, 1, MPI_INT, MPI_SUM, comm, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    EXPECT(sum == ranks && later == ranks);
}

static int sum_at_the_end(MPI_Comm comm, int key, void *other, void *extra) {
    (void)key, (void)extra;
    sum_ones(other ? *(MPI_Comm *)other : comm);
    callbacks++;
    return MPI_SUCCESS;
}

static MPI_Comm started_duplicate(MPI_Comm of) {
    MPI_Comm made;
    MPI_Request request;
    MPI_Comm_idup(of, &made, &request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    return made;
}

static void handles_of_communicators(int key) {
    MPI_Comm parent, half, made;
    MPI_Comm_dup(WORLD, &parent), MPI_Comm_split(WORLD, rank % 2, 0, &half);
    MPI_Comm_set_attr(parent, key, NULL);
    for (int way = 0; way < 4; way++) {
        if (way % 2) made = started_duplicate(parent);
        else MPI_Comm_dup(parent, &made);
        if (way / 2) sum_ones(made);
        MPI_Comm_free(&made);
        made = started_duplicate(half), sum_ones(made), MPI_Comm_free(&made);
    }
    MPI_Comm bridge;
    MPI_Intercomm_create(half, 0, WORLD, !(rank % 2), 0, &bridge), MPI_Intercomm_merge(bridge, 0, &made);
    sum_ones(made), MPI_Comm_free(&made), MPI_Comm_free(&bridge);
    MPI_Comm_free(&parent), MPI_Comm_free(&half);
    EXPECT(callbacks == 5);
}

static int pack_at_the_end(MPI_Datatype type, int key, void *stride, void *extra) {
    (void)key, (void)extra;
    int all[] = {0, 1, 2, 3, 4, 5, 6, 7}, packed[2];
    for (int turn = 0; turn < 2; turn++) MPI_Pack(all, 1, type, packed, sizeof packed, &(int){0}, WORLD);
    EXPECT(packed[1] == *(int *)stride);
    return MPI_SUCCESS;
}

static void handles_of_types(void) {
    int key;
    MPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, pack_at_the_end, &key, NULL);
    for (int stride = 1; stride < 8; stride++) {
        MPI_Datatype type;
        MPI_Type_vector(2, 1, stride, MPI_INT, &type), MPI_Type_commit(&type), MPI_Type_set_attr(type, key, &stride);
        if (stride > 3) pack_at_the_end(type, key, &stride, NULL);
        MPI_Type_free(&type);
    }
}

// The child runs without the library.
static void spawn(char *program) {
    MPI_Comm bridge, all, part;
    MPI_Comm_get_parent(&bridge);
    char *arguments[] = {"-u", "LD_PRELOAD", program, "child", NULL};
    if (bridge == MPI_COMM_NULL) MPI_Comm_spawn("env", arguments, 1, MPI_INFO_NULL, 0, WORLD, &bridge, MPI_ERRCODES_IGNORE);
    MPI_Intercomm_merge(bridge, 0, &all), MPI_Comm_dup(all, &part);
    sum_ones(all), sum_ones(part);
    MPI_Comm_free(&part), MPI_Comm_free(&all), MPI_Comm_disconnect(&bridge);
}

int main(int argc, char **argv) {
#if MPI_VERSION >= 4
    MPI_Session session;
    MPI_Group group;
    MPI_Comm early, late;
    if (argc == 1) MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &session);
#endif
    int key;
    MPI_Init(&argc, &argv), MPI_Comm_rank(WORLD, &rank);
    if (argc > 1) return spawn(argv[0]), sum_ones(WORLD), MPI_Finalize();
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, sum_at_the_end, &key, NULL);
    handles_of_communicators(key);
    handles_of_types();
#if MPI_VERSION >= 4
    MPI_Request request;
    int one = 1, sum, ranks;
    MPI_Group_from_session_pset(session, "mpi://WORLD", &group), MPI_Group_size(group, &ranks);
    MPI_Comm_create_from_group(group, "lifetimes", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &early);
    MPI_Comm_dup(early, &late), sum_ones(late);
    MPI_Allreduce_init(&one, &sum, 1, MPI_INT, MPI_SUM, late, MPI_INFO_NULL, &request);
    MPI_Finalize();
    MPI_Start(&request), MPI_Wait(&request, MPI_STATUS_IGNORE), MPI_Request_free(&request);
    EXPECT(sum == ranks), sum_ones(late);
    MPI_Comm_free(&late), MPI_Comm_free(&early), MPI_Group_free(&group), MPI_Session_finalize(&session);
#else
    static MPI_Comm world;
    world = WORLD;
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &world);
    MPI_Finalize();
    if (callbacks != 6) return 1;
#endif
    return 0;
}
