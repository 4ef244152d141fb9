! Six collectives and two messages through one of Fortran's three interfaces, which -DF08, -DMODULE or neither picks.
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
    type(MPI_Message) :: message
    type(MPI_Status) :: status
#else
    integer :: requests(2), message, status(MPI_STATUS_SIZE)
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
    call MPI_Isend(late, 2, MPI_INTEGER, modulo(rank + 1, ranks), 7, MPI_COMM_WORLD, requests(1), code)
    call MPI_Ssend_init(late, 1, MPI_INTEGER, modulo(rank + 1, ranks), 8, MPI_COMM_WORLD, requests(2), code)
    call MPI_Start(requests(2), code)
    call MPI_Mprobe(MPI_ANY_SOURCE, 8, MPI_COMM_WORLD, message, status, code)
    call MPI_Mrecv(everyone, 2, MPI_INTEGER, message, status, code)
    call MPI_Get_count(status, MPI_INTEGER, i, code)
    if (i /= 1 .or. message /= MPI_MESSAGE_NULL) error stop 'wrong message'
    call MPI_Recv(everyone, 2, MPI_INTEGER, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, status, code)
    call MPI_Waitall(2, requests, MPI_STATUSES_IGNORE, code)
    if (any(everyone(:2) /= 1) .or. requests(1) /= MPI_REQUEST_NULL) error stop 'wrong send'
    call MPI_Request_free(requests(2), code)
    call MPI_Finalize(code)
end program interfaces
