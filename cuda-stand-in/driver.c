// A stand-in for NVIDIA's driver with one GPU, for tests on machines that have none. It runs zcoll's own kernel on the CPU.
//
// It is stricter than the driver, and aborts the process when a rule is broken:
// - The CPU cannot touch the GPU's memory, and the GPU touches only its own and pinned memory, with aligned accesses.
// - Work is done as late as possible: when it is waited for, or has been asked about several times.
// - Pinned memory is spoilt when a copy into it is queued, and must not change while a copy out of it is.
// - Memory from a pool, and mapped memory that lies on the host, are reported as the host's, with no context.

#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char *reach(uint64_t address, uint64_t len, int is_aligned);
#define FUNCTION static inline
#define MEMORY(address, width) reach(address, width, 1)
#include "../src/gpu/kernel.c"

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { LOOKS_BEFORE_WORK = 3 };
#define REQUIRE(condition) ((condition) ? 0 : (fprintf(stderr, "the stand-in for CUDA requires %s\n", #condition), abort(), 0))

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void unlock(int *held) { *held = pthread_mutex_unlock(&mutex); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex); if (!is_started) return NOT_INITIALIZED
#define IN_CONTEXT LOCKED; if (!depth) return INVALID_CONTEXT

static int is_started, retained;
// There is one context, so a thread's stack of them is only a depth.
static __thread int depth;
static char context, pool;

// ---- Memory

typedef enum { PLAIN, POOLED, MAPPED, MAPPED_ON_HOST, MANAGED, PINNED } Kind;

typedef struct Block {
    u64 address, len;
    char *bytes;
    Kind kind;
    int is_broken;
    struct Block *next;
} Block;

static Block *blocks, *recent[3];
static int has_faulted;

static Block *find(u64 address) {
    for (int at = 0; at < 3; at++)
        if (recent[at] && address - recent[at]->address < recent[at]->len) return recent[at];
    for (Block *block = blocks; block; block = block->next)
        if (address - block->address < block->len) return recent[2] = recent[1], recent[1] = recent[0], recent[0] = block;
    return NULL;
}

static char *reach(uint64_t address, uint64_t len, int is_aligned) {
    Block *block = find(address);
    REQUIRE(block && address + len <= block->address + block->len && (!is_aligned || (address & (len - 1)) == 0));
    has_faulted |= block->is_broken;
    return block->bytes + (address - block->address);
}

static u64 reserve(u64 len, int rights) { return (u64)mmap(NULL, len, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

static int add(u64 address, u64 len, Kind kind) {
    Block *block = malloc(sizeof *block);
    REQUIRE(len && !find(address));
    *block = (Block){address, len, kind >= MANAGED ? (char *)address : calloc(len, 1), kind, 0, blocks};
    return blocks = block, 0;
}

static int forget(u64 address, int is_pinned) {
    Block **link = &blocks, *block;
    while (*link && (*link)->address != address) link = &(*link)->next;
    REQUIRE((block = *link) && (block->kind == PINNED) == is_pinned);
    *link = block->next, memset(recent, 0, sizeof recent);
    if (block->kind < MANAGED) free(block->bytes);
    if (!is_pinned) munmap((void *)address, block->len);
    return free(block), 0;
}

int cuMemAlloc_v2(u64 *out, size_t len) { IN_CONTEXT; return add(*out = reserve(len, PROT_NONE), len, PLAIN); }
int cuMemAllocAsync(u64 *out, size_t len, void *stream) { IN_CONTEXT; return (void)stream, add(*out = reserve(len, PROT_NONE), len, POOLED); }
int cuMemAllocManaged(u64 *out, size_t len, int flags) { IN_CONTEXT; return (void)flags, add(*out = reserve(len, PROT_READ | PROT_WRITE), len, MANAGED); }
int cuMemFree_v2(u64 address) { IN_CONTEXT; return forget(address, 0); }
int cuMemHostRegister_v2(void *start, size_t len, int flags) { IN_CONTEXT; return REQUIRE(flags & 2), add((u64)start, len, PINNED); }
int cuMemHostUnregister(void *start) { IN_CONTEXT; return forget((u64)start, 1); }
int cuMemHostGetDevicePointer_v2(u64 *out, void *start, int flags) { IN_CONTEXT; return REQUIRE(!flags && find((u64)start)), *out = (u64)start, 0; }

// A handle of physical memory is only its kind.
int cuMemAddressReserve(u64 *out, size_t len) { LOCKED; return *out = reserve(len, PROT_NONE), 0; }
int cuMemCreate(u64 *out, size_t len, const int *properties) { LOCKED; return (void)len, *out = properties[2] == 1 ? MAPPED : MAPPED_ON_HOST, 0; }
int cuMemMap(u64 address, size_t len, size_t offset, u64 handle) { LOCKED; return REQUIRE(!offset), add(address, len, handle); }
int cuMemSetAccess(u64 address) { LOCKED; return REQUIRE(find(address)), 0; }
int cuMemRelease(u64 handle) { LOCKED; return REQUIRE(handle == MAPPED || handle == MAPPED_ON_HOST), 0; }

int cuMemRetainAllocationHandle(u64 *out, u64 address) {
    LOCKED;
    Block *block = find(address);
    return block && (block->kind == MAPPED || block->kind == MAPPED_ON_HOST) ? (*out = block->kind, 0) : INVALID_VALUE;
}

int cuMemGetAccess(u64 *out, const int *location, u64 address) { LOCKED; return REQUIRE(location[0] == 1 && find(address)), *out = 3, 0; }
int cuMemPoolGetAccess(int *out, void *of, const int *location) { LOCKED; return REQUIRE(location[0] == 1 && of == &pool), *out = 3, 0; }

int cuPointerGetAttributes(unsigned count, const int *attributes, void **answers, u64 address) {
    LOCKED;
    Block *block = find(address);
    int kind = block ? (int)block->kind : -1, is_called_host = kind == POOLED || kind == MAPPED_ON_HOST || kind == PINNED;
    for (unsigned at = 0; at < count; at++) {
        if (attributes[at] == 1) *(void **)answers[at] = kind == PLAIN || kind >= MANAGED ? &context : NULL;
        else if (attributes[at] == 2) *(int *)answers[at] = !block ? 0 : is_called_host ? 1 : 2;
        else if (attributes[at] == 8) *(int *)answers[at] = kind == MANAGED;
        else if (attributes[at] == 9) *(int *)answers[at] = block ? 0 : -2;
        else if (attributes[at] == 17) *(void **)answers[at] = kind == POOLED ? &pool : NULL;
        else return INVALID_VALUE;
    }
    return 0;
}

// Makes any work on an allocation fail its stream.
void stand_in_break(u64 address) {
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&mutex);
    find(address)->is_broken = 1;
}

// ---- Contexts

// Starting takes longer than a tick of the coarse clock, as the driver's does.
int cuInit(int flags) { return usleep(is_started ? 0 : 20000), is_started = 1, flags; }
int cuGetErrorString(int code, const char **out) { return *out = code == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : "a call was refused", 0; }
int cuDevicePrimaryCtxRetain(void **out, int device) { LOCKED; return REQUIRE(!device), retained++, *out = &context, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { LOCKED; return REQUIRE(!device && retained > 1), retained--, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *is_active) { LOCKED; return *flags = device, *is_active = retained > 0, 0; }
int cuCtxPushCurrent_v2(void *pushed) { LOCKED; return REQUIRE(pushed == &context && retained), depth++, 0; }
int cuCtxPopCurrent_v2(void **out) { IN_CONTEXT; return depth--, *out = &context, 0; }
int cuCtxGetCurrent(void **out) { LOCKED; return *out = depth ? &context : NULL, 0; }
int cuCtxGetDevice(int *out) { IN_CONTEXT; return *out = 0; }
int cuCtxGetId(void *of, u64 *out) { LOCKED; return REQUIRE(of == &context), *out = 1, 0; }
int cuCtxGetStreamPriorityRange(int *lowest, int *highest) { IN_CONTEXT; return *highest = -5, *lowest = 0; }
int cuModuleLoadData(const char **out, const char *text) { IN_CONTEXT; return *out = text, 0; }
int cuModuleGetFunction(const void **out, const char *text, const char *name) { IN_CONTEXT; return REQUIRE(strstr(text, name)), *out = text, 0; }

// ---- Streams

typedef struct Stream Stream;
// A point in a stream's work.
typedef struct { Stream *stream; u64 count; } Event;

typedef struct { u64 corner[2]; u32 kind; u64 on_host, address, array, pitch; } Rows;
typedef struct { Rows from, to; u64 width, height; } RowCopy;

typedef struct Work {
    enum { COPY, ROWS, KERNEL, WAIT, CALL } kind;
    RowCopy rows;
    // The packed side of a kernel or of rows is `to` or `from`, and the other is 0.
    u64 to, from, len;
    Job job;
    u32 blocks;
    Event awaited;
    void (*function)(void *), *argument;
    // What the source held when the work was queued, unless that is the GPU's memory.
    char *source;
    struct Work *next;
} Work;

struct Stream {
    Work *first, *last;
    u64 queued, done;
    int looks, error;
};

static Stream *stream_of(Stream *handle) {
    static Stream default_stream;
    return (u64)handle <= 2 ? &default_stream : handle;
}

// A copy may also use memory that the driver does not know.
static char *copied(u64 address, u64 len) { return find(address) ? reach(address, len, 0) : (char *)address; }

static int enqueue(Stream *stream, Work given) {
    Work *work = memcpy(malloc(sizeof given), &given, sizeof given);
    Block *to = find(work->to), *from = find(work->from);
    if (to && to->kind == PINNED) memset(reach(work->to, work->len, 0), 0xa5, work->len);
    if (from && from->kind == PINNED) work->source = memcpy(malloc(work->len), reach(work->from, work->len, 0), work->len);
    stream = stream_of(stream);
    stream->last = *(stream->first ? &stream->last->next : &stream->first) = work;
    return stream->queued++, stream->error;
}

static void run_kernel(const Job *job, u32 count) {
    _Alignas(16) char tile[TILE_BYTES + MOST_ROWS * MOST_PADDING];
    REQUIRE(job->rows * (job->columns + MOST_PADDING) <= sizeof tile);
    for (u32 block = count; block--;) {
        memset(tile, 0x5a, sizeof tile);
        for (u32 thread = 0; thread < THREADS; thread++) job->is_direct ? pass(job, block, thread) : first_half(job, tile, block, thread);
        for (u32 thread = 0; thread < THREADS && !job->is_direct; thread++) second_half(job, tile, block, thread);
    }
}

static void copy_rows(RowCopy it) {
    for (u64 row = 0; row < it.height; row++)
        memcpy(copied(it.to.address + row * it.to.pitch, it.width), copied(it.from.address + row * it.from.pitch, it.width), it.width);
}

static int finish(Event until) {
    for (Stream *stream = until.stream; stream->done < until.count; stream->done++) {
        Work *work = stream->first;
        stream->first = work->next, has_faulted = 0;
        REQUIRE(!work->source || !memcmp(work->source, reach(work->from, work->len, 0), work->len));
        if (work->kind == COPY) memcpy(copied(work->to, work->len), copied(work->from, work->len), work->len);
        else if (work->kind == ROWS) copy_rows(work->rows);
        else if (work->kind == KERNEL) run_kernel(&work->job, work->blocks);
        else if (work->kind == WAIT) finish(work->awaited);
        else work->function(work->argument);
        if (has_faulted) stream->error = ILLEGAL_ADDRESS;
        free(work->source), free(work);
    }
    return until.stream->error;
}

static int look_at(Event event) {
    if (event.stream->done < event.count && ++event.stream->looks % LOOKS_BEFORE_WORK == 0)
        finish((Event){event.stream, event.stream->done + 1});
    return event.stream->done < event.count ? NOT_READY : event.stream->error;
}

static Event end_of(Stream *stream) { return (Event){stream_of(stream), stream_of(stream)->queued}; }

int cuStreamCreateWithPriority(Stream **out, int flags, int priority) { IN_CONTEXT; return REQUIRE(flags == 1 && priority <= 0), *out = calloc(1, sizeof **out), 0; }
int cuStreamQuery(Stream *stream) { LOCKED; return look_at(end_of(stream)); }
int cuStreamSynchronize(Stream *stream) { LOCKED; return finish(end_of(stream)); }
int cuStreamWaitEvent(Stream *stream, Event *event, int flags) { IN_CONTEXT; return REQUIRE(!flags && event->stream), enqueue(stream, (Work){.kind = WAIT, .awaited = *event}); }
int cuEventCreate(Event **out, int flags) { IN_CONTEXT; return REQUIRE(flags == 2), *out = calloc(1, sizeof **out), 0; }
int cuEventRecord(Event *event, Stream *stream) { IN_CONTEXT; return *event = end_of(stream), 0; }
int cuEventQuery(Event *event) { LOCKED; return REQUIRE(event->stream), look_at(*event); }
int cuMemcpyAsync(u64 to, u64 from, size_t len, Stream *stream) { IN_CONTEXT; return enqueue(stream, (Work){.kind = COPY, .to = to, .from = from, .len = len}); }
int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) { IN_CONTEXT; return enqueue(stream, (Work){.kind = CALL, .function = function, .argument = argument}); }

// One side has to be pinned memory, with no gaps. The other has to lie within one allocation.
int cuMemcpy2DAsync_v2(const RowCopy *copy, Stream *stream) {
    IN_CONTEXT;
    for (const Rows *side = &copy->from; side; side = side == &copy->from ? &copy->to : NULL) {
        REQUIRE(side->kind == 4 && !side->corner[0] && !side->corner[1] && copy->width && copy->height);
        REQUIRE(side->pitch >= copy->width && side->pitch < 1u << 31);
        if (!find(side->address) || find(side->address) != find(side->address + (copy->height - 1) * side->pitch + copy->width - 1)) return 1;
    }
    int packs = find(copy->to.address)->kind == PINNED;
    const Rows *packed = packs ? &copy->to : &copy->from;
    REQUIRE(find(packed->address)->kind == PINNED && packed->pitch == copy->width);
    Work work = {.kind = ROWS, .rows = *copy, .len = copy->width * copy->height};
    *(packs ? &work.to : &work.from) = packed->address;
    return enqueue(stream, work);
}

int cuLaunchKernel(void *kernel, u32 x, u32 y, u32 z, u32 threads, u32 high, u32 deep, u32 shared, Stream *stream, Job **arguments, void *extra) {
    IN_CONTEXT;
    REQUIRE(kernel && x && y * z * high * deep == 1 && threads == THREADS && !shared && !extra);
    Work work = {.kind = KERNEL, .job = **arguments, .blocks = x};
    *(work.job.packs ? &work.to : &work.from) = work.job.packed + work.job.start;
    work.len = work.job.end - work.job.start;
    return enqueue(stream, work);
}
