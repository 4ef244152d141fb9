// Sums one face of a grid over all ranks, and then passes it round.
// cc example.c $(pkg-config --cflags --libs zcoll) && zcoll run -n 4 -- ./a.out
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zcoll.h>

enum { N = 32 };

static void must(zcoll_status status) {
    if (status == ZCOLL_OK) return;
    fprintf(stderr, "zcoll: %s\n", zcoll_last_error());
    exit(1);
}

int main(void) {
    zcoll_comm *world;
    zcoll_type *real, *face, *broken;
    void *memory;
    must(zcoll_comm_world(&world));
    must(zcoll_type_parse("double", &real));
    must(zcoll_type_subarray(3, (size_t[]){N, N, N}, (size_t[]){N, N, 1}, (size_t[]){0, 0, 0}, real, &face));
    must(zcoll_alloc(sizeof(double[N][N][N]), &memory));
    size_t rank = zcoll_comm_rank(world), size = zcoll_comm_size(world);

    double(*grid)[N][N] = memory;
    grid[3][5][0] = grid[3][5][1] = 1;
    must(zcoll_allreduce(world, grid, grid, 1, face, ZCOLL_OP_SUM));
    assert(grid[3][5][0] == size && grid[3][5][1] == 1);

    // The two sides of a message may have different layouts.
    static double plane[N][N], packed[N][N];
    zcoll_received received;
    must(zcoll_sendrecv(world, grid, 1, face, (rank + 1) % size, plane, N * N, real, ZCOLL_ANY, 7, &received));
    must(zcoll_pack(grid, 1, face, packed, sizeof packed));
    assert(received.source == (rank + size - 1) % size && plane[3][5] == size && !memcmp(plane, packed, sizeof plane));

    // A refused call says why, and the communicator goes on working.
    zcoll_status refusals[] = {zcoll_type_parse("vector(3,f64)", &broken), zcoll_bcast(world, NULL, 1, face, 0),
                               zcoll_allreduce(world, grid, grid, 1, face, ZCOLL_OP_BIT_OR)};
    assert(refusals[0] == ZCOLL_ERROR_DATATYPE && refusals[1] == ZCOLL_ERROR_ARGUMENT && refusals[2] == refusals[1]);
    assert(strstr(zcoll_last_error(), "not defined on f64"));

    must(zcoll_comm_close(world));
    must(zcoll_free(memory));
    zcoll_type_free(face), zcoll_type_free(real);
    if (rank == 0) printf("example.c: the face is summed over %zu ranks\n", size);
    return 0;
}
