// Types that are made for one use, so that handles and arguments come again with other meanings.
#include <stdlib.h>
#include <string.h>

#include "check.h"

enum { BYTES = 4096 };

// The same numbers give other layouts under another constructor, and with another basic type.
static MPI_Datatype make(int kind, int number, MPI_Datatype of) {
    MPI_Datatype type, inner;
    int lens[] = {number, 2, 1}, places[] = {3 * number + 4, 0, 3};
    MPI_Aint bytes[] = {8 * places[0], 0, 24};
    switch (kind) {
    case 0: MPI_Type_vector(40, number, 5, of, &type); break;
    case 1: MPI_Type_indexed(3, lens, places, of, &type); break;
    case 2: MPI_Type_create_hindexed(3, lens, bytes, of, &type); break;
    case 3: MPI_Type_create_struct(3, lens, bytes, (MPI_Datatype[]){of, MPI_INT, MPI_CHAR}, &type); break;
    case 4: MPI_Type_create_resized(of, 0, 8 * number, &type); break;
    case 5: inner = make(1, number, of), MPI_Type_contiguous(3, inner, &type), MPI_Type_free(&inner); break;
    default: inner = make(0, number, of), MPI_Type_dup(inner, &type), MPI_Type_free(&inner); return type;
    }
    return MPI_Type_commit(&type), type;
}

int main(int argc, char **argv) {
    static unsigned char data[BYTES], ours[BYTES], theirs[BYTES], packed[BYTES];
    MPI_Datatype basics[] = {MPI_CHAR, MPI_SHORT, MPI_FLOAT, MPI_DOUBLE};
    MPI_Comm self, bridge;
    int rank;
    MPI_Init(&argc, &argv), MPI_Comm_rank(MPI_COMM_WORLD, &rank), srand(1);
    // zcoll leaves an intercommunicator to the program's MPI, which so gives the right answers.
    MPI_Comm_split(MPI_COMM_WORLD, rank, 0, &self), MPI_Intercomm_create(self, 0, MPI_COMM_WORLD, 1 - rank, 0, &bridge);
    for (int i = 0; i < BYTES; i++) data[i] = i * 7 + i / 256;
    for (int turn = 0; turn < 3000; turn++) {
        int kind = rand() % 7, number = 1 + rand() % 4, count = 1 + rand() % 2, packs = rand() % 3;
        MPI_Datatype type = make(kind, number, basics[rand() % 4]);
        memset(theirs, 0, BYTES);
        MPI_Sendrecv(data, count, type, 0, 0, theirs, count, type, 0, 0, bridge, IGNORE);
        for (int pack = 0; pack < packs; pack++) {
            memset(ours, 0, BYTES), MPI_Pack(data, count, type, packed, BYTES, &(int){0}, MPI_COMM_WORLD);
            MPI_Unpack(packed, BYTES, &(int){0}, ours, count, type, MPI_COMM_WORLD);
            EXPECT(!memcmp(ours, theirs, BYTES));
        }
        memset(ours, 0, BYTES);
        MPI_Sendrecv(data, count, type, 1 - rank, 0, ours, count, type, 1 - rank, 0, MPI_COMM_WORLD, IGNORE);
        EXPECT(!memcmp(ours, theirs, BYTES));
        MPI_Type_free(&type);
    }
    return MPI_Finalize();
}
