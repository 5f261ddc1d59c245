! Collectives through one of Fortran's three bindings: -DBINDING=77, 90 or 2008.
subroutine keep_first(first, second, count, datatype)
  integer :: count, datatype, first(count), second(count)
  second = first
end subroutine

program collectives
#if BINDING == 2008
  use mpi_f08
  implicit none
  type(MPI_Comm) :: comm
  type(MPI_Request) :: request
  type(MPI_Datatype) :: types(8)
#else
#if BINDING == 90
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: comm, request, types(8), op
  external keep_first
#endif
  integer :: rank, ranks, error, i, total(1), counts(8), offsets(8), sent(8), got(8)
  logical :: every(1)

  call MPI_Init(error)
  call MPI_Comm_dup(MPI_COMM_WORLD, comm, error)
  call MPI_Comm_rank(comm, rank, error)
  call MPI_Comm_size(comm, ranks, error)

  total = 1
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, error)
  if (total(1) /= ranks) stop 1
  every = rank /= 1
  call MPI_Allreduce(MPI_IN_PLACE, every, 1, MPI_LOGICAL, MPI_LAND, comm, error)
  if (every(1)) stop 2

  types = MPI_INTEGER
  counts = 1
  offsets = [(4 * i, i = 0, 7)]
  sent = rank
  call MPI_Ialltoallw(sent, counts, offsets, types, got, counts, offsets, types, comm, request, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  if (any(got(1:ranks) /= [(i, i = 0, ranks - 1)]) .or. request /= MPI_REQUEST_NULL) stop 3

#if BINDING != 2008
  call MPI_Op_create(keep_first, .false., op, error)
  total = rank + 5
  call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, op, comm, error)
  if (total(1) /= 5) stop 4
#endif

  ! Only Weft notices this mistake.
  call MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN, error)
  if (rank == 0) then
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_MAX, comm, error)
  else
    call MPI_Allreduce(MPI_IN_PLACE, total, 1, MPI_INTEGER, MPI_SUM, comm, error)
  end if
  if (error == MPI_SUCCESS) stop 5

  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Comm_free(comm, error)
  call MPI_Finalize(error)
  if (rank == 0) print '(a)', 'passed'
end program
