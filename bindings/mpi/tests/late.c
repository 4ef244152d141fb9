// A job in which rank 2 is late in every step, and the others wait for it in the way that is named.
// usage: late WAY MILLISECONDS STEPS FOLDER    Rank 0 writes its process id to FOLDER/pid once the steps begin.
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
#define IS(name) !strcmp(argv[1], name)

int main(int argc, char **argv) {
    int rank, size, data[2], index, is_done;
    MPI_Init(&argc, &argv), MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    EXPECT(argc == 5 && !chdir(argv[4]));
    int next = (rank + 1) % size, last = (rank + size - 1) % size;
    MPI_Request all[4];
    MPI_Status statuses[4];
    MPI_Comm comm;
    MPI_Win window;
    MPI_File file;
    if (IS("fence")) MPI_Win_create(data, 8, 1, MPI_INFO_NULL, WORLD, &window);
    if (IS("write")) MPI_File_open(WORLD, "file", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    FILE *pid = rank == 0 ? fopen("pid", "w") : NULL;
    if (pid) fprintf(pid, "%d\n", getpid()), fclose(pid);

    for (int step = 0; step < atoi(argv[3]); step++) {
        // The late rank probes now and then while it works, which is no wait.
        for (int i = 0; rank == 2 && i < atoi(argv[2]); i++) usleep(1000), MPI_Iprobe(0, 99, WORLD, &is_done, IGNORE);
        if (IS("split")) MPI_Comm_split(WORLD, 0, 0, &comm), MPI_Comm_free(&comm);
        else if (IS("fence")) MPI_Win_fence(0, window);
        else if (IS("write")) MPI_File_write_ordered(file, &rank, 1, MPI_INT, IGNORE), MPI_File_sync(file);
        else if (IS("probe")) {
            for (int other = 0; rank == 2 && other < size; other++) MPI_Send(&rank, 1, MPI_INT, other, 7, WORLD);
            for (is_done = 0; !is_done;) MPI_Iprobe(MPI_ANY_SOURCE, 7, WORLD, &is_done, IGNORE);
            MPI_Recv(data, 1, MPI_INT, 2, 7, WORLD, IGNORE);
        } else {
            MPI_Irecv(&data[0], 1, MPI_INT, last, 7, WORLD, &all[0]), MPI_Irecv(&data[1], 1, MPI_INT, next, 7, WORLD, &all[1]);
            MPI_Isend(&rank, 1, MPI_INT, next, 7, WORLD, &all[2]), MPI_Isend(&rank, 1, MPI_INT, last, 7, WORLD, &all[3]);
            for (is_done = 0; IS("testall") && !is_done;) MPI_Testall(4, all, &is_done, statuses);
            for (int i = 0; IS("waitany") && i < 4; i++) MPI_Waitany(4, all, &index, IGNORE);
        }
    }
    if (IS("fence")) MPI_Win_free(&window);
    if (IS("write")) MPI_File_close(&file);
    return MPI_Finalize();
}
