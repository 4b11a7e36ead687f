// A libcuda that runs nothing. It counts launches and questions about pointers, and keeps the last launch.
#include <stdint.h>
#include <string.h>

int launches, pointer_queries;
int kept_count;     // how many of a launch's parameters to keep
uint32_t kept[64];  // the low 32 bits of each
uint32_t kept_grid[3];

int cuLaunchKernelEx(const uint32_t *config, void *function, void **parameters, void **extra) {
    launches++;
    memcpy(kept_grid, config, sizeof kept_grid);
    for (int i = 0; i < kept_count; i++) memcpy(&kept[i], parameters[i], sizeof kept[i]);
    return 0;
}

int cuPointerGetAttribute(uint64_t *result, int attribute, uint64_t pointer) {
    pointer_queries++;
    *result = pointer;
    return 0;
}

#define GIVES(name, type, value) \
    int name(type *result) { return *result = value, 0; }
GIVES(cuCtxGetCurrent, intptr_t, 1)
GIVES(cuModuleLoadData, intptr_t, 1)
GIVES(cuModuleGetFunction, intptr_t, 1)
GIVES(cuDeviceGet, int, 0)
GIVES(cuDeviceGetAttribute, int, 200000)
GIVES(cuFuncGetAttribute, int, 1024)
GIVES(cuDriverGetVersion, int, 13000)

#define SUCCEEDS(name) \
    int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuStreamIsCapturing)
