// Preprocessed, this gives the family and the version of an MPI. Linked, it shows where that MPI's library is.
#include <mpi.h>

#if defined(MPI_ABI_VERSION)
#define NAME "abi-" TEXT(MPI_ABI_VERSION)
#elif defined(OPEN_MPI)
#define NAME "openmpi-" TEXT(OMPI_MAJOR_VERSION) "." TEXT(OMPI_MINOR_VERSION) "." TEXT(OMPI_RELEASE_VERSION)
#elif defined(I_MPI_VERSION)
#define NAME "mpich-intel-" I_MPI_VERSION
#elif defined(MVAPICH_VERSION)
#define NAME "mpich-mvapich-" MVAPICH_VERSION
#elif defined(MPICH_VERSION)
#define NAME "mpich-" MPICH_VERSION
#else
#error "zcoll does not know this MPI"
#endif
#define TEXT(number) QUOTED(number)
#define QUOTED(number) #number
const char *name = NAME;

int main(int argc, char **argv) { return MPI_Init(&argc, &argv) || MPI_Finalize(); }
