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

// The index that zcoll_wait_any() gives if no request is running.
#define ZCOLL_NONE -1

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

// A call that goes on in the background. Each call `zcoll_X` has a form `zcoll_iX` that makes a request and starts
// it, and a form `zcoll_X_init` that only makes it. The buffers are the request's from a start until it has
// finished, and stay allocated until it is freed. Types, parts and ops may be freed at once.
typedef struct zcoll_request zcoll_request;

// A datatype. It never changes, any thread may use it, and types made from it keep what they need of it.
typedef struct zcoll_type zcoll_type;

// Memory on each rank that every rank can read and write, with no call by its owner. An access returns when its own
// buffers are done with, and others see it after a flush, an unlock or a fence.
typedef struct zcoll_window zcoll_window;

// One of the `ZCOLL_OP_` constants, which work on any type of one primitive, or what zcoll_op_new() gave.
typedef uint32_t zcoll_op;

// Puts `len` bytes from each rank in `all`, in rank order, and returns 0 if it could.
typedef int (*zcoll_allgather_fn)(void *context, const void *mine, void *all, size_t len);

// What a receive got.
typedef struct zcoll_received {
  size_t source;
  uint32_t tag;
  size_t bytes;
} zcoll_received;

// Sets `right[i]` to `left[i]` combined with `right[i]`, for `count` elements. The left ones are from lower ranks.
typedef void (*zcoll_op_fn)(void *context, const void *left, void *right, size_t count);

// Where an access goes: `count` instances of a type, from a byte of a rank's window on.
typedef struct zcoll_target {
  size_t rank;
  size_t offset;
  size_t count;
  const struct zcoll_type *of;
} zcoll_target;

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

// For windows only, as is the next.
#define ZCOLL_OP_REPLACE 12

#define ZCOLL_OP_NO_OP 13

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns when every rank has called it.
enum zcoll_status zcoll_barrier(struct zcoll_comm *comm);

enum zcoll_status zcoll_ibarrier(struct zcoll_comm *comm, struct zcoll_request **out);

enum zcoll_status zcoll_barrier_init(struct zcoll_comm *comm, struct zcoll_request **out);

// Copies the root's data to every other rank.
enum zcoll_status zcoll_bcast(struct zcoll_comm *comm,
                              void *data,
                              size_t count,
                              const struct zcoll_type *of,
                              size_t root);

enum zcoll_status zcoll_ibcast(struct zcoll_comm *comm,
                               void *data,
                               size_t count,
                               const struct zcoll_type *of,
                               size_t root,
                               struct zcoll_request **out);

enum zcoll_status zcoll_bcast_init(struct zcoll_comm *comm,
                                   void *data,
                                   size_t count,
                                   const struct zcoll_type *of,
                                   size_t root,
                                   struct zcoll_request **out);

// Combines every rank's input into every rank's output. If the two are the same, it works in place.
enum zcoll_status zcoll_allreduce(struct zcoll_comm *comm,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  const struct zcoll_type *of,
                                  zcoll_op op);

enum zcoll_status zcoll_iallreduce(struct zcoll_comm *comm,
                                   const void *input,
                                   void *output,
                                   size_t count,
                                   const struct zcoll_type *of,
                                   zcoll_op op,
                                   struct zcoll_request **out);

enum zcoll_status zcoll_allreduce_init(struct zcoll_comm *comm,
                                       const void *input,
                                       void *output,
                                       size_t count,
                                       const struct zcoll_type *of,
                                       zcoll_op op,
                                       struct zcoll_request **out);

// Likewise into the root's output. The other ranks may give the input twice.
enum zcoll_status zcoll_reduce(struct zcoll_comm *comm,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct zcoll_type *of,
                               zcoll_op op,
                               size_t root);

enum zcoll_status zcoll_ireduce(struct zcoll_comm *comm,
                                const void *input,
                                void *output,
                                size_t count,
                                const struct zcoll_type *of,
                                zcoll_op op,
                                size_t root,
                                struct zcoll_request **out);

enum zcoll_status zcoll_reduce_init(struct zcoll_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    const struct zcoll_type *of,
                                    zcoll_op op,
                                    size_t root,
                                    struct zcoll_request **out);

// Likewise over this rank and those below it.
enum zcoll_status zcoll_scan(struct zcoll_comm *comm,
                             const void *input,
                             void *output,
                             size_t count,
                             const struct zcoll_type *of,
                             zcoll_op op);

enum zcoll_status zcoll_iscan(struct zcoll_comm *comm,
                              const void *input,
                              void *output,
                              size_t count,
                              const struct zcoll_type *of,
                              zcoll_op op,
                              struct zcoll_request **out);

enum zcoll_status zcoll_scan_init(struct zcoll_comm *comm,
                                  const void *input,
                                  void *output,
                                  size_t count,
                                  const struct zcoll_type *of,
                                  zcoll_op op,
                                  struct zcoll_request **out);

// Likewise over the ranks below. Rank 0's output is not changed.
enum zcoll_status zcoll_exscan(struct zcoll_comm *comm,
                               const void *input,
                               void *output,
                               size_t count,
                               const struct zcoll_type *of,
                               zcoll_op op);

enum zcoll_status zcoll_iexscan(struct zcoll_comm *comm,
                                const void *input,
                                void *output,
                                size_t count,
                                const struct zcoll_type *of,
                                zcoll_op op,
                                struct zcoll_request **out);

enum zcoll_status zcoll_exscan_init(struct zcoll_comm *comm,
                                    const void *input,
                                    void *output,
                                    size_t count,
                                    const struct zcoll_type *of,
                                    zcoll_op op,
                                    struct zcoll_request **out);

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

enum zcoll_status zcoll_ireduce_scatter(struct zcoll_comm *comm,
                                        const void *input,
                                        size_t in_count,
                                        const struct zcoll_type *in_type,
                                        void *output,
                                        size_t out_count,
                                        const struct zcoll_type *out_type,
                                        zcoll_op op,
                                        struct zcoll_request **out);

enum zcoll_status zcoll_reduce_scatter_init(struct zcoll_comm *comm,
                                            const void *input,
                                            size_t in_count,
                                            const struct zcoll_type *in_type,
                                            void *output,
                                            size_t out_count,
                                            const struct zcoll_type *out_type,
                                            zcoll_op op,
                                            struct zcoll_request **out);

// Puts every rank's input in the root's output. The other ranks may give a count of 0 for it.
enum zcoll_status zcoll_gather(struct zcoll_comm *comm,
                               const void *input,
                               size_t in_count,
                               const struct zcoll_type *in_type,
                               void *output,
                               size_t out_count,
                               const struct zcoll_type *out_type,
                               size_t root);

enum zcoll_status zcoll_igather(struct zcoll_comm *comm,
                                const void *input,
                                size_t in_count,
                                const struct zcoll_type *in_type,
                                void *output,
                                size_t out_count,
                                const struct zcoll_type *out_type,
                                size_t root,
                                struct zcoll_request **out);

enum zcoll_status zcoll_gather_init(struct zcoll_comm *comm,
                                    const void *input,
                                    size_t in_count,
                                    const struct zcoll_type *in_type,
                                    void *output,
                                    size_t out_count,
                                    const struct zcoll_type *out_type,
                                    size_t root,
                                    struct zcoll_request **out);

// Gives each rank an equal share of the root's input. The other ranks may give a count of 0 for it.
enum zcoll_status zcoll_scatter(struct zcoll_comm *comm,
                                const void *input,
                                size_t in_count,
                                const struct zcoll_type *in_type,
                                void *output,
                                size_t out_count,
                                const struct zcoll_type *out_type,
                                size_t root);

enum zcoll_status zcoll_iscatter(struct zcoll_comm *comm,
                                 const void *input,
                                 size_t in_count,
                                 const struct zcoll_type *in_type,
                                 void *output,
                                 size_t out_count,
                                 const struct zcoll_type *out_type,
                                 size_t root,
                                 struct zcoll_request **out);

enum zcoll_status zcoll_scatter_init(struct zcoll_comm *comm,
                                     const void *input,
                                     size_t in_count,
                                     const struct zcoll_type *in_type,
                                     void *output,
                                     size_t out_count,
                                     const struct zcoll_type *out_type,
                                     size_t root,
                                     struct zcoll_request **out);

// Puts every rank's input in every rank's output.
enum zcoll_status zcoll_allgather(struct zcoll_comm *comm,
                                  const void *input,
                                  size_t in_count,
                                  const struct zcoll_type *in_type,
                                  void *output,
                                  size_t out_count,
                                  const struct zcoll_type *out_type);

enum zcoll_status zcoll_iallgather(struct zcoll_comm *comm,
                                   const void *input,
                                   size_t in_count,
                                   const struct zcoll_type *in_type,
                                   void *output,
                                   size_t out_count,
                                   const struct zcoll_type *out_type,
                                   struct zcoll_request **out);

enum zcoll_status zcoll_allgather_init(struct zcoll_comm *comm,
                                       const void *input,
                                       size_t in_count,
                                       const struct zcoll_type *in_type,
                                       void *output,
                                       size_t out_count,
                                       const struct zcoll_type *out_type,
                                       struct zcoll_request **out);

// Sends an equal share of the input to each rank.
enum zcoll_status zcoll_alltoall(struct zcoll_comm *comm,
                                 const void *input,
                                 size_t in_count,
                                 const struct zcoll_type *in_type,
                                 void *output,
                                 size_t out_count,
                                 const struct zcoll_type *out_type);

enum zcoll_status zcoll_ialltoall(struct zcoll_comm *comm,
                                  const void *input,
                                  size_t in_count,
                                  const struct zcoll_type *in_type,
                                  void *output,
                                  size_t out_count,
                                  const struct zcoll_type *out_type,
                                  struct zcoll_request **out);

enum zcoll_status zcoll_alltoall_init(struct zcoll_comm *comm,
                                      const void *input,
                                      size_t in_count,
                                      const struct zcoll_type *in_type,
                                      void *output,
                                      size_t out_count,
                                      const struct zcoll_type *out_type,
                                      struct zcoll_request **out);

// A gather into a part for each rank. The other ranks may give NULL for the parts.
enum zcoll_status zcoll_gatherv(struct zcoll_comm *comm,
                                const void *input,
                                size_t in_count,
                                const struct zcoll_type *in_type,
                                void *output,
                                const struct zcoll_parts *out_parts,
                                size_t root);

enum zcoll_status zcoll_igatherv(struct zcoll_comm *comm,
                                 const void *input,
                                 size_t in_count,
                                 const struct zcoll_type *in_type,
                                 void *output,
                                 const struct zcoll_parts *out_parts,
                                 size_t root,
                                 struct zcoll_request **out);

enum zcoll_status zcoll_gatherv_init(struct zcoll_comm *comm,
                                     const void *input,
                                     size_t in_count,
                                     const struct zcoll_type *in_type,
                                     void *output,
                                     const struct zcoll_parts *out_parts,
                                     size_t root,
                                     struct zcoll_request **out);

// A scatter from a part for each rank. The other ranks may give NULL for the parts.
enum zcoll_status zcoll_scatterv(struct zcoll_comm *comm,
                                 const void *input,
                                 const struct zcoll_parts *in_parts,
                                 void *output,
                                 size_t out_count,
                                 const struct zcoll_type *out_type,
                                 size_t root);

enum zcoll_status zcoll_iscatterv(struct zcoll_comm *comm,
                                  const void *input,
                                  const struct zcoll_parts *in_parts,
                                  void *output,
                                  size_t out_count,
                                  const struct zcoll_type *out_type,
                                  size_t root,
                                  struct zcoll_request **out);

enum zcoll_status zcoll_scatterv_init(struct zcoll_comm *comm,
                                      const void *input,
                                      const struct zcoll_parts *in_parts,
                                      void *output,
                                      size_t out_count,
                                      const struct zcoll_type *out_type,
                                      size_t root,
                                      struct zcoll_request **out);

// An allgather into a part for each rank.
enum zcoll_status zcoll_allgatherv(struct zcoll_comm *comm,
                                   const void *input,
                                   size_t in_count,
                                   const struct zcoll_type *in_type,
                                   void *output,
                                   const struct zcoll_parts *out_parts);

enum zcoll_status zcoll_iallgatherv(struct zcoll_comm *comm,
                                    const void *input,
                                    size_t in_count,
                                    const struct zcoll_type *in_type,
                                    void *output,
                                    const struct zcoll_parts *out_parts,
                                    struct zcoll_request **out);

enum zcoll_status zcoll_allgatherv_init(struct zcoll_comm *comm,
                                        const void *input,
                                        size_t in_count,
                                        const struct zcoll_type *in_type,
                                        void *output,
                                        const struct zcoll_parts *out_parts,
                                        struct zcoll_request **out);

// An alltoall with a part of any size and type for each rank.
enum zcoll_status zcoll_alltoallw(struct zcoll_comm *comm,
                                  const void *input,
                                  const struct zcoll_parts *in_parts,
                                  void *output,
                                  const struct zcoll_parts *out_parts);

enum zcoll_status zcoll_ialltoallw(struct zcoll_comm *comm,
                                   const void *input,
                                   const struct zcoll_parts *in_parts,
                                   void *output,
                                   const struct zcoll_parts *out_parts,
                                   struct zcoll_request **out);

enum zcoll_status zcoll_alltoallw_init(struct zcoll_comm *comm,
                                       const void *input,
                                       const struct zcoll_parts *in_parts,
                                       void *output,
                                       const struct zcoll_parts *out_parts,
                                       struct zcoll_request **out);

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

// Like zcoll_comm_shrink(), which fails on the smaller side of a split network. This goes on there too.
enum zcoll_status zcoll_comm_shrink_anyway(struct zcoll_comm *comm, struct zcoll_comm **out);

// Names it in this rank's warnings, errors, trace and answers to `zcoll status`.
enum zcoll_status zcoll_comm_set_name(struct zcoll_comm *comm, const char *name);

// This process's rank, or 0 for NULL.
size_t zcoll_comm_rank(const struct zcoll_comm *comm);

// The number of ranks, or 0 for NULL.
size_t zcoll_comm_size(const struct zcoll_comm *comm);

// Collective. Frees a communicator, and fails if the ranks have differed in any call.
enum zcoll_status zcoll_comm_close(struct zcoll_comm *comm);

// Frees a communicator without waiting for the other ranks, or does nothing with NULL.
void zcoll_comm_free(struct zcoll_comm *comm);

// Zeroed pages that are registered once, and that the node's other ranks read directly. A forked child gets a copy.
enum zcoll_status zcoll_alloc(size_t bytes, void **out);

// Frees what zcoll_alloc() gave, or does nothing with NULL.
enum zcoll_status zcoll_free(void *memory);

// Sends a message.
enum zcoll_status zcoll_send(struct zcoll_comm *comm,
                             const void *data,
                             size_t count,
                             const struct zcoll_type *of,
                             size_t to,
                             uint32_t tag);

enum zcoll_status zcoll_isend(struct zcoll_comm *comm,
                              const void *data,
                              size_t count,
                              const struct zcoll_type *of,
                              size_t to,
                              uint32_t tag,
                              struct zcoll_request **out);

enum zcoll_status zcoll_send_init(struct zcoll_comm *comm,
                                  const void *data,
                                  size_t count,
                                  const struct zcoll_type *of,
                                  size_t to,
                                  uint32_t tag,
                                  struct zcoll_request **out);

// Receives a message that fits the room. `received` may be NULL.
enum zcoll_status zcoll_recv(struct zcoll_comm *comm,
                             void *room,
                             size_t room_count,
                             const struct zcoll_type *room_of,
                             int64_t from,
                             int64_t tag,
                             struct zcoll_received *received);

enum zcoll_status zcoll_irecv(struct zcoll_comm *comm,
                              void *room,
                              size_t room_count,
                              const struct zcoll_type *room_of,
                              int64_t from,
                              int64_t tag,
                              struct zcoll_request **out);

enum zcoll_status zcoll_recv_init(struct zcoll_comm *comm,
                                  void *room,
                                  size_t room_count,
                                  const struct zcoll_type *room_of,
                                  int64_t from,
                                  int64_t tag,
                                  struct zcoll_request **out);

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

enum zcoll_status zcoll_isendrecv(struct zcoll_comm *comm,
                                  const void *data,
                                  size_t count,
                                  const struct zcoll_type *of,
                                  size_t to,
                                  void *room,
                                  size_t room_count,
                                  const struct zcoll_type *room_of,
                                  int64_t from,
                                  uint32_t tag,
                                  struct zcoll_request **out);

enum zcoll_status zcoll_sendrecv_init(struct zcoll_comm *comm,
                                      const void *data,
                                      size_t count,
                                      const struct zcoll_type *of,
                                      size_t to,
                                      void *room,
                                      size_t room_count,
                                      const struct zcoll_type *room_of,
                                      int64_t from,
                                      uint32_t tag,
                                      struct zcoll_request **out);

// An op from an associative function, on elements of up to 8 KiB whose data lies between 0 and their extent.
// The function runs only on a thread that is in a call of zcoll's, and cannot make one.
enum zcoll_status zcoll_op_new(zcoll_op_fn function,
                               void *context,
                               const struct zcoll_type *element,
                               int is_commutative,
                               zcoll_op *out);

// Frees what zcoll_op_new() gave. Requests that use the op keep it.
enum zcoll_status zcoll_op_free(zcoll_op op);

// Starts a request that is not running, on the communicator that made it.
// All ranks start a communicator's collectives in the same order.
enum zcoll_status zcoll_start(struct zcoll_comm *comm, struct zcoll_request *request);

// Waits for a request, which can then be started again or freed. `received` may be NULL, here and below.
enum zcoll_status zcoll_wait(struct zcoll_request *request, struct zcoll_received *received);

// Does as zcoll_wait() if that need not wait, and sets `is_over` to whether it did.
enum zcoll_status zcoll_test(struct zcoll_request *request, int *is_over, struct zcoll_received *received);

// Waits for every request of a list that is not NULL, and returns the first error.
enum zcoll_status zcoll_wait_all(size_t count, struct zcoll_request *const *requests);

// Waits for one running request of a list, and gives its index, also if it has failed.
enum zcoll_status zcoll_wait_any(size_t count,
                                 struct zcoll_request *const *requests,
                                 int64_t *index,
                                 struct zcoll_received *received);

// Frees a request, or does nothing with NULL. One that is running is waited for, but an unmatched receive is taken back.
void zcoll_request_free(struct zcoll_request *request);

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

// Packs a buffer into the start of `room` bytes. Either may be on a GPU.
enum zcoll_status zcoll_pack(const void *typed, size_t count, const struct zcoll_type *of, void *packed, size_t room);

// Unpacks a buffer from the start of `len` bytes. Either may be on a GPU.
enum zcoll_status zcoll_unpack(const void *packed, size_t len, void *typed, size_t count, const struct zcoll_type *of);

// Collective. A window of zeros, with any number of bytes on each rank. Unless `memory` is NULL, it gets the address
// of this rank's, which may be used directly between two fences while no rank accesses it.
enum zcoll_status zcoll_window_new(struct zcoll_comm *comm, size_t bytes, void **memory, struct zcoll_window **out);

// Frees a window without waiting for the other ranks, or does nothing with NULL. They can go on reaching its memory.
void zcoll_window_free(struct zcoll_window *window);

// Copies data into a window.
enum zcoll_status zcoll_put(struct zcoll_window *window,
                            const void *data,
                            size_t count,
                            const struct zcoll_type *of,
                            struct zcoll_target target);

// Copies data out of a window.
enum zcoll_status zcoll_get(struct zcoll_window *window,
                            void *room,
                            size_t count,
                            const struct zcoll_type *of,
                            struct zcoll_target target);

// Combines data into a window with a built-in op, atomically for each element. Unless `old` is NULL, it gets the
// elements as they were, in the data's layout. With ZCOLL_OP_NO_OP, `data` may be NULL.
enum zcoll_status zcoll_accumulate(struct zcoll_window *window,
                                   const void *data,
                                   void *old,
                                   size_t count,
                                   const struct zcoll_type *of,
                                   struct zcoll_target target,
                                   zcoll_op op);

// Stores `desired` if up to 64 bytes of a window are as `expected`, and puts what they were in `old`.
enum zcoll_status zcoll_compare_and_swap(struct zcoll_window *window,
                                         const void *expected,
                                         const void *desired,
                                         void *old,
                                         size_t bytes,
                                         size_t rank,
                                         size_t offset);

// Waits until this rank's accesses to a rank have taken effect there.
enum zcoll_status zcoll_flush(struct zcoll_window *window, size_t rank);

// Likewise for every rank.
enum zcoll_status zcoll_flush_all(struct zcoll_window *window);

// Collective. Every access that any rank made before it has taken effect when it returns.
enum zcoll_status zcoll_fence(struct zcoll_window *window);

// Takes the lock of a rank's window. It keeps out only other holders.
enum zcoll_status zcoll_lock(struct zcoll_window *window, size_t rank, int is_exclusive);

// Flushes, and gives the lock up.
enum zcoll_status zcoll_unlock(struct zcoll_window *window, size_t rank);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ZCOLL_H */
