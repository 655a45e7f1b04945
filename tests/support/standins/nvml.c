/* Stands in for libnvidia-ml.so.1. FAKE_GPUS has a letter for each GPU: "m" for one in MIG mode with two slices,
 * "s" for one with a single slice, "x" for one that is lost, and any other for a model of that name.
 * "!" alone is a driver of the wrong version. FAKE_HOST tells one machine's GPUs from another's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, LOST = 15, MISMATCH = 18 };

/* A handle is 100 times the slice's slot plus one, plus the GPU's number plus one. */
static int number(long handle) { return handle % 100 - 1; }
static char kind(long handle) { return getenv("FAKE_GPUS")[number(handle)]; }

int nvmlInitWithFlags(unsigned flags) { return strcmp(getenv("FAKE_GPUS"), "!") ? OK : MISMATCH; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = strlen(getenv("FAKE_GPUS")); return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 3; return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) {
    *handle = index + 1;
    return kind(*handle) == 'x' ? LOST : OK;
}

int nvmlDeviceGetName(long handle, char *name, unsigned size) {
    snprintf(name, size, "Model %c", kind(handle));
    return OK;
}

int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) {
    if (handle > 100) snprintf(uuid, size, "MIG-%d%ld-ab", number(handle), handle / 100 - 1);
    else snprintf(uuid, size, "GPU-%d-%s", number(handle), getenv("FAKE_HOST") ?: "ab");
    return OK;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return kind(handle) == 'm' || kind(handle) == 's' ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *slice) {
    *slice = handle + 100 * (slot + 1);
    return slot == 1 || (slot && kind(handle) == 's') ? NOT_FOUND : OK;
}
