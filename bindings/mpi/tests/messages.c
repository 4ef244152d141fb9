// What the standard says of point-to-point calls, and what programs count on beyond that. Each rank talks to its neighbours on a ring.
// usage: messages [/LIBRARY] [PART...]    The library is loaded once the ranks have agreed on zcoll.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "check.h"

#ifdef MPI_ABI_VERSION
#define MPI_Message_c2f MPI_Message_toint
#define MPI_Message_f2c MPI_Message_fromint
#endif
enum { LONG = 300000, UNTOUCHED = -7 };
// One for each protocol.
static const int lengths[] = {0, 1, 700, 9000, 16384, 40000, LONG};
#define EACH_LENGTH for (int i = 0, n = 0; i < 7 && (n = lengths[i], 1); i++)
// It has the world's ranks in reverse.
static MPI_Comm ring;
static int rank, size, next, last, out[3 * LONG], in[3 * LONG + 1];

static void fill(void) {
    for (int i = 0; i < 3 * LONG; i++) out[i] = 1000 * i + rank, in[i] = UNTOUCHED;
}
// The room has the first n of the last rank's numbers, `step` apart there and `apart` here, and nothing else.
static void expect_data(int n, int step, int apart) {
    for (int i = 0; i < 3 * LONG; i++) EXPECT(in[i] == (i % apart || i / apart >= n ? UNTOUCHED : 1000 * (i / apart * step) + last));
    fill();
}
static int count_of(MPI_Status *status, MPI_Datatype type) {
    int count;
    return MPI_Get_count(status, type, &count), count;
}
static MPI_Datatype spaced(int n, int apart) {
    MPI_Datatype type;
    return MPI_Type_vector(n, 1, apart, MPI_INT, &type), MPI_Type_commit(&type), type;
}

static void modes(void) {
    __typeof__(&MPI_Send) blocking[] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    __typeof__(&MPI_Isend) started[] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend, MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    int room = 8 * LONG;
    void *attached = malloc(room);
    MPI_Buffer_attach(attached, room);
    for (int form = 0; form < 12; form++) EACH_LENGTH {
        MPI_Request both[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Status statuses[2];
        int step = 1 + form % 3, apart = 1 + (form + i) % 2;
        MPI_Datatype sent = spaced(n, step), got = spaced(LONG, apart);
        (form < 8 ? MPI_Irecv : MPI_Recv_init)(in, 1, got, i % 2 ? last : MPI_ANY_SOURCE, i % 3 ? form : MPI_ANY_TAG, ring, &both[0]);
        if (form >= 8) started[form - 4](out, 1, sent, next, form, ring, &both[1]), MPI_Type_free(&sent);
        MPI_Type_free(&got);
        for (int run = 0; run < (form < 8 ? 1 : 2); run++) {
            if (form >= 8) MPI_Start(&both[0]);
            MPI_Barrier(ring);
            if (form < 4) blocking[form](out, 1, sent, next, form, ring), MPI_Type_free(&sent);
            else if (form < 8) started[form - 4](out, 1, sent, next, form, ring, &both[1]), MPI_Type_free(&sent);
            else MPI_Startall(1, &both[1]);
            MPI_Waitall(2, both, statuses);
            EXPECT(statuses->MPI_SOURCE == last && statuses->MPI_TAG == form && count_of(statuses, MPI_INT) == n);
            expect_data(n, step, apart);
        }
        for (int side = 0; side < 2 && form >= 8; side++) MPI_Request_free(&both[side]);
        EXPECT(both[0] == MPI_REQUEST_NULL && both[1] == MPI_REQUEST_NULL);
    }
    MPI_Buffer_detach(&attached, &room), free(attached);
}

static void persistent(void) {
    MPI_Request both[2];
    MPI_Send_init(out, 100, MPI_INT, next, 0, ring, &both[0]), MPI_Recv_init(in, 100, MPI_INT, last, 0, ring, &both[1]);
    for (int run = 0; run < 5; run++) MPI_Startall(2, both), MPI_Waitall(2, both, (MPI_Status[2]){0}), expect_data(100, 1, 1);
    MPI_Request_free(&both[0]), MPI_Request_free(&both[1]);
}

static void synchronous(void) {
    for (int n = 0; n < 2; n++) {
        MPI_Request request;
        int is_done;
        MPI_Issend(out, n, MPI_INT, next, 0, ring, &request), MPI_Probe(last, 0, ring, IGNORE), MPI_Barrier(ring);
        MPI_Test(&request, &is_done, IGNORE), MPI_Barrier(ring);
        EXPECT(!is_done);
        MPI_Recv(in, n, MPI_INT, last, 0, ring, IGNORE), MPI_Wait(&request, IGNORE), expect_data(n, 1, 1);
    }
}

static void exchanges(void) {
    MPI_Status status;
    EACH_LENGTH {
        MPI_Sendrecv(out, 4 * n, MPI_BYTE, next, 1, in, LONG, MPI_FLOAT, last, 1, ring, &status), expect_data(n, 1, 1);
        EXPECT(count_of(&status, MPI_INT) == n && count_of(&status, MPI_DOUBLE) == (n % 2 ? MPI_UNDEFINED : n / 2));
        memcpy(in, out, 4 * n), MPI_Sendrecv_replace(in, n, MPI_INT, next, 2, MPI_ANY_SOURCE, 2, ring, IGNORE), expect_data(n, 1, 1);
        MPI_Sendrecv(out, n, MPI_INT, rank, 3, in, n, MPI_INT, rank, 3, ring, IGNORE);
        EXPECT(!memcmp(in, out, 4 * n)), fill();
#if MPI_VERSION >= 4 && !defined(OPEN_MPI)
        MPI_Request request;
        MPI_Isendrecv_c(out, n, MPI_INT, next, 4, in, n, MPI_INT, last, 4, ring, &request), MPI_Wait(&request, IGNORE), expect_data(n, 1, 1);
#endif
    }
    int elements;
    MPI_Datatype triple = spaced(3, 2);
    MPI_Sendrecv(out, 2, MPI_INT, next, 1, in, 2, triple, last, 1, ring, &status), expect_data(2, 1, 2);
    MPI_Get_elements(&status, triple, &elements);
    EXPECT(elements == 2 && count_of(&status, triple) == MPI_UNDEFINED), MPI_Type_free(&triple);
    MPI_Sendrecv(out, 5, MPI_INT, MPI_PROC_NULL, 1, in, 5, MPI_INT, MPI_PROC_NULL, 1, ring, &status), expect_data(0, 1, 1);
    EXPECT(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && count_of(&status, MPI_INT) == 0);
}

static void errors(void) {
    MPI_Comm_set_errhandler(ring, MPI_ERRORS_RETURN);
    EACH_LENGTH for (int apart = 1; n > 0 && apart < 3; apart++) {
        MPI_Request both[2];
        MPI_Status statuses[2];
        MPI_Datatype got = spaced(n / 2, apart);
        MPI_Isend(out, n, MPI_INT, next, 0, ring, &both[0]);
        if (apart == 1) EXPECT(class_of(MPI_Recv(in, 1, got, last, 0, ring, IGNORE)) == MPI_ERR_TRUNCATE && !MPI_Wait(both, IGNORE));
        else {
            MPI_Irecv(in, 1, got, last, 0, ring, &both[1]);
            EXPECT(MPI_Waitall(2, both, statuses) == MPI_ERR_IN_STATUS);
            EXPECT(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
        }
        expect_data(n / 2, 1, apart), MPI_Type_free(&got);
    }
    EXPECT(class_of(MPI_Send(out, 1, MPI_INT, size, 0, ring)) == MPI_ERR_RANK);
    EXPECT(class_of(MPI_Send(out, 1, MPI_INT, next, MPI_ANY_TAG, ring)) == MPI_ERR_TAG);
    EXPECT(class_of(MPI_Recv(in, -1, MPI_INT, last, 0, ring, IGNORE)) == MPI_ERR_COUNT);
    MPI_Comm_set_errhandler(ring, MPI_ERRORS_ARE_FATAL);
}

// All ranks send far more than a receiver's credits cover before any receives.
static void early_sends(void) {
    for (int i = 0; i < 3000; i++) MPI_Send(out + i, i % 100 ? 200 : 16384, MPI_INT, next, i, ring);
    for (int i = 0; i < 3000; i++) {
        MPI_Status status;
        MPI_Recv(in, LONG, MPI_INT, last, MPI_ANY_TAG, ring, &status);
        int n = count_of(&status, MPI_INT);
        EXPECT(status.MPI_TAG == i && n == (i % 100 ? 200 : 16384) && in[n - 1] == 1000 * (i + n - 1) + last);
    }
    fill();
}

static void probes(void) {
    EACH_LENGTH {
        MPI_Request all[3] = {[2] = MPI_REQUEST_NULL};
        MPI_Message message;
        MPI_Status status;
        int is_found = 0;
        MPI_Isend(out, n, MPI_INT, next, 5, ring, &all[0]), MPI_Isend(out, 1, MPI_INT, next, 5, ring, &all[1]);
        while (!is_found) MPI_Iprobe(MPI_ANY_SOURCE, 5, ring, &is_found, &status);
        EXPECT(status.MPI_SOURCE == last && count_of(&status, MPI_INT) == n);
        i % 2 ? MPI_Mprobe(last, MPI_ANY_TAG, ring, &message, &status) : MPI_Improbe(last, 5, ring, &is_found, &message, &status);
        EXPECT(is_found && status.MPI_TAG == 5 && count_of(&status, MPI_INT) == n);
        MPI_Recv(in, LONG, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, ring, IGNORE), expect_data(1, 1, 1);
        message = MPI_Message_f2c(MPI_Message_c2f(message)), status.MPI_TAG = 0;
        i % 3 ? MPI_Mrecv(in, LONG, MPI_INT, &message, &status) : (MPI_Imrecv(in, n, MPI_INT, &message, &all[2]), MPI_Wait(&all[2], &status));
        EXPECT(message == MPI_MESSAGE_NULL && status.MPI_SOURCE == last && status.MPI_TAG == 5), expect_data(n, 1, 1);
        MPI_Wait(&all[0], IGNORE), MPI_Wait(&all[1], IGNORE), MPI_Barrier(ring);
    }
}

static void cancelled_and_freed(void) {
    MPI_Request request;
    MPI_Status status;
    MPI_Comm brief;
    int is_cancelled;
    MPI_Recv_init(in, LONG, MPI_INT, last, 6, ring, &request);
    for (int is_sent = 0; is_sent < 2; is_sent++) {
        MPI_Start(&request);
        if (is_sent) MPI_Send(out, 9, MPI_INT, next, 6, ring), MPI_Sendrecv(out, 0, MPI_INT, next, 7, in, 0, MPI_INT, last, 7, ring, IGNORE);
        MPI_Cancel(&request), MPI_Barrier(ring), MPI_Wait(&request, &status), MPI_Test_cancelled(&status, &is_cancelled);
        EXPECT(is_cancelled == !is_sent), expect_data(9 * is_sent, 1, 1);
    }
    MPI_Request_free(&request);

    MPI_Comm_dup(ring, &brief);
    MPI_Isend(out, LONG, MPI_INT, next, 0, brief, &request), MPI_Request_free(&request);
    MPI_Irecv(in, LONG, MPI_INT, last, 0, brief, &request), MPI_Comm_free(&brief);
    MPI_Wait(&request, IGNORE), MPI_Barrier(ring), expect_data(LONG, 1, 1);
}

// Each library has to go on while a rank waits in the other.
static void beside_the_host(void) {
    MPI_Comm hosts;
    MPI_Request both[2];
    MPI_Datatype sent = spaced(LONG, 2);
    MPI_Comm_idup(ring, &hosts, both), MPI_Wait(both, IGNORE);
    for (int round = 0; round < 4; round++) {
        MPI_Comm first = round % 2 ? ring : hosts, second = round % 2 ? hosts : ring;
        if (rank == 0) {
            round < 2 ? MPI_Isend(out, 1, sent, 1, 0, first, both) : MPI_Irecv(in, LONG, MPI_INT, 1, 0, first, both);
            MPI_Irecv(NULL, 0, MPI_INT, 1, 0, second, &both[1]), MPI_Wait(&both[1], IGNORE), MPI_Wait(both, IGNORE);
        } else if (rank == 1) {
            round < 2 ? MPI_Recv(in, LONG, MPI_INT, 0, 0, first, IGNORE) : MPI_Send(out, 1, sent, 0, 0, first);
            MPI_Send(NULL, 0, MPI_INT, 0, 0, second);
        }
        EXPECT(rank != (round < 2) || in[LONG - 1] == out[2 * LONG - 2] + 1 - 2 * rank), fill();
    }
    for (int ours = 0, index; ours < 2; ours++) {
        MPI_Irecv(in, 1, MPI_INT, last, 0, hosts, &both[0]), MPI_Irecv(in + 1, 1, MPI_INT, last, 0, ring, &both[1]);
        MPI_Send(out, 1, MPI_INT, next, 0, ours ? ring : hosts), MPI_Waitany(2, both, &index, IGNORE), MPI_Barrier(ring);
        MPI_Send(out, 1, MPI_INT, next, 0, ours ? hosts : ring), MPI_Wait(&both[!ours], IGNORE);
        EXPECT(index == ours && in[0] == last && in[1] == last), fill();
    }
    MPI_Type_free(&sent), MPI_Comm_free(&hosts);
}

static void *talk(void *tag) {
    int own = *(int *)tag, n = lengths[own + 1], *room = in + own * 50000;
    for (int i = 0; i < 50; i++) {
        MPI_Request request;
        MPI_Message message;
        MPI_Isend(out + i, n, MPI_INT, next, own, ring, &request);
        i % 2 ? MPI_Recv(room, n, MPI_INT, MPI_ANY_SOURCE, own, ring, IGNORE)
              : (MPI_Mprobe(last, own, ring, &message, IGNORE), MPI_Mrecv(room, n, MPI_INT, &message, IGNORE));
        MPI_Wait(&request, IGNORE), EXPECT(room[n - 1] == 1000 * (i + n - 1) + last);
    }
    return NULL;
}

static void threads(void) {
    pthread_t all[5];
    int tags[] = {0, 1, 2, 3, 4}, sum;
    for (int i = 0; i < 5; i++) pthread_create(&all[i], NULL, talk, &tags[i]);
    for (int i = 0; i < 50; i++) MPI_Allreduce(&tags[1], &sum, 1, MPI_INT, MPI_SUM, ring), EXPECT(sum == size);
    for (int i = 0; i < 5; i++) pthread_join(all[i], NULL);
    fill();
}

// From here on the kernel refuses to read another process, as in many containers.
static void forbidden_reads(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    EXPECT(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}));
    exchanges();
}

// Rank 0 finalises with a send that rank 1 has yet to ask for.
static void last_words(void) {
    MPI_Request request;
    MPI_Datatype sent = spaced(LONG, 3);
    if (rank == 0) MPI_Isend(out, 1, sent, 1, 0, ring, &request), MPI_Request_free(&request);
    if (rank == 1) MPI_Recv(in, LONG, MPI_INT, 0, 0, ring, IGNORE), expect_data(LONG, 3, 1);
    MPI_Type_free(&sent);
}

#define PART(name) {#name, name}
static const struct { const char *name; void (*run)(void); } parts[] = {
    PART(modes), PART(persistent), PART(synchronous), PART(exchanges), PART(errors), PART(early_sends), PART(probes),
    PART(cancelled_and_freed), PART(beside_the_host), PART(threads), PART(forbidden_reads), PART(last_words),
};

int main(int argc, char **argv) {
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &ring), MPI_Comm_rank(ring, &rank), MPI_Comm_size(ring, &size);
    next = (rank + 1) % size, last = (rank + size - 1) % size, fill();
    if (argc > 1 && *argv[1] == '/') EXPECT(dlopen(argv[1], RTLD_NOW)), usleep(20000), argc--, argv++;
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
        int is_wanted = argc == 1;
        for (int i = 1; i < argc; i++) is_wanted |= !strcmp(argv[i], parts[part].name);
        if (is_wanted) MPI_Barrier(ring), parts[part].run();
    }
    MPI_Comm_free(&ring);
    return MPI_Finalize();
}
