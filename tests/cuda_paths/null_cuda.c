/* A stand-in for the CUDA runtime and driver: one card that computes nothing.
 *
 * When it is preloaded, a CUDA build of torch takes its real CUDA branches: device checks, the caching allocator, the
 * choice of attention kernel, autograd's device thread, graph capture, Inductor, Triton and ptxas. Kernels are counted
 * and dropped, and whatever is read back is zero.
 *
 * Only the calls whose answers matter are here, and null_cuda.py makes every other one succeed. A function leaves out
 * the last arguments where it ignores them, which the calling convention of x86-64 allows.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* ---- Counters, which counters.py reads ---- */

long null_launches;        /* of any kernel or matrix product */
long null_triton_launches; /* those that go straight to the driver, as only Triton's do */
long null_waits;           /* of the host for the device */
long null_captures, null_replays;
long null_copied; /* bytes, within the device, by plain copies and not by kernels */
long null_pinned; /* bytes of the host's memory that are pinned now */

#define COUNT(counter, amount) __sync_add_and_fetch(&counter, amount)

/* A process that has used the card leaves its counters in the file that NULL_CUDA_COUNTS names. */
__attribute__((destructor)) static void write_counters(void) {
    const char *name = getenv("NULL_CUDA_COUNTS");
    FILE *file = name && null_launches ? fopen(name, "w") : NULL;
    if (!file) return;
    fprintf(file, "{\"launches\": %ld, \"triton_launches\": %ld, \"captures\": %ld, \"replays\": %ld}\n",
            null_launches, null_triton_launches, null_captures, null_replays);
    fclose(file);
}

/* ---- Errors and handles ---- */

static __thread int last_error;

static int fail(int error) { return last_error = error; }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

/* Nothing looks inside a handle, so each only has to differ from the others. */
static void *new_handle(void) {
    static long last = 0x1000;
    return (void *)COUNT(last, 16);
}

#define CREATES(name) int name(void **handle) { *handle = new_handle(); return cudaSuccess; }
CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
CREATES(cudaGraphInstantiateWithFlags)
CREATES(cuCtxGetCurrent)
CREATES(cuDevicePrimaryCtxRetain)
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction)
CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
CREATES(__cudaGetKernel)

/* ---- The card ---- */

typedef struct {
    const char *name;
    int major, minor; /* the compute capability */
    int processors;
    int shared; /* the most bytes of shared memory that a block can have */
    double gib;
} Card;

static const Card CARDS[] = {
    {"T4", 7, 5, 40, 65536, 14.5},
    {"A100", 8, 0, 108, 166912, 79.1},
    {"4080", 8, 9, 76, 101376, 15.6},
    {"4090", 8, 9, 128, 101376, 23.5},
    {"H100", 9, 0, 132, 232448, 79.1},
    {"5090", 12, 0, 170, 101376, 31.3},
};

/* The variable is read every time, so that a forked test can choose its own card. */
static const Card *card(void) {
    const char *name = getenv("NULL_CUDA");
    for (size_t i = 0; name && i < LENGTH(CARDS); i++)
        if (!strcmp(name, CARDS[i].name)) return &CARDS[i];
    fputs("The card must be one of:", stderr);
    for (size_t i = 0; i < LENGTH(CARDS); i++) fprintf(stderr, " %s", CARDS[i].name);
    fputs("\n", stderr);
    exit(2);
}

static size_t capacity(void) { return card()->gib * (1 << 30); }

static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card()->major;
    case cudaDevAttrComputeCapabilityMinor: return card()->minor;
    case cudaDevAttrMultiProcessorCount: return card()->processors;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return card()->shared;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 0x7fffffff;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrWarpSize: return 32;
    default: return 1;
    }
}

/* The runtime and the driver number their attributes alike. */
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return cudaSuccess; }
int cuDeviceGetAttribute(int *value, int which) { *value = attribute(which); return cudaSuccess; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .major = card()->major,
        .minor = card()->minor,
        .totalGlobalMem = capacity(),
        .multiProcessorCount = card()->processors,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = card()->shared,
        .sharedMemPerMultiprocessor = card()->shared,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {0x7fffffff, 65535, 65535},
        .warpSize = 32,
        .l2CacheSize = 1 << 22,
    };
    snprintf(properties->name, sizeof properties->name, "Null %s", card()->name);
    return cudaSuccess;
}

#define ANSWERS(name, value) int name(int *answer) { *answer = value; return cudaSuccess; }
ANSWERS(cudaGetDeviceCount, 1)
ANSWERS(cudaGetDevice, 0)
ANSWERS(cuDeviceGet, 0)
ANSWERS(cuCtxGetDevice, 0)
ANSWERS(cudaDriverGetVersion, 13000)
ANSWERS(cudaRuntimeGetVersion, 13000)
ANSWERS(cuDriverGetVersion, 13000)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0, *active = 1; return cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0, *most = -3; return cudaSuccess; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return cudaSuccess; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return cudaSuccess; }

/* torch looks the driver's functions up by name. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*function;
    return cudaSuccess;
}

/* ---- Memory ----
 *
 * The card's is address space that may not be touched, so a model of any size costs the host nothing. The host's pinned
 * memory is address space that copies and kernels leave untouched. Under Triton's interpreter both are real and copies
 * are made, so that Triton's kernels compute. torch's own still do not.
 */

typedef struct { char *start; size_t size; enum cudaMemoryType type; } Block;

static Block blocks[1 << 16];
static size_t num_blocks;
static long used; /* bytes of the card */
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int holds_values(void) { return getenv("TRITON_INTERPRET") != NULL; }

/* The variable is read every time, so that a forked test can choose its own host. */
size_t null_host_capacity(void) {
    const char *gib = getenv("NULL_CUDA_HOST_GIB");
    return (gib ? atof(gib) : 256) * (1 << 30);
}

static long *total_of(enum cudaMemoryType type) { return type == cudaMemoryTypeDevice ? &used : &null_pinned; }

static int add_block(char *start, size_t size, enum cudaMemoryType type) {
    size_t most = type == cudaMemoryTypeDevice ? capacity() : null_host_capacity();
    pthread_mutex_lock(&blocks_lock);
    int fits = start != MAP_FAILED && *total_of(type) + size <= most && num_blocks < LENGTH(blocks);
    if (fits) blocks[num_blocks++] = (Block){start, size, type}, *total_of(type) += size;
    pthread_mutex_unlock(&blocks_lock);
    return fits ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

/* Returns its size, or 0 if no block starts there. */
static size_t remove_block(char *start) {
    size_t size = 0;
    pthread_mutex_lock(&blocks_lock);
    for (size_t i = 0; i < num_blocks && !size; i++)
        if (blocks[i].start == start) {
            size = blocks[i].size;
            *total_of(blocks[i].type) -= size;
            blocks[i] = blocks[--num_blocks];
        }
    pthread_mutex_unlock(&blocks_lock);
    return size;
}

static enum cudaMemoryType type_at(const char *address) {
    enum cudaMemoryType type = cudaMemoryTypeUnregistered;
    pthread_mutex_lock(&blocks_lock);
    for (size_t i = 0; i < num_blocks && type == cudaMemoryTypeUnregistered; i++)
        if ((size_t)(address - blocks[i].start) < blocks[i].size) type = blocks[i].type;
    pthread_mutex_unlock(&blocks_lock);
    return type;
}

static int allocate(void **start, size_t size, enum cudaMemoryType type) {
    *start = NULL;
    if (!size) return cudaSuccess;
    int access = holds_values() || type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
    char *space = mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int error = add_block(space, size, type);
    if (error) munmap(space, size);
    else *start = space;
    return error;
}

int cudaMalloc(void **start, size_t size) { return allocate(start, size, cudaMemoryTypeDevice); }
int cudaHostAlloc(void **start, size_t size) { return allocate(start, size, cudaMemoryTypeHost); }
int cudaFree(void *start) { munmap(start, remove_block(start)); return cudaSuccess; }
int cudaFreeHost(void *start) { return cudaFree(start); }
int cudaMemGetInfo(size_t *free, size_t *total) { *total = capacity(), *free = *total - used; return cudaSuccess; }

/* The driver's errors are not the runtime's last. */
int cuMemHostAlloc(void **start, size_t size) {
    int earlier = last_error, error = cudaHostAlloc(start, size);
    last_error = earlier;
    return error;
}

int cuMemFreeHost(void *start) { return cudaFree(start); }

int cudaHostRegister(void *start, size_t size) {
    if (type_at(start) != cudaMemoryTypeUnregistered) return fail(cudaErrorHostMemoryAlreadyRegistered);
    return size ? add_block(start, size, cudaMemoryTypeHost) : fail(cudaErrorInvalidValue);
}

int cudaHostUnregister(void *start) {
    return remove_block(start) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    enum cudaMemoryType type = type_at(address);
    *attributes = (struct cudaPointerAttributes){
        .type = type,
        .devicePointer = type == cudaMemoryTypeUnregistered ? NULL : address,
        .hostPointer = type == cudaMemoryTypeDevice ? NULL : address,
    };
    return cudaSuccess;
}

/* Triton asks this of every pointer that it is given, and so refuses a tensor on the host unless it is pinned. */
int cuPointerGetAttribute(void **pointer, int which, void *address) {
    *pointer = address;
    return type_at(address) == cudaMemoryTypeUnregistered ? cudaErrorInvalidValue : cudaSuccess;
}

/* Whole pages of pinned memory are handed back to the kernel, after which they read as zeros and cost nothing. */
static void fill_with_zeros(char *start, size_t size) {
    enum { PAGE = 4096 };
    size_t before = -(size_t)start % PAGE, pages = size > before ? (size - before) / PAGE * PAGE : 0;
    if (pages && type_at(start) == cudaMemoryTypeHost && !madvise(start + before, pages, MADV_DONTNEED)) {
        memset(start, 0, before);
        start += before + pages, size -= before + pages;
    }
    memset(start, 0, size);
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    if (holds_values()) memcpy(to, from, size);
    else if (kind == cudaMemcpyDeviceToHost) fill_with_zeros(to, size);
    if (kind == cudaMemcpyDeviceToDevice) COUNT(null_copied, size);
    return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }

/* ---- Graphs ----
 *
 * As on a real card, waiting for a stream that is being captured is an error, and it spoils the capture.
 */

static void *capturing; /* the stream */
static int spoiled;

static enum cudaStreamCaptureStatus status_of(void *stream) {
    if (!capturing || stream != capturing) return cudaStreamCaptureStatusNone;
    return spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

int cudaStreamBeginCapture(void *stream) {
    capturing = stream, spoiled = 0;
    COUNT(null_captures, 1);
    return cudaSuccess;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    capturing = NULL;
    *graph = spoiled ? NULL : new_handle();
    return spoiled ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, int *status) { *status = status_of(stream); return cudaSuccess; }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id) {
    *status = status_of(stream);
    if (id) *id = null_captures;
    return cudaSuccess;
}

int cudaStreamSynchronize(void *stream) {
    COUNT(null_waits, 1);
    if (status_of(stream) == cudaStreamCaptureStatusNone) return cudaSuccess;
    spoiled = 1;
    return fail(cudaErrorStreamCaptureUnsupported);
}

int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(capturing); }
int cudaEventSynchronize(void) { COUNT(null_waits, 1); return cudaSuccess; }

/* torch warns of a graph that has no nodes. */
int cudaGraphGetNodes(void *graph, void *nodes, size_t *count) { *count = 1; return cudaSuccess; }
int cudaGraphLaunch(void) { COUNT(null_replays, 1); return cudaSuccess; }

/* ---- Kernels ---- */

int cuFuncGetAttribute(int *value, int which) {
    enum { MOST_THREADS = 0, REGISTERS = 4 };
    *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    /* torch's wheels have no code for capability 8.9, and run that of 8.6 there. */
    int version = 10 * card()->major + (card()->minor == 9 ? 6 : card()->minor);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return cudaSuccess;
}

#define LAUNCHES(name) int name(void) { COUNT(null_launches, 1); return cudaSuccess; }
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)

int cuLaunchKernel(void) { COUNT(null_launches, 1), COUNT(null_triton_launches, 1); return cudaSuccess; }
int cuLaunchKernelEx(void) { return cuLaunchKernel(); }
