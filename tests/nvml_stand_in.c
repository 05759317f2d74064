/* A stand-in for libnvidia-ml.so.1. Every call reads the file named by $NVML_STAND_IN, whose lines are
 *
 *     driver ERROR                  what every call returns
 *     card BYTES ERROR ECC_ERRORS   the next card
 *     process CARD PID BYTES        listed for as long as that pid lives; -1 bytes is "not available"
 *
 * Between init and shutdown it holds a lock on that file's folder, as the real one holds the device open.
 */
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

typedef unsigned long long bytes;
typedef struct { unsigned pid; bytes used; unsigned gpu_instance, compute_instance; } process;
typedef struct { bytes total; int error; bytes ecc; unsigned count; process processes[16]; } card;

enum { SUCCESS = 0, INSUFFICIENT_SIZE = 7 };

static card cards[16];
static unsigned card_count;
static int device = -1;

static int load(void) {
    char line[200];
    int driver = SUCCESS, index, pid;
    long long used;
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    memset(cards, 0, sizeof cards);
    card_count = 0;
    while (fgets(line, sizeof line, file)) {
        card *next = &cards[card_count];
        sscanf(line, "driver %d", &driver);
        if (sscanf(line, "card %llu %d %llu", &next->total, &next->error, &next->ecc) == 3)
            card_count++;
        if (sscanf(line, "process %d %d %lld", &index, &pid, &used) == 3 && kill(pid, 0) == 0)
            cards[index].processes[cards[index].count++] = (process){pid, used, 0, 0};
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
    total_free_used[0] = total_free_used[1] = cards[handle - 1].total;
    return error;
}

int nvmlDeviceGetTotalEccErrors(long handle, int kind, int counter, bytes *count) {
    int error = check(handle);
    *count = cards[handle - 1].ecc;
    return error;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, process *list) {
    int error = check(handle);
    unsigned room = *count;
    *count = cards[handle - 1].count;
    if (error || *count > room)
        return error ? error : INSUFFICIENT_SIZE;
    memcpy(list, cards[handle - 1].processes, *count * sizeof *list);
    return SUCCESS;
}
