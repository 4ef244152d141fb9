// The kernel that packs and unpacks any layout on a GPU. scripts/generate-kernel compiles it to kernel.ptx, and the tests'
// stand-in for the driver compiles it for the CPU. job.rs and table.rs make its arguments.
//
// The packed stream is taken as a matrix with rows of `pitch` bytes, and each block of threads moves one tile of that
// through shared memory. So each side is visited in the order that suits it, and both get coalesced accesses.
// Where the same order and width suit both sides, the tile is **direct**, and goes straight from one to the other.

typedef unsigned long long u64;
typedef unsigned u32;
typedef u32 u128 __attribute__((vector_size(16)));

#ifdef __CUDA__
#define FUNCTION static __attribute__((device, always_inline)) inline
#define MEMORY(address, width) ((char *)(address))
#endif

enum { THREADS = 256, AXES = 5, TILE_BYTES = 8192, MOST_ROWS = 64, MOST_PADDING = 16 };
enum { STRIDE, INDEX, RUNS, CONCAT };

// A size, with the reciprocal that spares a GPU a division.
typedef struct {
    u64 size, reciprocal;
} Divisor;

typedef struct {
    Divisor step;
    u64 stride;
} Axis;

typedef struct {
    // The addresses of the stream's first byte on either side. Only the positions from `start` to `end` are moved.
    u64 typed, packed, start, end;
    // The outermost strides of the layout. What lies within them is one run, or else the first node of the table.
    Axis axes[AXES];
    u64 table;
    u64 pitch, first_row;
    // On the typed side, threads take `item` bytes of each row of a tile before they go on along the rows.
    u32 rows, columns, tiles_across, item;
    // The widths of the accesses on either side.
    u32 typed_width, packed_width;
    u32 axis_count, packs, is_direct;
} Job;

// Returns the quotient, and leaves the remainder.
FUNCTION u64 divide(u64 *position, Divisor by) {
    u64 quotient = (u64)((unsigned __int128)*position * by.reciprocal >> 64);
    quotient += *position - quotient * by.size >= by.size;
    *position -= quotient * by.size;
    return quotient;
}

FUNCTION u64 word(u64 table, u64 index) { return *(const u64 *)MEMORY(table + 8 * index, 8); }

// The distance from a table's first packed byte to the one at `position`. A child at index 0 is a run.
FUNCTION u64 look_up(u64 table, u64 position) {
    u64 offset = 0, node = 0;
    do {
        u64 kind = word(table, node);
        if (kind <= INDEX) {
            Divisor step = {word(table, node + 2), word(table, node + 3)};
            u64 copy = divide(&position, step);
            offset += kind == STRIDE ? copy * word(table, node + 4) : word(table, node + 4 + copy);
            node = word(table, node + 1);
        } else {
            u64 count = word(table, node + 1), starts = node + 2, entry = 0;
            for (u64 left = count; left > 1; left -= left / 2)
                if (word(table, starts + entry + left / 2) <= position) entry += left / 2;
            position -= word(table, starts + entry);
            offset += word(table, starts + count + entry);
            node = kind == RUNS ? 0 : word(table, starts + 2 * count + entry);
        }
    } while (node);
    return offset + position;
}

FUNCTION u64 typed_address(const Job *job, u64 position) {
    u64 address = job->typed;
#pragma GCC unroll 5
    for (u32 axis = 0; axis < AXES; axis++)
        if (axis < job->axis_count) address += divide(&position, job->axes[axis].step) * job->axes[axis].stride;
    return address + (job->table ? look_up(job->table, position) : position);
}

FUNCTION void copy(char *to, const char *from, u32 width) {
    if (width == 16) *(u128 *)to = *(const u128 *)from;
    else if (width == 8) *(u64 *)to = *(const u64 *)from;
    else if (width == 4) *(u32 *)to = *(const u32 *)from;
    else if (width == 2) *(unsigned short *)to = *(const unsigned short *)from;
    else *to = *from;
}

// Moves a thread's share of a tile between shared memory and one side.
FUNCTION void move(const Job *job, char *tile, u32 block, u32 thread, u32 is_typed, u32 loads) {
    u32 width = is_typed ? job->typed_width : job->packed_width, item = is_typed ? job->item : job->columns;
    // The padding spreads a column over the banks of shared memory.
    u32 padding = job->typed_width > job->packed_width ? job->typed_width : job->packed_width;
    u64 top = job->first_row + (u64)(block / job->tiles_across) * job->rows;
    u64 left = (u64)(block % job->tiles_across) * job->columns;
    for (u32 byte = thread * width; byte < job->rows * job->columns; byte += THREADS * width) {
        u32 row = 0, column = byte;
        if (job->rows > 1) {
            row = byte / item % job->rows;
            column = byte / item / job->rows * item + byte % item;
        }
        u64 position = (top + row) * job->pitch + left + column;
        if (left + column >= job->pitch || position >= job->end || position + width <= job->start) continue;
        u64 address = is_typed ? typed_address(job, position) : job->packed + position;
        char *held = tile + row * (job->columns + padding) + column;
        if (position >= job->start && position + width <= job->end) {
            if (loads) copy(held, MEMORY(address, width), width);
            else copy(MEMORY(address, width), held, width);
            continue;
        }
        // The stretch starts or ends within this access.
        for (u32 part = 0; part < width; part++) {
            if (position + part < job->start || position + part >= job->end) continue;
            if (loads) held[part] = *MEMORY(address + part, 1);
            else *MEMORY(address + part, 1) = held[part];
        }
    }
}

// Moves a thread's share of a direct tile. The tile is part of one row, and no access straddles an end of the stretch.
FUNCTION void pass(const Job *job, u32 block, u32 thread) {
    u32 width = job->typed_width;
    u64 row = job->first_row + block / job->tiles_across, left = (u64)(block % job->tiles_across) * job->columns;
    for (u32 byte = thread * width; byte < job->columns && left + byte < job->pitch; byte += THREADS * width) {
        u64 position = row * job->pitch + left + byte;
        if (position < job->start || position >= job->end) continue;
        char *typed = MEMORY(typed_address(job, position), width), *packed = MEMORY(job->packed + position, width);
        copy(job->packs ? packed : typed, job->packs ? typed : packed, width);
    }
}

// All threads of a block finish the first half before any starts the second. A direct tile has neither.
FUNCTION void first_half(const Job *job, char *tile, u32 block, u32 thread) { move(job, tile, block, thread, job->packs, 1); }
FUNCTION void second_half(const Job *job, char *tile, u32 block, u32 thread) { move(job, tile, block, thread, !job->packs, 0); }

#ifdef __CUDA__
extern "C" __attribute__((global, launch_bounds(THREADS))) void zcoll_walk(const Job job) {
    __attribute__((shared, aligned(16))) char tile[TILE_BYTES + MOST_ROWS * MOST_PADDING];
    u32 block = __nvvm_read_ptx_sreg_ctaid_x(), thread = __nvvm_read_ptx_sreg_tid_x();
    if (job.is_direct) return pass(&job, block, thread);
    first_half(&job, tile, block, thread);
    __syncthreads();
    second_half(&job, tile, block, thread);
}
#endif
