// What the test programs share.
#include <mpi.h>
#include <stdio.h>

#define EXPECT(condition) ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), MPI_Abort(MPI_COMM_WORLD, 1)))
#define IGNORE MPI_STATUS_IGNORE

static inline int class_of(int code) {
    int class;
    return MPI_Error_class(code, &class), class;
}
