// Sums one face of a grid over all ranks, passes it round, and shows requests, ops and windows.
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

struct span { double length; char ends[2]; };

// It is not commutative: the lower ranks' span comes first.
static void join(void *context, const void *left, void *right, size_t count) {
    for (size_t i = 0; i < count; i++) {
        struct span first = ((const struct span *)left)[i], *second = (struct span *)right + i;
        second->length += first.length, second->ends[0] = first.ends[0];
    }
    (void)context;
}

static void requests(zcoll_comm *world, size_t rank, size_t size, const zcoll_type *real) {
    zcoll_type *span;
    zcoll_op op;
    zcoll_request *all[3];
    struct span spans[2];
    double got = -1, mine = rank;
    int is_over;
    int64_t index;
    must(zcoll_type_parse("resized(0,16,struct([1,2],[0,8],[f64,i8]))", &span));
    must(zcoll_op_new(join, NULL, span, 0, &op));
    must(zcoll_allreduce_init(world, spans, spans, 2, span, op, &all[0]));
    must(zcoll_op_free(op)), zcoll_type_free(span);
    for (int turn = 0; turn < 3; turn++) {
        spans[0] = spans[1] = (struct span){turn, {'a' + rank, 'a' + rank}};
        must(zcoll_start(world, all[0]));
        must(zcoll_wait(all[0], NULL));
        assert(spans[1].length == turn * size && spans[1].ends[0] == 'a' && spans[1].ends[1] == (char)('a' + size - 1));
    }

    zcoll_received received;
    must(zcoll_irecv(world, &got, 1, real, ZCOLL_ANY, 5, &all[1]));
    must(zcoll_test(all[1], &is_over, NULL));
    must(zcoll_barrier(world));
    must(zcoll_isend(world, &mine, 1, real, (rank + 1) % size, 5, &all[2]));
    must(zcoll_wait_any(2, all, &index, &received));
    assert(!is_over && index == 1 && got == received.source);
    must(zcoll_wait_all(3, all));
    for (int i = 0; i < 3; i++) zcoll_request_free(all[i]);
    assert(zcoll_ibcast(world, &got, 1, real, size, &all[0]) == ZCOLL_ERROR_ARGUMENT && !all[0]);
}

static void windows(zcoll_comm *world, size_t rank, size_t size, const zcoll_type *real) {
    zcoll_window *window;
    void *memory;
    double one = 1, ticket, winner, mine = rank + 1;
    zcoll_target counter = {.rank = 0, .offset = 0, .count = 1, .of = real};
    must(zcoll_window_new(world, sizeof(double[3]), &memory, &window));
    must(zcoll_accumulate(window, &one, &ticket, 1, real, counter, ZCOLL_OP_SUM));
    must(zcoll_compare_and_swap(window, &(double){0}, &mine, &winner, sizeof mine, 0, 8));
    must(zcoll_lock(window, (rank + 1) % size, 1));
    must(zcoll_put(window, &mine, 1, real, (zcoll_target){(rank + 1) % size, 16, 1, real}));
    must(zcoll_unlock(window, (rank + 1) % size));
    must(zcoll_fence(window));
    double total, winners = winner == 0;
    must(zcoll_get(window, &total, 1, real, counter));
    must(zcoll_allreduce(world, &winners, &winners, 1, real, ZCOLL_OP_SUM));
    assert(ticket < size && total == size && winners == 1 && ((double *)memory)[2] == (rank + size - 1) % size + 1);
    assert(zcoll_get(window, &total, 1, real, (zcoll_target){0, 24, 1, real}) == ZCOLL_ERROR_OUT_OF_BOUNDS);
    zcoll_window_free(window);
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

    requests(world, rank, size, real);
    windows(world, rank, size, real);
    must(zcoll_comm_close(world));
    must(zcoll_free(memory));
    zcoll_type_free(face), zcoll_type_free(real);
    if (rank == 0) printf("example.c: the face is summed over %zu ranks\n", size);
    return 0;
}
