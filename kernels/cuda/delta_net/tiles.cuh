/* tiles.cuh - the delta rule in chunks, and how its operands lie.
 *
 * For a chunk with rows K, Q and V, rates b, the state S before it, d(i, j) the decay after row j
 * up to row i, and d(i) that from the start:
 *
 *   L = [b(i) d(i, j) K K' for j < i]
 *   reads = [d(i, j) Q K' for j <= i] (I + L)^-1 diag(b)
 *   writes = diag(d(last, i)) (I + L)^-1 diag(b)
 *
 *   E = V - d K S
 *   results = d Q S + reads E
 *   S = d(last) S + K' (writes E)
 *
 * prepare.cu does the first three lines for all chunks at once, and scan.cu the rest from chunk to
 * chunk. Where keys are alike, the product in `reads` cancels, so it is rounded only as a whole.
 *
 * Rows that a chunk lacks are zeros, with a decay of 1. Operands are f16 whatever the weights are:
 * they are small, and have three more bits there than in bf16. The state and all sums are f32.
 */
#pragma once

#include "kernels/cuda/delta_net/delta_net.cuh"
#include "kernels/cuda/runtime/ldmatrix.cuh"

constexpr uint32_t CHUNK = DELTA_CHUNK_ROWS;

/* Where an element of a matrix with WIDTH columns is. Each eight rows of 64 columns lie together,
 * in the swizzle that wgmma reads. */
template <uint32_t WIDTH> DEVICE_INLINE uint32_t tile_index(uint32_t row, uint32_t column)
{
    return row / 8 * 8 * WIDTH + column / 64 * 512 + row % 8 * 64 + (column % 64 ^ row % 8 * 8);
}

/* The 16 x 16 elements from a row and a column on, as mma's first operand. As its second, x and z
 * are for the first eight rows; TRANSPOSED, x and y are for the first eight columns. */
template <uint32_t WIDTH, bool TRANSPOSED = false>
DEVICE_INLINE uint4 load_square(const uint16_t *tile, uint32_t row, uint32_t column)
{
    return load_matrices<TRANSPOSED>(
        tile + tile_index<WIDTH>(row + lane_id() % 16, column + lane_id() / 16 * 8));
}

/* c (16 x 16) += a b', for a square b of a tile or, TRANSPOSED, c += a b. */
template <uint32_t WIDTH, bool TRANSPOSED>
DEVICE_INLINE void multiply_square(float *c, uint4 a, const uint16_t *tile, uint32_t row,
                                   uint32_t column)
{
    uint4 b = load_square<WIDTH, TRANSPOSED>(tile, row, column);
    mma<__half>(c[0], c[1], c[2], c[3], a, {b.x, TRANSPOSED ? b.y : b.z});
    mma<__half>(c[4], c[5], c[6], c[7], a, {TRANSPOSED ? b.z : b.y, b.w});
}

/* Such sums as the first operand of another product. */
DEVICE_INLINE uint4 as_operand(const float *c)
{
    return {pack_pair<__half>(c[0], c[1]), pack_pair<__half>(c[2], c[3]),
            pack_pair<__half>(c[4], c[5]), pack_pair<__half>(c[6], c[7])};
}

/* A value tile is [eight rows][column % 8][column / 8][row % 8]. So a thread with eight columns of
 * eight rows moves whole runs of 16 bytes, and a warp of the scan has its fragments side by side.
 */
DEVICE_INLINE uint32_t value_index(uint32_t row, uint32_t column)
{
    return row / 8 * 512 + column % 8 * 64 + column / 8 * 8 + row % 8;
}

/* A row and a column of a head count through both its halves. */
DEVICE_INLINE uint4 *values_at(const delta_arguments &work, uint32_t chunk, uint32_t head,
                               uint32_t row, uint32_t column)
{
    value_tile &tile =
        work.space.values[2 * (chunk * work.params.value_heads + head) + column / 64];
    return reinterpret_cast<uint4 *>(tile.values + value_index(row, column % 64));
}

/* Of 8 x 8 values of 16 bits. */
DEVICE_INLINE void transpose_octets(uint4 (&rows)[8])
{
    uint4 columns[8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        auto pair = [&](int row) {
            return __byte_perm(word_of(rows[row], i / 2), word_of(rows[row + 1], i / 2),
                               i % 2 ? 0x7632 : 0x5410);
        };
        columns[i] = {pair(0), pair(2), pair(4), pair(6)};
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
        rows[i] = columns[i];
}
