/* A stand-in for libcuda.so.1, with the cards of the file $NVML_STAND_IN (see nvml_stand_in.c).
 *
 * As the real one does, it lists the fastest card first unless CUDA_DEVICE_ORDER is PCI_BUS_ID, leaves out a card whose
 * /dev/nvidiaN cannot be opened, and then applies CUDA_VISIBLE_DEVICES. Here the last card is the fastest.
 * A process that has a context gets a "process" line in that file. $CUDA_STAND_IN names a fault to play:
 *
 *     other-order    it ignores CUDA_DEVICE_ORDER
 *     all-visible    it ignores CUDA_VISIBLE_DEVICES
 *     mismatch       the library does not match the kernel's module
 *     unlisted       NVML does not list its processes
 *     huge-context   a context takes 3G
 *     full           no memory is free
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long bytes;

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
       INVALID_CONTEXT = 201, SYSTEM_DRIVER_MISMATCH = 803 };
enum { MOST_CARDS = 16 };

typedef struct { int card; bytes used; off_t line; } context;

static bytes sizes[MOST_CARDS];
static int visible[MOST_CARDS], visible_count;
static context contexts[MOST_CARDS], *current;

static int is_set_to(const char *variable, const char *value) {
    return getenv(variable) && !strcmp(getenv(variable), value);
}

static int plays(const char *fault) { return is_set_to("CUDA_STAND_IN", fault); }

static int read_cards(void) {
    char line[400];
    int count = 0;
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    while (fgets(line, sizeof line, file))
        count += sscanf(line, "card %llu", &sizes[count]) == 1;
    fclose(file);
    return count;
}

static int can_open(int minor) {
    char path[32];
    snprintf(path, sizeof path, "/dev/nvidia%d", minor);
    int device = open(path, O_RDWR);
    return device >= 0 ? !close(device) : errno == ENOENT;
}

int cuInit(unsigned flags) {
    if (flags)
        return INVALID_VALUE;
    if (plays("mismatch"))
        return SYSTEM_DRIVER_MISMATCH;
    int count = read_cards(), usable[MOST_CARDS], usable_count = 0;
    int by_bus = is_set_to("CUDA_DEVICE_ORDER", "PCI_BUS_ID") && !plays("other-order");
    for (int place = 0; place < count; place++) {
        int card = by_bus ? place : count - 1 - place;
        if (can_open(count - 1 - card))
            usable[usable_count++] = card;
    }
    char *list = plays("all-visible") ? NULL : getenv("CUDA_VISIBLE_DEVICES"), *end;
    visible_count = list ? 0 : usable_count;
    memcpy(visible, usable, sizeof usable);
    for (; list; list = *end == ',' ? end + 1 : NULL) { /* the list ends before its first invalid entry */
        long number = strtol(list, &end, 10);
        if (end == list || number < 0 || number >= usable_count)
            break;
        visible[visible_count++] = usable[number];
    }
    return visible_count ? SUCCESS : NO_DEVICE;
}

static int check(int device) {
    return !visible_count ? NOT_INITIALIZED : device < 0 || device >= visible_count ? INVALID_DEVICE : SUCCESS;
}

int cuGetErrorName(int error, const char **name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == SYSTEM_DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int *count) {
    *count = visible_count;
    return check(0);
}

int cuDeviceGet(int *device, int ordinal) { return check(*device = ordinal); }

int cuDeviceGetUuid(char uuid[16], int device) {
    if (check(device))
        return check(device);
    memset(uuid, 0, 16);
    uuid[3] = visible[device] + 1;
    return SUCCESS;
}

/* NVML lists a process once for each card, so a context's line has a fixed width and is rewritten in place. */
static int take(context *owner, bytes size) {
    char line[80];
    if (plays("full") || owner->used + size > sizes[owner->card])
        return OUT_OF_MEMORY;
    int is_new = !owner->used;
    owner->used += size;
    if (plays("unlisted"))
        return SUCCESS;
    int length = snprintf(line, sizeof line, "process %d %d %20llu\n", owner->card, getpid(), owner->used);
    int file = open(getenv("NVML_STAND_IN"), O_WRONLY | (is_new ? O_APPEND : 0));
    if ((is_new ? write(file, line, length) : pwrite(file, line, length, owner->line)) != length)
        abort();
    if (is_new)
        owner->line = lseek(file, 0, SEEK_CUR) - length;
    return close(file);
}

int cuDevicePrimaryCtxRetain(context **made, int device) {
    if (check(device))
        return check(device);
    *made = &contexts[device];
    (*made)->card = visible[device];
    return (*made)->used ? SUCCESS : take(*made, (plays("huge-context") ? 3072ULL : 600ULL) << 20);
}

int cuCtxSetCurrent(context *chosen) {
    current = chosen;
    return check(0);
}

int cuMemAlloc_v2(bytes *address, size_t size) {
    if (!current)
        return INVALID_CONTEXT;
    *address = current->used;
    return size ? take(current, size) : INVALID_VALUE;
}
