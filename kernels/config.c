#include "kernels/config.h"

#include "kernels/cpu/exchange.h"
#include "kernels/cpu/workspace.h"
#include "kernels/cuda/workspace.h"

/* GPUs only pass NCCL's id through it. */
#define CUDA_EXCHANGE_BYTES 4096

uint64_t device_workspace_bytes(const struct device_config *config)
{
    return config->kind == DEVICE_CUDA ? cuda_workspace_bytes(config) : cpu_workspace_bytes(config);
}

uint64_t device_exchange_bytes(const struct device_config *config)
{
    return config->kind == DEVICE_CUDA ? CUDA_EXCHANGE_BYTES : cpu_exchange_bytes(config);
}
