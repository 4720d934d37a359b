// A CUDA driver that does nothing but count launches and the kernels that are loaded.
#include <stdint.h>

int launches, kernels;

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuStreamIsCapturing) SUCCEEDS(cuPointerGetAttributes)

enum { MULTIPROCESSORS = 16, MOST_SHARED_BYTES = 97 };

int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGet(int *device, int index) { *device = 0; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == MOST_SHARED_BYTES ? 101376 : attribute == MULTIPROCESSORS ? 132 : 1024;
    return 0;
}
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "null driver"; return 0; }
int cuModuleLoadData(void **module, const void *image) { *module = (void *)1; kernels++; return 0; }
int cuModuleGetFunction(void **function, void *module, const char *name) { *function = (void *)1; return 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return 0; }
int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) { launches++; return 0; }
