// Packs with one of the driver's copies for each block, as Open MPI does, and waits for the last.
#include <stddef.h>

int cuMemcpyAsync(size_t to, size_t from, size_t len, void *stream);
int cuStreamSynchronize(void *stream);

int copy_blocks(size_t packed, size_t typed, const size_t *offsets, const size_t *lens, size_t count) {
    int error = 0;
    for (size_t block = 0; block < count && !error; packed += lens[block++])
        error = cuMemcpyAsync(packed, typed + offsets[block], lens[block], NULL);
    return error ? error : cuStreamSynchronize(NULL);
}
