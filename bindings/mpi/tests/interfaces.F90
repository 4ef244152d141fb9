! Six collectives through one of Fortran's three interfaces, which -DF08, -DMODULE or neither picks.
program interfaces
#if defined(F08)
    use mpi_f08
#elif defined(MODULE)
    use mpi
#endif
    implicit none
#if !defined(F08) && !defined(MODULE)
    include 'mpif.h'
#endif
    integer :: rank, ranks, code, i
    integer, allocatable :: everyone(:)
    double precision :: total(2)
    complex :: phase(1)
    integer, asynchronous :: late(2)
#if defined(F08)
    type(MPI_Request) :: requests(2)
#else
    integer :: requests(2)
#endif

    call MPI_Init(code)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, code)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks, code)
    allocate (everyone(ranks))
    total = [1, 2]
    phase = cmplx(rank, 1)
    call MPI_Allreduce(MPI_IN_PLACE, total, 2, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, code)
    call MPI_Bcast(phase, 1, MPI_COMPLEX, 1, MPI_COMM_WORLD, code)
    call MPI_Allgather(rank, 1, MPI_INTEGER, everyone, 1, MPI_INTEGER, MPI_COMM_WORLD, code)
    call MPI_Barrier(MPI_COMM_WORLD, code)
    if (any(nint(total) /= [ranks, 2*ranks]) .or. abs(phase(1) - (1, 1)) > 0) error stop 'wrong numbers'
    if (any(everyone /= [(i, i=0, ranks - 1)])) error stop 'wrong ranks'
    late = [1, rank]
    call MPI_Ibarrier(MPI_COMM_WORLD, requests(1), code)
    call MPI_Ibcast(late, 2, MPI_INTEGER, 1, MPI_COMM_WORLD, requests(2), code)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, code)
    if (any(late /= 1) .or. requests(2) /= MPI_REQUEST_NULL) error stop 'wrong request'
    call MPI_Finalize(code)
end program interfaces
