// Messages that are still pending when a program goes on: the calls that wait for them, and the memory that they take.
// usage: pending [PART...]    It needs two ranks, of which rank 0 sends.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

#define WORLD MPI_COMM_WORLD
enum { LONG = 1 << 20, SHORT = 16384, UNTOUCHED = -7 };
static int rank, data[2 * LONG];

static void fill(int first) {
    for (int i = 0; i < 2 * LONG; i++) data[i] = first == UNTOUCHED ? UNTOUCHED : first + i;
}
static void receive_long(MPI_Comm comm) {
    MPI_Recv(data, LONG, MPI_INT, 0, 0, comm, IGNORE);
    for (int i = 0; i < LONG; i++) EXPECT(data[i] == i);
}
static long resident_mib(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(fscanf(file, "%*d %ld", &pages) == 1), fclose(file);
    return pages * getpagesize() >> 20;
}

static void disconnect(void) {
    MPI_Comm comm;
    MPI_Request request;
    MPI_Comm_dup(WORLD, &comm), fill(rank);
    if (rank == 0) MPI_Isend(data, LONG, MPI_INT, 1, 0, comm, &request), MPI_Request_free(&request);
    else usleep(200000), receive_long(comm);
    MPI_Comm_disconnect(&comm), fill(UNTOUCHED);
}

// The receiver is slow, so copies pile up unless each call waits for its own.
static void buffers(void) {
    int len = 4 * LONG + MPI_BSEND_OVERHEAD;
    void *buffer = malloc(len);
    long before = (fill(rank), resident_mib());
    for (int i = 0; i < 40; i++) {
        if (rank == 1) {
            usleep(5000), receive_long(WORLD);
            continue;
        }
        MPI_Buffer_attach(buffer, len), MPI_Bsend(data, LONG, MPI_INT, 1, 0, WORLD), MPI_Buffer_detach(&buffer, &len);
        EXPECT(resident_mib() < before + 32);
    }
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    // Rank 1 receives only on rank 0's word, or after a pause that rank 0 has to sit out.
    MPI_Comm own;
    MPI_Comm_dup(WORLD, &own);
    for (int form = 0; form < 5; form++) {
        MPI_Comm comm = form < 2 ? WORLD : own;
        MPI_Request request;
        int is_done;
        if (rank == 1) {
            MPI_Barrier(WORLD), usleep(100000), receive_long(comm);
            continue;
        }
        form < 2 ? MPI_Buffer_attach(buffer, len) : MPI_Comm_attach_buffer(own, buffer, len);
        MPI_Bsend(data, LONG, MPI_INT, 1, 0, comm);
        if (form >= 2) MPI_Buffer_flush();
        if (form % 2) {
            form < 2 ? MPI_Buffer_iflush(&request) : MPI_Comm_iflush_buffer(own, &request);
            MPI_Test(&request, &is_done, IGNORE), EXPECT(!is_done);
        }
        double start = MPI_Wtime();
        MPI_Barrier(WORLD);
        if (form == 1) MPI_Wait(&request, IGNORE);
        else if (form == 3) while (!is_done) MPI_Test(&request, &is_done, IGNORE);
        else form == 0 ? MPI_Buffer_flush() : form == 2 ? MPI_Comm_flush_buffer(own) : MPI_Comm_detach_buffer(own, &buffer, &len);
        EXPECT(MPI_Wtime() - start > 0.09);
        if (form < 4) form < 2 ? MPI_Buffer_detach(&buffer, &len) : MPI_Comm_detach_buffer(own, &buffer, &len);
    }
    MPI_Comm_free(&own);
#endif
    free(buffer);
}

// Three numbers with a gap after each, under so many constructors.
static MPI_Datatype nested(int depth) {
    MPI_Datatype type, inner;
    MPI_Type_vector(3, 1, 2, MPI_INT, &inner), MPI_Type_create_resized(inner, 0, 24, &type), MPI_Type_free(&inner);
    while (depth--) inner = type, MPI_Type_create_hvector(1, 1, 0, inner, &type), MPI_Type_free(&inner);
    return MPI_Type_commit(&type), type;
}

// The message ends within an instance. Any store past its last page, or after the ranks have met, is a crash.
static void freed_receives(void) {
    MPI_Win window;
    MPI_Win_create(data, 4, 1, MPI_INFO_NULL, WORLD, &window), fill(0);
    for (int form = 0; form < 8; form++) {
        int n = form & 1 ? 100000 : 4, page = getpagesize(), used = (8 * n + page - 1) / page * page;
        int *room = mmap(NULL, 8 * LONG, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        MPI_Datatype type = nested(form & 2 ? 300 : 0);
        MPI_Request request;
        if (rank == 1) MPI_Irecv(room, LONG / 4, type, 0, 0, WORLD, &request), MPI_Request_free(&request);
        for (int i = 0; i < used / 4; i++) room[i] = i % 2 || i / 2 >= n ? UNTOUCHED : room[i];
        mprotect((char *)room + used, 8 * LONG - used, PROT_NONE), MPI_Type_free(&type), MPI_Barrier(WORLD);
        if (rank == 0) MPI_Ssend(data, n, MPI_INT, 1, 0, WORLD);
        form & 4 ? MPI_Win_fence(0, window) : MPI_Barrier(WORLD);
        for (int i = 0; i < used / 4 && rank == 1; i++) EXPECT(room[i] == (i % 2 || i / 2 >= n ? UNTOUCHED : i / 2));
        munmap(room, 8 * LONG);
    }
    MPI_Win_free(&window);
}

// Rank 0 sends 128 MiB unasked. Rank 1 takes in a quarter while it computes, and the rest in a wait of each kind.
static void floods(void) {
    MPI_Comm hosts;
    MPI_Request request;
    MPI_Win window;
    MPI_Comm_idup(WORLD, &hosts, &request), MPI_Wait(&request, IGNORE), MPI_Win_create(data, 4, 1, MPI_INFO_NULL, WORLD, &window);
    for (int form = 0, is_done = 0; form < 7; form++, is_done = 0) {
        MPI_Comm comm = form < 3 ? WORLD : hosts;
        long before = resident_mib();
        for (int i = 0; i < 2048 && rank == 0; i++) data[0] = i, MPI_Send(data, SHORT, MPI_INT, 1, 0, WORLD);
        if (rank == 1 && form == 0) sleep(1), EXPECT(resident_mib() < before + 48);
        if (form == 5) MPI_Win_fence(0, window);
        else if (form == 6) MPI_Barrier(WORLD);
        else if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 1, comm);
        else {
            if (form == 2) while (!is_done) MPI_Iprobe(0, 1, comm, &is_done, IGNORE);
            MPI_Irecv(NULL, 0, MPI_INT, 0, 1, comm, &request);
            if (form % 3 == 1) while (!is_done) MPI_Test(&request, &is_done, IGNORE);
            MPI_Wait(&request, IGNORE);
        }
        for (int i = 0; i < 2048 && rank == 1; i++) MPI_Recv(data, SHORT, MPI_INT, 0, 0, WORLD, IGNORE), EXPECT(data[0] == i);
    }
    for (int i = 0; i < 2048; i++) MPI_Send(data, SHORT, MPI_INT, 1 - rank, 0, WORLD);
    for (int i = 0; i < 2048; i++) MPI_Recv(data, SHORT, MPI_INT, 1 - rank, 0, WORLD, IGNORE);
    MPI_Win_free(&window), MPI_Comm_free(&hosts);
}

static int handled;
static void count_error(MPI_Comm *comm, int *code, ...) { handled += class_of(*code) == MPI_ERR_TRUNCATE && *comm != MPI_COMM_NULL; }
static void *cancel_later(void *request) { return usleep(900000), MPI_Cancel(request), NULL; }

static void freed_communicator(void) {
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Request cut, never, copy;
    MPI_Status status;
    pthread_t thread;
    int is_cancelled;
    MPI_Comm_dup(WORLD, &comm), MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler), MPI_Errhandler_free(&handler);
    if (rank == 0) MPI_Send(data, 2, MPI_INT, 1, 0, comm);
    else MPI_Irecv(data, 1, MPI_INT, 0, 0, comm, &cut), MPI_Irecv(data + 1, 1, MPI_INT, 0, 1, comm, &never);
    MPI_Comm_free(&comm);
    if (rank == 0) return;
    EXPECT(class_of(MPI_Wait(&cut, IGNORE)) == MPI_ERR_TRUNCATE && handled == 1);
    copy = never, pthread_create(&thread, NULL, cancel_later, &copy);
    MPI_Wait(&never, &status), MPI_Test_cancelled(&status, &is_cancelled), pthread_join(thread, NULL);
    EXPECT(is_cancelled && handled == 1);
}

static MPI_Request shared;
static pthread_barrier_t step;
static void *cancel_each(void *rounds) {
    for (int i = 0; i < *(int *)rounds; i++) pthread_barrier_wait(&step), MPI_Cancel(&shared), pthread_barrier_wait(&step);
    return NULL;
}

// A cancel races with the end of the wait. The message goes to that receive, or else stays for the next.
static void racing_cancels(void) {
    int rounds = 3000, got, is_cancelled;
    pthread_t thread;
    MPI_Status status;
    MPI_Recv_init(&got, 1, MPI_INT, rank, 9, WORLD, &shared);
    pthread_barrier_init(&step, NULL, 2), pthread_create(&thread, NULL, cancel_each, &rounds);
    for (int i = 0; i < rounds; i++) {
        MPI_Request own = shared;
        got = -1, MPI_Start(&own), pthread_barrier_wait(&step);
        MPI_Send(&i, 1, MPI_INT, rank, 9, WORLD), MPI_Wait(&own, &status), MPI_Test_cancelled(&status, &is_cancelled);
        if (is_cancelled) EXPECT(got == -1), MPI_Recv(&got, 1, MPI_INT, rank, 9, WORLD, IGNORE);
        EXPECT(got == i), pthread_barrier_wait(&step);
    }
    pthread_join(thread, NULL), MPI_Request_free(&shared);
}

static void uncommitted(void) {
    MPI_Datatype type;
    MPI_Request request;
    int position = 0;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN), MPI_Type_vector(2, 1, 2, MPI_INT, &type);
    EXPECT(class_of(MPI_Send(data, 1, type, 1 - rank, 0, WORLD)) == MPI_ERR_TYPE);
    EXPECT(class_of(MPI_Irecv(data, 1, type, 1 - rank, 0, WORLD, &request)) == MPI_ERR_TYPE);
    EXPECT(class_of(MPI_Bcast(data, 1, type, 0, WORLD)) == MPI_ERR_TYPE);
    EXPECT(class_of(MPI_Iallgather(data, 2, MPI_INT, data + 8, 1, type, WORLD, &request)) == MPI_ERR_TYPE);
    EXPECT(class_of(MPI_Pack(data, 1, type, data + 8, 64, &position, WORLD)) == MPI_ERR_TYPE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL), MPI_Type_commit(&type), fill(rank);
    MPI_Bcast(data, 1, type, 0, WORLD), EXPECT(data[2] == 2), MPI_Type_free(&type);
}

// Both requests have always finished, and each is replaced as soon as it has been given.
static void fair_waits(void) {
    MPI_Request both[2] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    int given[2] = {0, 0}, index;
    for (int i = 0; i < 10; i++) {
        if (both[0] == MPI_REQUEST_NULL) MPI_Isend(data, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &both[0]);
        MPI_Comm hosts;
        if (both[1] == MPI_REQUEST_NULL) MPI_Comm_idup(MPI_COMM_SELF, &hosts, &both[1]);
        for (int is_done = 0; !is_done;) MPI_Request_get_status(both[1], &is_done, IGNORE);
        MPI_Waitany(2, both, &index, IGNORE), given[index]++;
    }
    EXPECT(given[0] > 2 && given[1] > 2), MPI_Wait(&both[0], IGNORE), MPI_Wait(&both[1], IGNORE);
}

static void logicals(void) {
    int flags[] = {0, 1, rank}, all[3];
    long double wide = 1;
    MPI_Allreduce(flags, all, 3, MPI_LOGICAL, MPI_LAND, WORLD), EXPECT(!all[0] && all[1] && !all[2]);
    MPI_Allreduce(flags, all, 3, MPI_LOGICAL, MPI_LXOR, WORLD), EXPECT(!all[0] && !all[1] && all[2]);
    MPI_Allreduce(MPI_IN_PLACE, &wide, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD), EXPECT(wide == 2);
}

#define PART(name) {#name, name}
static const struct { const char *name; void (*run)(void); } parts[] = {
    PART(buffers), PART(floods), PART(disconnect), PART(freed_receives), PART(freed_communicator), PART(racing_cancels),
    PART(uncommitted), PART(fair_waits), PART(logicals),
};

int main(int argc, char **argv) {
    int level;
    MPI_Request request;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level), MPI_Comm_rank(WORLD, &rank);
    for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
        int is_wanted = argc == 1;
        for (int i = 1; i < argc; i++) is_wanted |= !strcmp(argv[i], parts[part].name);
        if (is_wanted) MPI_Barrier(WORLD), parts[part].run();
    }

    // The last message has no request on either side, and one receive has no message. Rank 1 waits for a second, asleep.
    MPI_Datatype type = nested(0);
    MPI_Barrier(WORLD), fill(rank == 0 ? 0 : UNTOUCHED);
    if (rank == 0) sleep(1), MPI_Isend(data, LONG / 4, type, 1, 0, WORLD, &request);
    else MPI_Irecv(NULL, 0, MPI_INT, 0, 1, WORLD, &request), MPI_Request_free(&request), MPI_Irecv(data, LONG, MPI_INT, 0, 0, WORLD, &request);
    clock_t before = (MPI_Request_free(&request), MPI_Type_free(&type), clock());
    MPI_Finalize();
    return rank == 1 && (data[LONG / 4 * 3 - 1] != LONG / 4 * 6 - 2 || clock() - before > CLOCKS_PER_SEC / 2);
}
