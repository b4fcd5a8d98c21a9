/* A stand-in for NCCL between processes on one CPU. The id names a folder, and each collective is a file in it.
   A collective fails unless both ends name the same operation, count and type. Rank 0 waits for all the others. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct { char folder[128]; } Id;
typedef struct { Id id; int size, rank, number; volatile int is_aborted; } Comm;
typedef struct { size_t operation, count, type, size; } Head;
enum { OK, FAILED };
static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

static char *path(char *into, Comm *comm, int rank) {
    sprintf(into, "%s/%d.%d", comm->id.folder, comm->number, rank);
    return into;
}

static int arrives(Comm *comm, const char *name) {
    while (access(name, F_OK) && !comm->is_aborted) usleep(500);
    return !comm->is_aborted;
}

static int meet(Comm *comm, size_t operation, void *data, size_t count, int type) {
    char name[200], draft[200];
    Head own = {operation, count, type, comm->size}, sent;
    int status = OK;
    comm->number++;
    if (comm->rank) {
        if (!arrives(comm, path(name, comm, 0))) return FAILED;
        FILE *file = fopen(name, "rb");
        if (fread(&sent, sizeof sent, 1, file) != 1 || __builtin_memcmp(&sent, &own, sizeof own)) status = FAILED;
        else if (fread(data, WIDTHS[type], count, file) != count) status = FAILED;
        fclose(file);
        fclose(fopen(path(name, comm, comm->rank), "wb"));
        return status;
    }
    FILE *file = fopen(path(draft, comm, -1), "wb");
    fwrite(&own, sizeof own, 1, file);
    fwrite(data, WIDTHS[type], count, file);
    fclose(file);
    rename(draft, path(name, comm, 0));
    for (int rank = 1; rank < comm->size; rank++)
        if (!arrives(comm, path(draft, comm, rank))) return FAILED;
    return unlink(name) ? FAILED : OK;
}

int ncclGetUniqueId(Id *id) {
    snprintf(id->folder, sizeof id->folder, "%s/XXXXXX", getenv("STAND_IN_NCCL_FOLDER"));
    id->folder[sizeof id->folder - 1] = 77; /* an id that was cut at its first zero byte lacks this */
    return mkdtemp(id->folder) ? OK : FAILED;
}

int ncclCommInitRank(Comm **comm, int size, Id id, int rank) {
    *comm = malloc(sizeof **comm);
    **comm = (Comm){id, size, rank, 0, 0};
    return id.folder[sizeof id.folder - 1] == 77 && rank < size ? meet(*comm, 0, NULL, 0, 0) : FAILED;
}

int ncclAllReduce(const void *from, void *to, size_t count, int type, int operation, Comm *comm, void *stream) {
    return operation ? FAILED : meet(comm, 1, to, count, type);
}

int ncclBroadcast(const void *from, void *to, size_t count, int type, int root, Comm *comm, void *stream) {
    return root ? FAILED : meet(comm, 2, comm->rank ? to : (void *)from, count, type);
}

int ncclCommAbort(Comm *comm) { comm->is_aborted = 1; return OK; }
int ncclGetVersion(int *version) { *version = 22907; return OK; }
const char *ncclGetErrorString(int status) { return "the stand-in objects"; }
