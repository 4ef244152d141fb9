// zcoll for C. Made by cbindgen: change the Rust source, and run scripts/generate-header.
//
// A buffer is an address, a count and a type, as in MPI. Each function returns ZCOLL_OK or a code,
// and zcoll_last_error() then has the cause. A communicator is for one thread at a time.

#ifndef ZCOLL_H
#define ZCOLL_H

#include <stddef.h>
#include <stdint.h>

// As a source or a tag, it takes any.
#define ZCOLL_ANY -1

// How a call went. The first four errors send nothing, and leave a communicator usable.
typedef enum zcoll_status {
  ZCOLL_OK = 0,
  ZCOLL_ERROR_ARGUMENT = 1,
  // The arguments or the text describe no type.
  ZCOLL_ERROR_DATATYPE = 2,
  ZCOLL_ERROR_OUT_OF_BOUNDS = 3,
  // A layout that would be written names some byte twice.
  ZCOLL_ERROR_OVERLAP = 4,
  ZCOLL_ERROR_SETTING = 5,
  ZCOLL_ERROR_STARTUP = 6,
  ZCOLL_ERROR_DEVICE = 7,
  ZCOLL_ERROR_OFFLOAD = 8,
  ZCOLL_ERROR_SYSTEM = 9,
  // A rank has died or left. zcoll_comm_shrink() gives a communicator of the others.
  ZCOLL_ERROR_RANK_LOST = 10,
  // Ranks made calls that do not go together.
  ZCOLL_ERROR_MISMATCH = 11,
  ZCOLL_ERROR_TIMEOUT = 12,
  // The communicator was failed by an error elsewhere.
  ZCOLL_ERROR_FAILED = 13,
  // A fault in zcoll itself.
  ZCOLL_ERROR_INTERNAL = 14,
} zcoll_status;

// A group of ranks.
typedef struct zcoll_comm zcoll_comm;

// A layout for each rank, all in one buffer.
typedef struct zcoll_parts zcoll_parts;

// A datatype. It never changes, any thread may use it, and types made from it keep what they need of it.
typedef struct zcoll_type zcoll_type;

// One of the `ZCOLL_OP_` constants. Each works on any type of one primitive.
typedef uint32_t zcoll_op;

// Puts `len` bytes from each rank in `all`, in rank order, and returns 0 if it could.
typedef int (*zcoll_allgather_fn)(void *context, const void *mine, void *all, size_t len);

// What a receive got.
typedef struct zcoll_received {
  size_t source;
  uint32_t tag;
  size_t bytes;
} zcoll_received;

#define ZCOLL_OP_SUM 0

#define ZCOLL_OP_PRODUCT 1

#define ZCOLL_OP_MIN 2

#define ZCOLL_OP_MAX 3

#define ZCOLL_OP_LOGICAL_AND 4

#define ZCOLL_OP_LOGICAL_OR 5

#define ZCOLL_OP_LOGICAL_XOR 6

#define ZCOLL_OP_BIT_AND 7

#define ZCOLL_OP_BIT_OR 8

#define ZCOLL_OP_BIT_XOR 9

#define ZCOLL_OP_MINLOC 10

#define ZCOLL_OP_MAXLOC 11

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns when every rank has called it.
enum zcoll_status zcoll_barrier(struct zcoll_comm *comm);

// Copies the root's data to every other rank.
enum zcoll_status zcoll_bcast(struct zcoll_comm *comm,
                              void *data,
                              size_t count,
                              const struct zcoll_type *of,
                              size_t root);

// Combines every rank's input into every rank's output. If the two are the same, it works in place.
enum zcoll_status zcoll_allreduce(struct zcoll_comm *comm,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  const struct zcoll_type *of,
                                  zcoll_op op);

// Likewise into the root's output. The other ranks may give the input twice.
enum zcoll_status zcoll_reduce(struct zcoll_comm *comm,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct zcoll_type *of,
                               zcoll_op op,
                               size_t root);

// Likewise over this rank and those below it.
enum zcoll_status zcoll_scan(struct zcoll_comm *comm,
                             const void *input,
                             void *output,
                             size_t count,
                             const struct zcoll_type *of,
                             zcoll_op op);

// Likewise over the ranks below. Rank 0's output is not changed.
enum zcoll_status zcoll_exscan(struct zcoll_comm *comm,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct zcoll_type *of,
                               zcoll_op op);

// Combines every rank's input, and gives each an equal share.
// Here and below, a count is of the whole buffer, and the two buffers do not overlap.
enum zcoll_status zcoll_reduce_scatter(struct zcoll_comm *comm,
                                       const void *input,
                                       size_t in_count,
                                       const struct zcoll_type *in_type,
                                       void *output,
                                       size_t out_count,
                                       const struct zcoll_type *out_type,
                                       zcoll_op op);

// Puts every rank's input in the root's output. The other ranks may give a count of 0 for it.
enum zcoll_status zcoll_gather(struct zcoll_comm *comm,
                               const void *input,
                               size_t in_count,
                               const struct zcoll_type *in_type,
                               void *output,
                               size_t out_count,
                               const struct zcoll_type *out_type,
                               size_t root);

// Gives each rank an equal share of the root's input. The other ranks may give a count of 0 for it.
enum zcoll_status zcoll_scatter(struct zcoll_comm *comm,
                                const void *input,
                                size_t in_count,
                                const struct zcoll_type *in_type,
                                void *output,
                                size_t out_count,
                                const struct zcoll_type *out_type,
                                size_t root);

// Puts every rank's input in every rank's output.
enum zcoll_status zcoll_allgather(struct zcoll_comm *comm,
                                  const void *input,
                                  size_t in_count,
                                  const struct zcoll_type *in_type,
                                  void *output,
                                  size_t out_count,
                                  const struct zcoll_type *out_type);

// Sends an equal share of the input to each rank.
enum zcoll_status zcoll_alltoall(struct zcoll_comm *comm,
                                 const void *input,
                                 size_t in_count,
                                 const struct zcoll_type *in_type,
                                 void *output,
                                 size_t out_count,
                                 const struct zcoll_type *out_type);

// A gather into a part for each rank. The other ranks may give NULL for the parts.
enum zcoll_status zcoll_gatherv(struct zcoll_comm *comm,
                                const void *input,
                                size_t in_count,
                                const struct zcoll_type *in_type,
                                void *output,
                                const struct zcoll_parts *out_parts,
                                size_t root);

// A scatter from a part for each rank. The other ranks may give NULL for the parts.
enum zcoll_status zcoll_scatterv(struct zcoll_comm *comm,
                                 const void *input,
                                 const struct zcoll_parts *in_parts,
                                 void *output,
                                 size_t out_count,
                                 const struct zcoll_type *out_type,
                                 size_t root);

// An allgather into a part for each rank.
enum zcoll_status zcoll_allgatherv(struct zcoll_comm *comm,
                                   const void *input,
                                   size_t in_count,
                                   const struct zcoll_type *in_type,
                                   void *output,
                                   const struct zcoll_parts *out_parts);

// An alltoall with a part of any size and type for each rank.
enum zcoll_status zcoll_alltoallw(struct zcoll_comm *comm,
                                  const void *input,
                                  const struct zcoll_parts *in_parts,
                                  void *output,
                                  const struct zcoll_parts *out_parts);

// Collective. All the ranks of the launcher's job, or a job of one.
enum zcoll_status zcoll_comm_world(struct zcoll_comm **out);

// Collective. A job of ranks that can already talk, as those of an MPI communicator can.
enum zcoll_status zcoll_comm_from_allgather(size_t rank,
                                            size_t size,
                                            zcoll_allgather_fn allgather,
                                            void *context,
                                            struct zcoll_comm **out);

// Collective. The same ranks, with calls of their own.
enum zcoll_status zcoll_comm_dup(struct zcoll_comm *comm, struct zcoll_comm **out);

// Collective. The ranks that give the same colour, ordered by key.
enum zcoll_status zcoll_comm_split(struct zcoll_comm *comm, uint64_t colour, int64_t key, struct zcoll_comm **out);

// Collective among the survivors of a dead rank, who get a communicator that works.
enum zcoll_status zcoll_comm_shrink(struct zcoll_comm *comm, struct zcoll_comm **out);

// This process's rank, or 0 for NULL.
size_t zcoll_comm_rank(const struct zcoll_comm *comm);

// The number of ranks, or 0 for NULL.
size_t zcoll_comm_size(const struct zcoll_comm *comm);

// Collective. Frees a communicator, and fails if the ranks have differed in any call.
enum zcoll_status zcoll_comm_close(struct zcoll_comm *comm);

// Frees a communicator without waiting for the other ranks, or does nothing with NULL.
void zcoll_comm_free(struct zcoll_comm *comm);

// Sends a message.
enum zcoll_status zcoll_send(struct zcoll_comm *comm,
                             const void *data,
                             size_t count,
                             const struct zcoll_type *of,
                             size_t to,
                             uint32_t tag);

// Receives a message that fits the room. `received` may be NULL.
enum zcoll_status zcoll_recv(struct zcoll_comm *comm,
                             void *room,
                             size_t room_count,
                             const struct zcoll_type *room_of,
                             int64_t from,
                             int64_t tag,
                             struct zcoll_received *received);

// A send and a receive at once, with one tag.
enum zcoll_status zcoll_sendrecv(struct zcoll_comm *comm,
                                 const void *data,
                                 size_t count,
                                 const struct zcoll_type *of,
                                 size_t to,
                                 void *room,
                                 size_t room_count,
                                 const struct zcoll_type *room_of,
                                 int64_t from,
                                 uint32_t tag,
                                 struct zcoll_received *received);

// Zeroed pages that are registered once, and that the node's other ranks read directly. A forked child gets a copy.
enum zcoll_status zcoll_alloc(size_t bytes, void **out);

// Frees what zcoll_alloc() gave, or does nothing with NULL.
enum zcoll_status zcoll_free(void *memory);

// The cause of this thread's last error, and its cure. It is valid until the thread's next error.
const char *zcoll_last_error(void);

// Any type, from the notation: "double", "f32" or "vector(64,1,100,f64)".
enum zcoll_status zcoll_type_parse(const char *text, struct zcoll_type **out);

// `count` instances, one extent apart.
enum zcoll_status zcoll_type_contiguous(size_t count, const struct zcoll_type *of, struct zcoll_type **out);

// `count` blocks of `len` instances, `stride` extents apart.
enum zcoll_status zcoll_type_vector(size_t count,
                                    size_t len,
                                    ptrdiff_t stride,
                                    const struct zcoll_type *of,
                                    struct zcoll_type **out);

// `count` blocks of `len` instances, `stride` bytes apart.
enum zcoll_status zcoll_type_hvector(size_t count,
                                     size_t len,
                                     ptrdiff_t stride,
                                     const struct zcoll_type *of,
                                     struct zcoll_type **out);

// `count` blocks at displacements in extents.
enum zcoll_status zcoll_type_indexed(size_t count,
                                     const size_t *lens,
                                     const ptrdiff_t *displacements,
                                     const struct zcoll_type *of,
                                     struct zcoll_type **out);

// `count` blocks at displacements in bytes.
enum zcoll_status zcoll_type_hindexed(size_t count,
                                      const size_t *lens,
                                      const ptrdiff_t *displacements,
                                      const struct zcoll_type *of,
                                      struct zcoll_type **out);

// `count` blocks of one length, at displacements in extents.
enum zcoll_status zcoll_type_indexed_block(size_t count,
                                           size_t len,
                                           const ptrdiff_t *displacements,
                                           const struct zcoll_type *of,
                                           struct zcoll_type **out);

// `count` blocks of their own types, at displacements in bytes.
enum zcoll_status zcoll_type_struct(size_t count,
                                    const size_t *lens,
                                    const ptrdiff_t *displacements,
                                    const struct zcoll_type *const *types,
                                    struct zcoll_type **out);

// A box in an array whose last index varies fastest.
enum zcoll_status zcoll_type_subarray(size_t axes,
                                      const size_t *sizes,
                                      const size_t *subsizes,
                                      const size_t *starts,
                                      const struct zcoll_type *of,
                                      struct zcoll_type **out);

// The same data with other bounds.
enum zcoll_status zcoll_type_resized(ptrdiff_t lb,
                                     ptrdiff_t extent,
                                     const struct zcoll_type *of,
                                     struct zcoll_type **out);

// The bytes of data in one instance, or 0 for NULL.
size_t zcoll_type_size(const struct zcoll_type *of);

// The distance from one instance to the next, or 0 for NULL.
ptrdiff_t zcoll_type_extent(const struct zcoll_type *of);

// Frees a type, or does nothing with NULL.
void zcoll_type_free(struct zcoll_type *of);

// Part i of `count` is `counts[i]` instances of `types[i]` at byte `displacements[i]`.
enum zcoll_status zcoll_parts_new(size_t count,
                                  const struct zcoll_type *const *types,
                                  const size_t *counts,
                                  const ptrdiff_t *displacements,
                                  struct zcoll_parts **out);

// Frees parts, or does nothing with NULL.
void zcoll_parts_free(struct zcoll_parts *parts);

// Packs a buffer into the start of `room` bytes.
enum zcoll_status zcoll_pack(const void *typed, size_t count, const struct zcoll_type *of, void *packed, size_t room);

// Unpacks a buffer from the start of `len` bytes.
enum zcoll_status zcoll_unpack(const void *packed, size_t len, void *typed, size_t count, const struct zcoll_type *of);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ZCOLL_H */
