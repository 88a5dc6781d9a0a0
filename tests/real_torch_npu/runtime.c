/* The part of the stand-in CANN that does something. Memory and copies are real; kernels are not.
 * cann.py adds every other function, as one that succeeds. No header of Huawei's is used: the
 * arguments are as torch-npu's own open source passes them. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define TOTAL_MEMORY (32UL << 30)
#define PAGE 4096

/* What reached the runtime: a line of name and size for each kernel and copy, while tests listen. */
static char notes[1 << 20];
static size_t noted;

static long note(const char *name, size_t bytes) {
    if (noted + 200 < sizeof notes) noted += sprintf(notes + noted, "%.150s %zu\n", name, bytes);
    return 0;
}

const char *stand_in_take_notes(void) {
    notes[noted] = 0;
    noted = 0;
    return notes;
}

/* The same in totals, in the order of cann.Counts. */
static struct {
    size_t launches, replays, replayed, updates, waits;
    size_t uploads, uploaded_bytes, downloads, downloaded_bytes, card_copies;
} counts;

void stand_in_take_counts(void *to) {
    memcpy(to, &counts, sizeof counts);
    memset(&counts, 0, sizeof counts);
}

/* A graph is the number of kernels that it holds. */
static size_t *captured;
static __thread int updating;

long stand_in_launch(const char *name, size_t bytes) {
    if (captured) ++*captured;
    else if (!updating) counts.launches++;
    return note(name, bytes);
}

/* Stands for any handle, and for a C++ object whose every virtual method returns 0. */
static long nothing(void) { return 0; }
static long (*methods[32])(void) = {[0 ... 31] = nothing};
static void *object = methods;

static long make_object(void **made) { *made = &object; return 0; }
static long make_handle(void **made) { *made = malloc(1); return 0; }

/* The eighth virtual method of an ATB operation is Execute. */
static long execute_operation(void) { return stand_in_launch("atb", 0); }
static long (*operation_methods[32])(void) = {[0 ... 31] = nothing, [7] = execute_operation};
static void *operation = operation_methods;

long _ZN3atb13CreateContextEPPNS_7ContextE(void **made) { return make_object(made); }
long aclrtCreateStream(void **made) { return make_handle(made); }
long aclrtCreateStreamWithConfig(void **made) { return make_handle(made); }
long aclrtCreateEventWithFlag(void **made) { return make_handle(made); }
long aclrtCreateEventExWithFlag(void **made) { return make_handle(made); }
long aclrtQueryEventStatus(void *event, int *done) { *done = 1; return 0; }
long aclrtQueryEventWaitStatus(void *event, int *waiting) { *waiting = 0; return 0; }
long aclrtStreamQuery(void *stream, int *busy) { *busy = 0; return 0; }

/* The card. */
static int current_card = -1;

long aclInit(void) { return note("aclInit", 0); }
const char *aclrtGetSocName(void) { return getenv("STAND_IN_SOC_NAME"); }
long aclrtGetDeviceCount(unsigned *count) { *count = 1; return 0; }
long aclrtSetDevice(int card) { current_card = card; return 0; }
long aclrtGetCurrentContext(void **context) { return make_object(context); }

long aclrtGetDevice(int *card) {
    if (current_card < 0) return 107002; /* torch-npu reads this as "no context yet" */
    *card = current_card;
    return 0;
}

/* torch-npu chooses some paths by version. This is the one that its README asks for. */
long aclsysGetVersionStr(const char *package, char *version) { strcpy(version, "9.1.0"); return 0; }
long aclsysGetCANNVersion(int package, char *text_first) { return aclsysGetVersionStr("", text_first); }

/* Graphs. As on a card, nothing can wait during a capture. */
static long wait_for_card(void) { counts.waits++; return captured != 0; }

long aclrtSynchronizeStream(void) { return wait_for_card(); }
long aclrtSynchronizeStreamWithTimeout(void) { return wait_for_card(); }
long aclrtSynchronizeEvent(void) { return wait_for_card(); }
long aclrtSynchronizeDevice(void) { return wait_for_card(); }
long aclrtSynchronizeDeviceWithTimeout(void) { return wait_for_card(); }

long aclmdlRICaptureBegin(void) { return !(captured = calloc(1, sizeof *captured)); }
long aclmdlRICaptureEnd(void *stream, size_t **graph) { *graph = captured; captured = 0; return 0; }

long aclmdlRICaptureGetInfo(void *stream, int *status, size_t **graph) {
    *status = captured != 0;
    if (graph) *graph = captured;
    return 0;
}

long aclmdlRIExecuteAsync(size_t *graph) {
    counts.replays++;
    counts.replayed += *graph;
    return note("replay", 0);
}

/* A task group is made during a capture, and updated outside one. */
long aclmdlRICaptureTaskGrpBegin(void) { return !captured; }
long aclmdlRICaptureTaskGrpEnd(void *stream, void **group) { return !captured || make_handle(group); }
long aclmdlRICaptureTaskUpdateEnd(void) { return !updating--; }

long aclmdlRICaptureTaskUpdateBegin(void *stream, void *group) {
    if (captured || !group || updating++) return 1;
    counts.updates++;
    return note("update", 0);
}

/* Operators are never compiled at run time. */
size_t aclGetCompileoptSize(void) { return sizeof "disable"; }
long aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }
long aclSetCompileopt(void) { return 0; }

/* Kernels of the older kind go by name, and are noted with their largest argument's size.
 * Those that convert formats, Identity and TransData, are of this kind. */
static size_t largest_buffer;

void *aclCreateDataBuffer(void *address, size_t size) {
    if (size > largest_buffer) largest_buffer = size;
    return &object;
}

long aclopCompileAndExecute(const char *name) {
    stand_in_launch(name, largest_buffer);
    return largest_buffer = 0;
}

long aclopCompileAndExecuteV2(const char *name) { return aclopCompileAndExecute(name); }

/* Memory comes zeroed. A page in front of each allocation holds its size. */
static size_t used;

long aclrtMalloc(void **address, size_t size) {
    if (used + size > TOTAL_MEMORY) return 207001; /* torch-npu's "out of memory" */
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return 207001;
    used += *(size_t *)start = size;
    *address = start + PAGE;
    return 0;
}

long aclrtMallocAlign32(void **address, size_t size) { return aclrtMalloc(address, size); }

long aclrtFree(char *address) {
    size_t size = *(size_t *)(address - PAGE);
    used -= size;
    return munmap(address - PAGE, PAGE + size);
}

/* Expandable segments. The range of addresses is the memory, and a physical handle is its size. */
long aclrtReserveMemAddress(void **address, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *address = mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *address == MAP_FAILED ? 207001 : 0;
}

long aclrtMallocPhysical(size_t *handle, size_t size) {
    if (used + size > TOTAL_MEMORY) return 207001;
    used += *handle = size;
    return 0;
}

long aclrtMapMem(void *address, size_t size) { return madvise(address, size, MADV_DONTNEED); }
long aclrtFreePhysical(size_t handle) { used -= handle; return 0; }

long aclrtGetMemInfo(int kind, size_t *free, size_t *total) {
    *total = TOTAL_MEMORY;
    *free = TOTAL_MEMORY - used;
    return 0;
}

long aclrtMallocHost(void **address, size_t size) { return !(*address = calloc(1, size)); }
long aclrtFreeHost(void *address) { free(address); return 0; }

/* For benchmarks, in which the host must do none of the card's work. */
int stand_in_skips_card_copies, stand_in_downloads_zeros;

enum { TO_CARD = 1, TO_HOST, WITHIN_CARD };

long aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) {
    if (size > room) return 1;
    if (kind == TO_CARD) counts.uploads++, counts.uploaded_bytes += size;
    if (kind == TO_HOST) counts.downloads++, counts.downloaded_bytes += size;
    if (kind == WITHIN_CARD && !captured) counts.card_copies++;
    if (stand_in_downloads_zeros && kind == TO_HOST) memset(to, 0, size);
    else if (!stand_in_skips_card_copies || kind != WITHIN_CARD) memmove(to, from, size);
    return note("memcpy", size);
}

long aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind) {
    return aclrtMemcpy(to, room, from, size, kind);
}

long aclrtMemset(void *to, size_t room, int value, size_t size) {
    if (size > room) return 1;
    memset(to, value, size);
    return note("memset", size);
}

long aclrtMemsetAsync(void *to, size_t room, int value, size_t size) {
    return aclrtMemset(to, room, value, size);
}

/* On an A2, torch-npu asks CANN how a tensor that it has just described is stored in a format. */
enum { INT8 = 2, NZ = 29 };
static __thread struct { const long *sizes; size_t count; int dtype; } described;

void *aclCreateTensor(const long *sizes, size_t count, int dtype) {
    described.sizes = sizes, described.count = count, described.dtype = dtype;
    return &object;
}

long aclnnNpuFormatCastCalculateSizeAndFormat(
    void *tensor, int format, int dtype, long **stored, size_t *count, int *actual) {
    long *sizes = malloc((described.count + 2) * sizeof(long));
    memcpy(sizes, described.sizes, described.count * sizeof(long));
    *stored = sizes, *count = described.count, *actual = format;
    if (format == NZ) {
        long *last = sizes + described.count - 2, rows = last[0], columns = last[1];
        long width = described.dtype == INT8 ? 32 : 16;
        last[0] = (columns + width - 1) / width, last[1] = (rows + 15) / 16;
        last[2] = 16, last[3] = width;
        *count += 2;
    }
    return 0;
}
