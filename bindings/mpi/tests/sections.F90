! Sums of array sections through MPICH's mpi_f08. Each has to be right, or else refused.
program sections
    use mpi_f08
    implicit none
    integer :: a(3, 4, 5), b(3, 4, 5), own(3, 4, 5), row(4), ranks, code, i
    type(MPI_Datatype) :: doubled, evens

    call MPI_Init()
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN)
    own = reshape([(i, i=1, 60)], shape(own))
    a = own
    call MPI_Allreduce(MPI_IN_PLACE, a(2, :, :), 20, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, code)
    if (code == MPI_SUCCESS .and. any(a(2, :, :) /= ranks*own(2, :, :))) error stop 'wrong plane'
    row = own(2, :, 1)
    call MPI_Allreduce(row, a(2, :, 1), 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, code)
    if (code == MPI_SUCCESS .and. any(a(2, :, 1) /= ranks*row)) error stop 'wrong row'
    a = own
    call MPI_Allreduce(a(2, :, 1), b(1, 2, 1:4), 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, code)
    if (code == MPI_SUCCESS .and. any(b(1, 2, 1:4) /= ranks*row)) error stop 'wrong pair of rows'

    ! This is described rightly, and so is a type of the program's own of the doubtful shape.
    call MPI_Allreduce(MPI_IN_PLACE, a(1:2, :, 5), 8, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, code)
    if (code /= MPI_SUCCESS .or. any(a(1:2, :, 5) /= ranks*own(1:2, :, 5))) error stop 'no block'
    call MPI_Type_create_hvector(2, 1, 8_MPI_ADDRESS_KIND, MPI_INTEGER, evens)
    call MPI_Type_contiguous(2, evens, doubled)
    call MPI_Type_commit(doubled)
    call MPI_Allreduce(MPI_IN_PLACE, a, 1, doubled, MPI_SUM, MPI_COMM_WORLD, code)
    if (code /= MPI_SUCCESS .or. a(1, 2, 1) /= 4*ranks) error stop 'no own type'
    call MPI_Finalize()
end program sections
