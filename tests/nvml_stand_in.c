/* A stand-in for libnvidia-ml.so.1. Every call reads the file named by $NVML_STAND_IN, whose lines are
 *
 *     driver ERROR                  what every call returns
 *     card BYTES ERROR ECC_ERRORS   the next card; with 0 bytes it cannot report its memory
 *     process CARD PID BYTES        listed for as long as that pid lives; -1 bytes is "not available"
 *     graphics CARD PID BYTES       the same for the list of rendering processes
 *     mps CARD PID BYTES            the same for the list of an MPS server's clients
 *     used CARD BYTES               the memory in use on the card
 *     busy CARD PERCENT             the card's load; -1 is "not supported"
 *     video CARD PERCENT            the load of its decoder
 *     load CARD PID PERCENT         one process's load; on a card with no such line that is not supported
 *     crash TEXT                    prints the text, and dies of SIGSEGV
 *
 * Between init and shutdown it holds a lock on that file's folder, as the real one holds the device open.
 *
 * SUFFIX and ENTRY choose the driver: the generation of its calls that list processes, and the size of their entries.
 */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; bytes protected; } process;
typedef struct { unsigned count; process each[200]; } list;
typedef struct { unsigned pid; bytes time; unsigned compute, memory, encoder, decoder; } sample;

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
enum { COMPUTE, GRAPHICS, MPS, LOAD, LISTS };

typedef struct { bytes total, used; int error; bytes ecc; int busy, video; list lists[LISTS]; } card;

static const char *formats[LISTS] = {"process %d %d %lld", "graphics %d %d %lld", "mps %d %d %lld", "load %d %d %lld"};
static card cards[16];
static unsigned card_count;
static int device = -1;

static int load(void) {
    char line[200];
    int driver = SUCCESS, index, pid, percent;
    long long used;
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    memset(cards, 0, sizeof cards);
    card_count = 0;
    while (fgets(line, sizeof line, file)) {
        card *next = &cards[card_count];
        sscanf(line, "driver %d", &driver);
        if (sscanf(line, "card %llu %d %llu", &next->total, &next->error, &next->ecc) == 3)
            card_count++;
        if (sscanf(line, "used %d %lld", &index, &used) == 2)
            cards[index].used = used;
        if (sscanf(line, "busy %d %d", &index, &percent) == 2)
            cards[index].busy = percent;
        if (sscanf(line, "video %d %d", &index, &percent) == 2)
            cards[index].video = percent;
        for (int kind = 0; kind < LISTS; kind++)
            if (sscanf(line, formats[kind], &index, &pid, &used) == 3 && (kill(pid, 0) == 0 || errno == EPERM)) {
                list *found = &cards[index].lists[kind];
                found->each[found->count++] = (process){pid, used, -1, -1, 0};
            }
        if (!strncmp(line, "crash ", 6)) {
            fputs(line + 6, stderr);
            raise(SIGSEGV);
        }
    }
    fclose(file);
    return driver;
}

/* A handle is the card's index plus one. */
static int check(long handle) {
    int error = load();
    return error ? error : cards[handle - 1].error;
}

int nvmlInitWithFlags(unsigned flags) {
    int error = load();
    if (!error) {
        device = open(dirname(strdup(getenv("NVML_STAND_IN"))), O_RDONLY);
        flock(device, LOCK_SH);
    }
    return error;
}

int nvmlShutdown(void) { return close(device); }

const char *nvmlErrorString(int error) { return "an error of the stand-in"; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    int error = load();
    *count = card_count;
    return error;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { return check(*handle = index + 1); }

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-%08lx-0000-0000-0000-000000000000", handle);
    return check(handle);
}

int nvmlDeviceGetName(long handle, char *text, unsigned size) {
    snprintf(text, size, "Stand-in");
    return check(handle);
}

/* The other way round from the indices, as on many real machines the two orders differ. */
int nvmlDeviceGetMinorNumber(long handle, unsigned *minor) {
    int error = check(handle);
    *minor = card_count - handle;
    return error;
}

int nvmlDeviceGetMemoryInfo(long handle, bytes total_free_used[3]) {
    int error = check(handle);
    total_free_used[0] = cards[handle - 1].total;
    total_free_used[2] = cards[handle - 1].used;
    total_free_used[1] = total_free_used[0] - total_free_used[2];
    return error ? error : cards[handle - 1].total ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetTotalEccErrors(long handle, int kind, int counter, bytes *count) {
    int error = check(handle);
    *count = cards[handle - 1].ecc;
    return error;
}

int nvmlDeviceGetUtilizationRates(long handle, unsigned compute_and_memory[2]) {
    int error = check(handle);
    compute_and_memory[0] = cards[handle - 1].busy;
    return error ? error : cards[handle - 1].busy < 0 ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetDecoderUtilization(long handle, unsigned *percent, unsigned *period) {
    int error = check(handle);
    *percent = cards[handle - 1].video;
    return error;
}

/* As the real one, it has no sample of a process that has been idle. */
int nvmlDeviceGetProcessUtilization(long handle, sample *samples, unsigned *count, bytes since) {
    int error = check(handle);
    list *loads = &cards[handle - 1].lists[LOAD];
    if (error || !loads->count)
        return error ? error : NOT_SUPPORTED;
    if (!samples) {
        *count = 200;
        return INSUFFICIENT_SIZE;
    }
    *count = 0;
    for (process *each = loads->each; each < loads->each + loads->count; each++)
        if (each->used)
            samples[(*count)++] = (sample){each->pid, since + 1, each->used, 0, 0, 0};
    return *count ? SUCCESS : NOT_FOUND;
}

static int copy_list(long handle, int kind, unsigned *count, char *entries) {
    int error = check(handle);
    unsigned room = *count;
    list *found = &cards[handle - 1].lists[kind];
    *count = found->count;
    if (error || *count > room)
        return error ? error : INSUFFICIENT_SIZE;
    for (unsigned index = 0; index < *count; index++)
        memcpy(entries + index * ENTRY, &found->each[index], ENTRY);
    return SUCCESS;
}

#define NAME(kind, suffix) nvmlDeviceGet##kind##RunningProcesses##suffix
#define LISTING(kind, suffix, number) \
    int NAME(kind, suffix)(long handle, unsigned *count, char *to) { return copy_list(handle, number, count, to); }

LISTING(Compute, SUFFIX, COMPUTE)
LISTING(Graphics, SUFFIX, GRAPHICS)
#if ENTRY > 16
LISTING(MPSCompute, SUFFIX, MPS)
#endif
