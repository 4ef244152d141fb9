// A built-in op on a derived type, in every reduction and form. The standard does not ask for it, and the hosts refuse it.
#include <mpi.h>
#include <stdio.h>

#define WORLD MPI_COMM_WORLD
#define EXPECT(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(WORLD, 1)))
#if MPI_VERSION >= 4
enum { FORMS = 3 };
#define INIT(name, ...) MPI_##name##_init(__VA_ARGS__, MPI_INFO_NULL, &request)
#else
enum { FORMS = 2 };
#define INIT(...) 0
#endif
#define CALL(name, started, ...) \
    (form == 0 ? MPI_##name(__VA_ARGS__) : form == 1 ? MPI_##started(__VA_ARGS__, &request) : INIT(name, __VA_ARGS__))
enum { LEN = 32 };

int main(int argc, char **argv) {
    int rank, size, ones[] = {1, 1, 1, 1};
    MPI_Init(&argc, &argv), MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    for (int form = 0; form < FORMS; form++) {
        for (int kind = 0; kind < 7; kind++) {
            double from[LEN], to[LEN];
            MPI_Request request = MPI_REQUEST_NULL;
            MPI_Datatype pair, evens;
            MPI_Type_vector(2, 1, 2, MPI_DOUBLE, &pair), MPI_Type_create_resized(pair, 0, 32, &evens), MPI_Type_commit(&evens);
            // A persistent call reads its input when it starts.
            for (int i = 0; i < LEN; i++) from[i] = form == 2 ? 0 : i + 1, to[i] = kind == 6 ? i + 1 : -1;
            if (kind == 0) CALL(Allreduce, Iallreduce, from, to, 1, evens, MPI_SUM, WORLD);
            if (kind == 1) CALL(Reduce, Ireduce, from, to, 1, evens, MPI_SUM, 1, WORLD);
            if (kind == 2) CALL(Scan, Iscan, from, to, 1, evens, MPI_SUM, WORLD);
            if (kind == 3) CALL(Exscan, Iexscan, from, to, 1, evens, MPI_SUM, WORLD);
            if (kind == 4) CALL(Reduce_scatter_block, Ireduce_scatter_block, from, to, 1, evens, MPI_SUM, WORLD);
            if (kind == 5) CALL(Reduce_scatter, Ireduce_scatter, from, to, ones, evens, MPI_SUM, WORLD);
            if (kind == 6) CALL(Allreduce, Iallreduce, MPI_IN_PLACE, to, 1, evens, MPI_SUM, WORLD);
            MPI_Type_free(&evens), MPI_Type_free(&pair);
            for (int i = 0; form == 2 && i < LEN; i++) from[i] = i + 1;
            if (form == 2) MPI_Start(&request);
            for (int is_done = 0; !is_done;) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
            if (form == 2) MPI_Request_free(&request);

            int terms = (int[]){size, rank == 1 ? size : 0, rank + 1, rank, size, size, size}[kind];
            int first = kind == 4 || kind == 5 ? 4 * rank + 1 : 1;
            EXPECT(to[0] == (terms ? terms * first : -1) && to[2] == (terms ? terms * (first + 2) : -1));
            EXPECT(to[1] == (kind == 6 ? 2 : -1));
        }
    }
    return MPI_Finalize();
}
