/* embed.cu - each row's embedding, with what its adapters change in it. One block for each row. */
#include "kernels/cuda/epilogue/fp8.cuh"
#include "kernels/cuda/runtime/pages.cuh"

/* Which of a version's own rows is this token's, or row_count. */
DEVICE_INLINE uint32_t find_row(packed_version version, const packed_module *packed, uint32_t token)
{
    for (uint32_t low = 0, high = packed->row_count; low < high;) {
        uint32_t middle = (low + high) / 2;
        uint32_t found = *version.value<uint32_t>(packed->row_tokens, middle);
        if (found == token)
            return middle;
        low = found < token ? middle + 1 : low;
        high = found < token ? high : middle;
    }
    return packed->row_count;
}

template <typename T>
DEVICE_INLINE octet adapt_embedding(const batch &batch, const cuda_row &row, uint32_t column,
                                    octet base)
{
    uint32_t width = batch.shape.hidden;
    octet values[1] = {base};
    for (uint32_t i = row.terms.first; i < row.terms.first + row.terms.count; i++) {
        const step_term &term = batch.terms[i];
        packed_version version = version_of_term(batch, i);
        const packed_module *packed = version.module(MODULE_EMBEDDING);
        uint32_t own = find_row(version, packed, row.token), rank = packed->rank;
        if (own < packed->row_count)
            values[0] =
                load_octet(version.element<T>(packed->rows, packed->row_count, width, own, column));
        for (uint32_t r = 0; r < rank && row.token < term.vocab; r++) {
            float low = *version.element<T>(packed->a, rank, term.vocab, r, row.token);
            add_scaled(values[0], load_octet(version.element<T>(packed->b, rank, width, r, column)),
                       term.weight * packed->scale * low);
        }
    }
    apply_vectors(batch, row.terms, MODULE_EMBEDDING, column, values);
    return values[0];
}

template <typename T>
__global__ void embed(const __grid_constant__ batch batch, const T *table_VH, float factor,
                      T *residual_RH)
{
    let_next_kernel_start();
    const cuda_row &row = batch.rows[blockIdx.x];
    uint64_t width = batch.shape.hidden;
    for (uint32_t column = 8 * threadIdx.x; column < width; column += 8 * blockDim.x) {
        octet values = unpack<T>(
            load_if(row.token < batch.shape.vocab, table_VH + row.token * width + column));
        if (row.terms.features & FEATURE_EMBEDDING)
            values = adapt_embedding<T>(batch, row, column, values);
        scale_by(values, factor);
        store_octet(residual_RH + blockIdx.x * width + column, values);
    }
}

void kernel_embed(struct device *device, const vocab_matrix *table, struct norm norm)
{
    const struct pass pass = device->pass;
    /* The first kernel waits for the whole metadata, which later ones read before their inputs. */
    launch_shape shape = {pass.sizes.rows, 256};
    shape.overlaps = false;
    with_dtype(pass.device, [&](auto element) {
        launch(pass.device, embed<decltype(element)>, shape, pass.batch, table->weight.data,
               table->factor, pass.space.residual);
    });
    add_and_norm(pass, {}, norm);
}
