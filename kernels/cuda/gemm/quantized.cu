/* quantized.cu - quantized matrices: filling one as chunk.cuh lays it out, reading an input through
 * its order, and dequantizing it for a step of so many rows that cuBLAS is faster in spite of that.
 */
#include <string.h>

#include "kernels/cuda/gemm/chunk.cuh"

static quantized_layout parts_of(const matrix &weight)
{
    return quantized_layout_of(weight.quant, weight.rows, weight.columns);
}

matrix device_quantized_new(struct device *device, uint32_t rows, uint32_t columns,
                            struct quant_format quant, const uint32_t *order)
{
    quantized_layout parts = quantized_layout_of(quant, rows, columns);
    auto *data = static_cast<char *>(carve(&device->weights, 1, parts.end));
    quant.permuted &= order != nullptr;
    if (quant.permuted)
        CHECK(cudaMemcpyAsync(data + parts.order, order, columns * sizeof *order,
                              cudaMemcpyHostToDevice, device->stream));
    return {data, rows, columns, quant};
}

/* ---- Filling */

/* Puts a lane's 16 codes of one output into its 16 bytes. NF4 has two neighbours in a byte, and the
 * other 4-bit kinds have them where a shift and a mask leave both. */
static void pack_codes(quant_type kind, const uint8_t (&codes)[16], uint32_t output, uint8_t *out)
{
    if (code_bits(kind) == 8) {
        memcpy(out, codes, sizeof codes);
        return;
    }
    uint32_t step = kind == QUANT_NF4 ? 8 : 4, apart = kind == QUANT_NF4 ? 4 : 16, words[4];
    memcpy(words, out, sizeof words);
    for (uint32_t i = 0; i < 8; i++)
        words[i % 4] |= uint32_t(codes[2 * i] | codes[2 * i + 1] << apart)
                        << step * place_of_pair(output, i / 4);
    memcpy(out, words, sizeof words);
}

/* `chunks` are those of the output's 32. */
static void arrange_codes(const quantized_rows &row, uint32_t output, uint8_t *chunks)
{
    uint32_t lane_bytes = 2 * code_bits(row.quant.kind);
    uint8_t *first = chunks + output % 4 * lane_bytes / 16 * 512;
    for (uint32_t column = 0; column < row.columns; column += GROUP_UNIT) {
        uint8_t codes[GROUP_UNIT] = {};
        if (column + GROUP_UNIT <= row.columns)
            memcpy(codes, row.codes + column, GROUP_UNIT);
        else
            memcpy(codes, row.codes + column, row.columns - column);
        pack_codes(row.quant.kind, codes, output,
                   first + column / CHUNK_COLUMNS * 128 * lane_bytes +
                       16 * place_of_lane(output / 4, column % CHUNK_COLUMNS / GROUP_UNIT));
    }
}

/* The factor and offset that go with chunk_reader's numbers. */
static uint32_t scale_pair(enum dtype dtype, quant_type kind, float scale, uint8_t zero)
{
    bool bf16 = dtype == DTYPE_BF16;
    float unit = kind == QUANT_FP8             ? fp8_factor_unit(bf16)
                 : kind == QUANT_INT8 && !bf16 ? 0x1p7F
                                               : 1;
    float values[] = {scale * unit, (bf16 ? 128.0F : 1024.0F) + zero};
    uint32_t pair;
    if (kind == QUANT_FP8) {
        dtype_convert(&pair, dtype, values, DTYPE_F32, 1);
        dtype_convert(&values[1], DTYPE_F32, &pair, dtype, 1);
        values[1] = values[0] - values[1];
    }
    dtype_convert(&pair, dtype, values, DTYPE_F32, 2);
    return pair;
}

bool device_quantized_write(struct device *device, const matrix *matrix, uint32_t first_row,
                            uint32_t rows, const quantized_rows *from)
{
    uint64_t groups = group_count(matrix->quant, matrix->columns);
    uint64_t row_bytes = quantized_row_bytes(matrix->quant, matrix->columns);
    uint64_t padded = round_up(rows, MATRIX_ROW_GROUP);
    std::vector<uint8_t> codes(padded * row_bytes);
    quant_type kind = matrix->quant.kind;
    uint64_t size = chunked_scale_bytes(kind);
    std::vector<uint8_t> scales(padded * groups * size);
    for (uint32_t i = 0; i < rows; i++) {
        quantized_rows row = quantized_rows_after(*from, i);
        uint32_t output = i % MATRIX_ROW_GROUP;
        arrange_codes(row, output, &codes[(i - output) * row_bytes]);
        for (uint32_t group = 0; group < groups; group++) {
            float scale = row.scales[group];
            uint32_t bits = kind == QUANT_MXFP4 ? exponent_of_scale(scale)
                                                : scale_pair(device->config.weight_dtype, kind,
                                                             scale, row.zeros[group]);
            memcpy(&scales[((i - output) * groups + group * MATRIX_ROW_GROUP + output) * size],
                   &bits, size);
        }
    }
    auto *data = static_cast<char *>(matrix->data);
    return upload(device, data + first_row * row_bytes, codes.data(), codes.size()) &&
           upload(device, data + parts_of(*matrix).scales + first_row * groups * size,
                  scales.data(), scales.size());
}

chunked_matrix chunked(const struct pass &pass, const matrix &weight, uint64_t expert_bytes)
{
    uint32_t units = weight.quant.group / GROUP_UNIT;
    chunked_matrix view = {static_cast<const char *>(weight.data),
                           expert_bytes,
                           parts_of(weight).scales,
                           output_stride(weight.rows),
                           weight.columns,
                           uint32_t(divide_up(weight.columns, CHUNK_COLUMNS)),
                           group_count(weight.quant, weight.columns),
                           units ? uint32_t(divide_up(1U << 31, units)) : 0,
                           {}};
    dtype_convert(view.nf4, pass.config().weight_dtype, nf4_values, DTYPE_F32, 16);
    return view;
}

/* ---- The order */

constexpr int PERMUTE_THREADS = 256;

/* Each expert has its own order. The grid's x is the row. */
__global__ void permute(const char *orders, uint64_t expert_bytes, const uint32_t *row_experts,
                        uint32_t width, const uint16_t *x_RK, uint16_t *permuted_RK)
{
    let_next_kernel_start();
    uint64_t row = blockIdx.x;
    uint32_t column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const char *order = orders + (row_experts ? row_experts[row] : 0) * expert_bytes;
    uint4 from = load_if(column < width, order + column * sizeof(uint32_t));
    await_inputs();
    const uint16_t *x = x_RK + row * width;
    if (column < width)
        *reinterpret_cast<ushort4 *>(permuted_RK + row * width + column) = {x[from.x], x[from.y],
                                                                            x[from.z], x[from.w]};
}

const void *ordered_input(const struct pass &pass, const gemm_job &job)
{
    const matrix &weight = *job.weight;
    if (!weight.quant.permuted)
        return job.x;
    launch(pass.device, permute,
           {dim3(job.rows, divide_up(weight.columns, 4 * PERMUTE_THREADS)), PERMUTE_THREADS},
           static_cast<const char *>(weight.data) + parts_of(weight).order, job.expert_bytes,
           job.is_routed() ? pass.space.routing.slot_experts : nullptr, weight.columns,
           static_cast<const uint16_t *>(job.x), static_cast<uint16_t *>(pass.space.permuted));
    return pass.space.permuted;
}

/* ---- Dequantizing. A block takes 32 outputs. */

template <typename T, int KIND>
__global__ __launch_bounds__(256) void dequantize(const __grid_constant__ chunked_matrix weight,
                                                  T *out)
{
    extern __shared__ nf4_table table[];
    if constexpr (KIND == QUANT_NF4)
        fill_table(*table, weight);
    uint32_t first_output = blockIdx.x * MATRIX_ROW_GROUP;
    chunk_reader<T, KIND> reader(weight, *table, 0, first_output, evict_first());
    for (uint32_t index = warp_id(); index < weight.chunks; index += blockDim.x / 32) {
        auto loaded = reader.load(index, true);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            uint64_t output = first_output + 4 * quad_id() + i / 2;
            uint32_t column = index * CHUNK_COLUMNS + reader.column_of(i % 2);
            if (column < weight.columns)
                *reinterpret_cast<uint4 *>(out + output * weight.columns + column) =
                    reader.unpack(loaded, i / 2, i % 2);
        }
    }
}

matrix dequantized(const struct pass &pass, const matrix &weight)
{
    chunked_matrix view = chunked(pass, weight, 0);
    launch_shape shape = {view.outputs / MATRIX_ROW_GROUP, 256, table_bytes(weight.quant.kind)};
    shape.overlaps = false;
    with_dense_type(pass, weight.quant.kind, [&](auto element, auto kind) {
        launch(pass.device, dequantize<decltype(element), kind()>, shape, view,
               pass.space.dequantized);
    });
    return {pass.space.dequantized, weight.rows, weight.columns, {}};
}
