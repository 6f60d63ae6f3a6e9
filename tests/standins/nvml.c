/* A libnvidia-ml.so.1 for the real pynvml. Each value is the file $STAND_IN_NVML/INDEX/NAME, read at each call.
   One with no file is not supported. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, NO_DRIVER = 9 };
typedef unsigned long long wide;
typedef struct { unsigned pid; wide memory; unsigned gpu_instance, compute_instance; } process;
typedef struct { unsigned pid; wide time; unsigned sm, memory, encoder, decoder; } sample;

/* A handle is its index plus 1, and 0 stands for the system. */
static int text(long handle, const char *name, char *out, unsigned size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("STAND_IN_NVML") ?: "/nonexistent", handle - 1, name);
    FILE *file = fopen(path, "r");
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return OK;
}

/* Gives how many numbers the file has, or -1. */
static int numbers(long handle, const char *name, wide *out) {
    char content[1024], *rest;
    int count = 0;
    if (text(handle, name, content, sizeof content)) return -1;
    for (char *word = strtok_r(content, " ", &rest); word; word = strtok_r(0, " ", &rest)) out[count++] = atoll(word);
    return count;
}

#define NUMBER(handle, name) { wide found[64]; if (numbers(handle, name, found) < 1) return NOT_SUPPORTED; *out = *found; return OK; }
#define MIB(count) ((count) << 20)

int nvmlInitWithFlags(unsigned flags) { wide error[64]; return numbers(0, "error", error) > 0 ? *error : NO_DRIVER; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlDeviceGetCount_v2(unsigned *out) NUMBER(0, "count")
int nvmlSystemGetCudaDriverVersion(int *out) NUMBER(0, "cuda")
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { *out = index + 1; return OK; }
int nvmlDeviceGetName(long gpu, char *out, unsigned size) { return text(gpu, "name", out, size); }
int nvmlDeviceGetUUID(long gpu, char *out, unsigned size) { return text(gpu, "uuid", out, size); }
int nvmlDeviceGetEnforcedPowerLimit(long gpu, unsigned *out) NUMBER(gpu, "limit_mw")
int nvmlDeviceGetPowerUsage(long gpu, unsigned *out) NUMBER(gpu, "power_mw")
int nvmlDeviceGetTotalEnergyConsumption(long gpu, wide *out) NUMBER(gpu, "energy_mj")
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *out) NUMBER(gpu, "temperature")
int nvmlDeviceGetClockInfo(long gpu, int clock, unsigned *out) NUMBER(gpu, "clock")
int nvmlDeviceGetCurrentClocksEventReasons(long gpu, wide *out) NUMBER(gpu, "reasons")
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *out) NUMBER(gpu, "busy")

/* The file has the total, the reserve and what processes hold. The first version counts the reserve as used. */
int nvmlDeviceGetMemoryInfo(long gpu, wide *out) {
    wide mib[64];
    if (numbers(gpu, "memory", mib) < 3) return NOT_SUPPORTED;
    out[0] = MIB(mib[0]), out[1] = MIB(mib[0] - mib[1] - mib[2]), out[2] = MIB(mib[1] + mib[2]);
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(long gpu, wide *out) {
    wide mib[64];
    if (numbers(gpu, "memory", mib) < 3) return NOT_SUPPORTED;
    out[1] = MIB(mib[0]), out[2] = MIB(mib[1]), out[3] = MIB(mib[0] - mib[1] - mib[2]), out[4] = MIB(mib[2]);
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *size, process *out) {
    wide pids[64];
    int count = numbers(gpu, "pids", pids), room = *size;
    if (count < 0) return NOT_SUPPORTED;
    *size = count;
    if (count > room) return TOO_SMALL;
    for (int at = 0; at < count; at++) out[at].pid = pids[at];
    return OK;
}

/* The file has pairs of a pid and its percentage. Only a process that ran has a sample. */
int nvmlDeviceGetProcessUtilization(long gpu, sample *out, unsigned *size, wide since) {
    wide pairs[64];
    int count = numbers(gpu, "activity", pairs), room = *size;
    if (count < 1) return count ? NOT_SUPPORTED : NOT_FOUND;
    *size = count / 2;
    if (!out || count / 2 > room) return TOO_SMALL;
    for (int at = 0; at < count / 2; at++) out[at] = (sample){pairs[2 * at], since + 1, pairs[2 * at + 1]};
    return OK;
}
