// All that the library takes from mpi.h, which is the values of its constants, and what only C can tell it.
#include <mpi.h>
#include <stddef.h>
#include <stdint.h>

#ifdef MPI_ABI_VERSION
const int zcoll_host_has_standard_abi = 1;
#else
const int zcoll_host_has_standard_abi = 0;
#endif

#if defined(OPEN_MPI) && !defined(MPI_ABI_VERSION)
// Its handles are addresses in a library that may be loaded later than this one, or never.
void *zcoll_host_object(const char *name);
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, name) ((type)zcoll_host_object(#name))
const int zcoll_host_is_open_mpi = 1;
#else
const int zcoll_host_is_open_mpi = 0;
#endif

// Who commits a type shows whether the Fortran layer has made it for an array section.
int zcoll_type_commit(MPI_Datatype *type, void *caller, int is_profiled);
int MPI_Type_commit(MPI_Datatype *type) { return zcoll_type_commit(type, __builtin_return_address(0), 0); }
int PMPI_Type_commit(MPI_Datatype *type) { return zcoll_type_commit(type, __builtin_return_address(0), 1); }

const int zcoll_host_handle_size = sizeof(MPI_Datatype);
const int zcoll_host_status_size = sizeof(MPI_Status);
const int zcoll_host_status_error = offsetof(MPI_Status, MPI_ERROR);
const int zcoll_host_status_source = offsetof(MPI_Status, MPI_SOURCE);
const int zcoll_host_status_tag = offsetof(MPI_Status, MPI_TAG);

#define K(name) take(table, #name, (intptr_t)MPI_##name);

void zcoll_host_constants(void (*take)(void *, const char *, intptr_t), void *table) {
    K(IN_PLACE) K(STATUS_IGNORE) K(ERR_OTHER) K(COMM_NULL) K(COMM_SELF) K(COMM_WORLD) K(DATATYPE_NULL)
    K(STATUSES_IGNORE) K(ERR_IN_STATUS) K(REQUEST_NULL) K(PROC_NULL) K(UNDEFINED) K(CART) K(GRAPH) K(DIST_GRAPH)
    K(INFO_NULL) K(ANY_SOURCE) K(ANY_TAG) K(TAG_UB) K(ERR_TRUNCATE) K(MESSAGE_NULL) K(ERRORS_RETURN) K(THREAD_MULTIPLE)
    K(ERR_TYPE) K(GROUP_NULL)

    K(OP_NULL) K(REPLACE) K(NO_OP) K(SUM) K(PROD) K(MIN) K(MAX) K(LAND) K(LOR) K(LXOR) K(BAND) K(BOR) K(BXOR)
    K(MINLOC) K(MAXLOC)

    K(COMBINER_NAMED) K(COMBINER_DUP) K(COMBINER_CONTIGUOUS) K(COMBINER_VECTOR) K(COMBINER_HVECTOR)
    K(COMBINER_INDEXED) K(COMBINER_HINDEXED) K(COMBINER_INDEXED_BLOCK) K(COMBINER_HINDEXED_BLOCK) K(COMBINER_STRUCT)
    K(COMBINER_SUBARRAY) K(COMBINER_DARRAY) K(COMBINER_RESIZED) K(COMBINER_F90_REAL) K(COMBINER_F90_COMPLEX)
    K(COMBINER_F90_INTEGER) K(ORDER_C) K(DISTRIBUTE_BLOCK) K(DISTRIBUTE_CYCLIC) K(DISTRIBUTE_DFLT_DARG)

    K(BYTE) K(CHAR) K(SIGNED_CHAR) K(SHORT) K(INT) K(LONG) K(LONG_LONG) K(INT8_T) K(INT16_T) K(INT32_T) K(INT64_T)
    K(AINT) K(OFFSET) K(COUNT) K(UNSIGNED_CHAR) K(UNSIGNED_SHORT) K(UNSIGNED) K(UNSIGNED_LONG) K(UNSIGNED_LONG_LONG)
    K(UINT8_T) K(UINT16_T) K(UINT32_T) K(UINT64_T) K(FLOAT) K(DOUBLE) K(C_BOOL) K(CXX_BOOL) K(C_FLOAT_COMPLEX)
    K(C_DOUBLE_COMPLEX) K(CXX_FLOAT_COMPLEX) K(CXX_DOUBLE_COMPLEX) K(FLOAT_INT) K(DOUBLE_INT) K(LONG_INT) K(2INT)
    K(SHORT_INT) K(INTEGER) K(REAL) K(DOUBLE_PRECISION) K(COMPLEX) K(DOUBLE_COMPLEX) K(2INTEGER) K(LOGICAL)
#ifdef MPI_LOGICAL4
    K(LOGICAL1) K(LOGICAL2) K(LOGICAL4) K(LOGICAL8)
#endif
#ifdef MPI_INTEGER8
    K(INTEGER1) K(INTEGER2) K(INTEGER4) K(INTEGER8) K(REAL4) K(REAL8) K(COMPLEX8) K(COMPLEX16)
#endif
}
