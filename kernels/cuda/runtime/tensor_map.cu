/* tensor_map.cu - describing a tensor to TMA. */
#include <cudaTypedefs.h>

#include "kernels/cuda/runtime/device.cuh"
#include "kernels/cuda/runtime/sm90.cuh"

CUtensorMap tensor_map(const void *data, uint32_t element_bytes, bool swizzled,
                       std::initializer_list<tensor_dimension> dimensions)
{
    /* Looked up, so that the worker can start, and say so, on a machine with no driver. */
    static const auto encode = [] {
        void *function = nullptr;
        CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                               cudaEnableDefault));
        return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
    }();

    cuuint64_t sizes[5], strides[5];
    cuuint32_t box[5], rank = 0;
    const cuuint32_t steps[] = {1, 1, 1, 1, 1};
    for (const tensor_dimension &dimension : dimensions) {
        sizes[rank] = dimension.size;
        strides[rank] = dimension.stride_bytes;
        box[rank++] = dimension.box;
    }
    CUtensorMapDataType type = element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                               : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                    : CU_TENSOR_MAP_DATA_TYPE_UINT64;
    CUtensorMap map = {};
    if (!encode || encode(&map, type, rank, const_cast<void *>(data), sizes, strides + 1, box,
                          steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                          swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
        report_failure("cuTensorMapEncodeTiled failed for %u dimensions, from %llu x %llu", rank,
                       (unsigned long long)sizes[0], (unsigned long long)sizes[1]);
    return map;
}
