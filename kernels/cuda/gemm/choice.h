/* choice.h - which kernel does a GEMM, and in which tiles: a pure function of the problem and the
 * card. It is plain C, so that a test can check it without a GPU.
 */
#pragma once

#include "kernels/cuda/workspace.h"
#include "kernels/quant.h"

struct card {
    uint32_t multiprocessors;
    uint32_t pairs; /* the clusters of two blocks that run at once, or 0 */
    bool is_hopper; /* it has TMA, wgmma and programmatic dependent launch */
    bool multiplies_fp8;
};

enum gemm_role {
    ROLE_QKV,
    ROLE_GATE_UP,
    ROLE_RESIDUAL, /* o or down */
    ROLE_HEAD,
    ROLE_ROUTER, /* only with row blocks of 16 */
    ROLE_EXPERTS,
};

struct gemm_problem {
    enum gemm_role role;
    uint32_t rows;
    uint32_t block_rows; /* of its row blocks: 8 or 16 */
    uint32_t bands;
    uint32_t outputs;
    uint32_t columns;
    uint32_t first_width; /* the outputs of the first stacked projection, and of each other one */
    uint32_t other_width;
    struct quant_format quant;
    bool fp8_activations; /* as in struct device_config */
    bool in_f16;
    bool sharded;
    bool keeps_sums; /* they are not just added to the residual */
};

enum gemm_kernel {
    GEMM_CUBLAS,
    GEMM_MMA,
    GEMM_STREAM_K,
    GEMM_SPLIT_K,
    GEMM_FUSED, /* the only one that also adds B t and runs the epilogue */
};

/* Where A x is computed. */
enum shrink_place {
    SHRINK_INSIDE,
    SHRINK_BEFORE,
    SHRINK_BESIDE, /* on another stream */
};

struct gemm_choice {
    enum gemm_kernel kernel;
    enum shrink_place shrink;
    bool in_fp8;

    /* For GEMM_SPLIT_K and GEMM_FUSED. */
    bool promotes; /* in FP8: each slab's sums are scaled and then added up in f32 */
    bool paired;   /* two blocks share each copy of x */
    uint32_t tile_rows;
    uint32_t splits;
    bool adds_residual; /* and leaves no partial sum */
};

/* A tile of those two kernels has this many outputs, and up to this many rows. */
#define TILE_OUTPUTS 128

#define MOST_SPLIT_K_ROWS 128
#define MOST_FUSED_ROWS 256
#define MOST_SPLITS 8

/* So many rows go through all outputs together, so that their x stays in L2. */
#define SWATH_ROWS 2304

/* A tile with more rows than this would wait for L2, unless two blocks share each copy of x. */
#define MOST_UNPAIRED_ROWS 64

/* Each height of a tile has a main loop of its own, so there is a ladder of them, from 0. It is
 * coarser for the long loops, which dequantize or promote. */
#define HEIGHT_AFTER(height, fused, coarse)                                        \
    ((height) + ((fused)         ? ((height) < 128 ? 32 : 16) * ((coarse) ? 2 : 1) \
                 : (height) < 64 ? 16                                              \
                                 : 32))

/* A block that does A x inside a GEMM lists its share of the bands in shared memory. */
#define SHRINK_ITEMS_PER_BLOCK 64

/* Up to this many rows, a quantized GEMM is one read of W that needs no shared memory. Quantizing x
 * first would only add launches, so these steps keep 16-bit activations. */
#define SHORT_TILE_ROWS 8

/* Beyond this, cuBLAS gains more over mma than dequantizing a matrix for it costs. */
#define MOST_MMA_ROWS 384

static inline uint32_t most_bands_inside(struct card card)
{
    return SHRINK_ITEMS_PER_BLOCK * card.multiprocessors / MAX_STACKED;
}

static inline uint32_t most_mma_rows(struct card card)
{
    return card.is_hopper ? SHORT_TILE_ROWS : MOST_MMA_ROWS;
}

static inline bool step_is_in_fp8(bool fp8_activations, uint32_t rows, struct card card)
{
    return fp8_activations && card.multiplies_fp8 && rows > most_mma_rows(card);
}

static inline uint32_t output_tiles(const struct gemm_problem *problem, enum gemm_kernel kernel)
{
    bool interleaves = kernel == GEMM_FUSED && problem->role == ROLE_GATE_UP;
    return interleaves ? divide_up(problem->first_width, TILE_OUTPUTS / 2)
                       : divide_up(problem->outputs, TILE_OUTPUTS);
}

static inline bool dequantizes(const struct gemm_problem *problem, struct gemm_choice choice)
{
    return problem->quant.kind != QUANT_NONE && !choice.in_fp8;
}

/* What a slab, which is 128 bytes of each row of x, takes of the tensor cores and for dequantizing.
 * A stage of the fused GEMM has only one, so there the lower a tile, the less of that is hidden. */
static inline uint64_t multiplying_cycles(const struct gemm_problem *problem,
                                          struct gemm_choice choice)
{
    uint64_t rows = choice.tile_rows;
    if (!dequantizes(problem, choice))
        return 4 * rows;
    return choice.kernel == GEMM_FUSED ? 256 + 3 * rows : larger_of(4 * rows, 240);
}

/* A rough model of an H100, in cycles, which only has to rank tilings. A slab takes as long as the
 * slower of multiplying and L2. */
static inline uint64_t estimate_cycles(const struct gemm_problem *problem,
                                       struct gemm_choice choice, struct card card)
{
    const uint64_t memory_bytes_per_cycle = 1900, l2_bytes_per_cycle = 37; /* to one block */
    const uint64_t partial_bytes_per_cycle = 1200, tile_cycles = 1200;
    bool in_registers = dequantizes(problem, choice);
    uint64_t blocks = choice.paired ? 2 : 1, rows = choice.tile_rows;
    uint64_t slabs = divide_up(problem->columns, choice.in_fp8 ? 128 : 64);
    uint64_t weight_bytes =
        (uint64_t)TILE_OUTPUTS * (in_registers ? 8 * code_bits(problem->quant.kind) : 128);
    uint64_t slab_cycles = larger_of(multiplying_cycles(problem, choice),
                                     (weight_bytes + 128 * rows / blocks) / l2_bytes_per_cycle);

    uint64_t columns_of_tiles = output_tiles(problem, choice.kernel);
    uint64_t tiles = divide_up(columns_of_tiles, blocks) * divide_up(problem->rows, rows);
    uint64_t waves =
        divide_up(tiles * choice.splits, choice.paired ? card.pairs : card.multiprocessors);
    uint64_t block_slabs = waves * divide_up(slabs, choice.splits), ends = tile_cycles + 6 * rows;

    /* A x goes to the blocks without tiles, up to as many bytes as the others read. What is left
     * follows the tiles, and a block reads it no faster than L2 allows. */
    uint64_t stacked = problem->role == ROLE_QKV ? 3 : problem->role == ROLE_GATE_UP ? 2 : 1;
    uint64_t items = choice.shrink == SHRINK_INSIDE ? stacked * problem->bands : 0;
    uint64_t item_bytes = 2ULL * TILE_ROWS * problem->columns;
    uint64_t idle = card.multiprocessors - divide_up(tiles * choice.splits, waves) * blocks;
    uint64_t early = smaller_of(items, idle * divide_up(block_slabs * weight_bytes, item_bytes));
    uint64_t late_cycles =
        larger_of((items - early) * item_bytes / memory_bytes_per_cycle,
                  divide_up(items - early, card.multiprocessors) * item_bytes / l2_bytes_per_cycle);

    uint64_t reading =
        (columns_of_tiles * slabs * weight_bytes + early * item_bytes) / memory_bytes_per_cycle;
    uint64_t partial_bytes = 2ULL * (choice.splits - 1) * problem->rows * problem->outputs;
    return larger_of(block_slabs * slab_cycles + waves * ends, reading + ends) + late_cycles +
           partial_bytes / partial_bytes_per_cycle;
}

/* Tries tile heights and splits. The height matters most: it decides how full the last wave is. */
static inline struct gemm_choice choose_tiles(const struct gemm_problem *problem,
                                              struct gemm_choice choice, bool may_split,
                                              struct card card)
{
    uint32_t tallest = choice.kernel == GEMM_FUSED ? MOST_FUSED_ROWS : MOST_SPLIT_K_ROWS;
    uint32_t fewest_tiles = divide_up(problem->rows, tallest);
    uint64_t fitting = (uint64_t)STREAMED_ROWS * SPLIT_OUTPUTS / problem->rows /
                       round_up(problem->outputs, MATRIX_ROW_GROUP);
    uint64_t most_splits = may_split ? problem->columns / 512 : 1;
    most_splits = larger_of(smaller_of(smaller_of(most_splits, fitting), MOST_SPLITS), 1);

    struct gemm_choice best = choice;
    uint64_t best_cycles = UINT64_MAX;
    uint32_t most_tiles = fewest_tiles + (choice.kernel == GEMM_FUSED ? 7 : 0);
    for (uint32_t tiles = fewest_tiles; tiles <= most_tiles; tiles++) {
        for (choice.tile_rows = 0; choice.tile_rows * tiles < problem->rows;)
            choice.tile_rows = HEIGHT_AFTER(choice.tile_rows, choice.kernel == GEMM_FUSED,
                                            dequantizes(problem, choice) || choice.promotes);
        choice.paired =
            choice.kernel == GEMM_FUSED && card.pairs > 0 && choice.tile_rows > MOST_UNPAIRED_ROWS;
        for (choice.splits = 1; choice.splits <= most_splits; choice.splits++) {
            uint64_t cycles = estimate_cycles(problem, choice, card);
            if (cycles < best_cycles) {
                best = choice;
                best_cycles = cycles;
            }
        }
    }
    return best;
}

/* Each half of a fused tile has to lie in one projection, on one tile of its B. */
static inline bool can_fuse(const struct gemm_problem *problem)
{
    if (problem->role == ROLE_QKV)
        return problem->first_width % TILE_COLUMNS == 0 && problem->other_width % TILE_COLUMNS == 0;
    return problem->role == ROLE_RESIDUAL || problem->first_width % MATRIX_ROW_GROUP == 0;
}

/* It has no scales for groups of columns, and its rows start at multiples of 16 bytes. */
static inline bool cublas_takes_fp8(const struct gemm_problem *problem)
{
    return problem->quant.kind == QUANT_FP8 && !problem->quant.group &&
           problem->columns % 16 == 0 && problem->role != ROLE_HEAD && problem->role != ROLE_ROUTER;
}

/* With more rows, stream-K's many partial sums cost more than its even shares gain, and sooner in a
 * small matrix. Split-K has no sums in f32. */
static inline uint32_t most_stream_k_rows(const struct gemm_problem *problem)
{
    if (problem->role == ROLE_HEAD || problem->role == ROLE_ROUTER)
        return STREAMED_ROWS;
    return smaller_of(problem->outputs, problem->columns) > 3072 ? 32 : 24;
}

static inline struct gemm_choice choose_gemm(const struct gemm_problem *problem, struct card card)
{
    uint32_t rows = problem->rows;
    bool quantized = problem->quant.kind != QUANT_NONE, short_blocks = problem->block_rows == 8;
    bool fits_inside = short_blocks && problem->bands <= most_bands_inside(card);
    struct gemm_choice choice = {
        GEMM_MMA, short_blocks ? SHRINK_INSIDE : SHRINK_BEFORE, false, false, false, 0, 1, false};
    if (problem->role == ROLE_EXPERTS || problem->quant.kind == QUANT_MXFP4 ||
        (quantized && rows <= most_mma_rows(card)))
        return choice;

    if (card.is_hopper && !quantized && fits_inside && rows <= most_stream_k_rows(problem)) {
        choice.kernel = GEMM_STREAM_K;
        return choice;
    }

    choice.shrink = SHRINK_BEFORE;
    if (card.is_hopper && problem->role != ROLE_HEAD && problem->role != ROLE_ROUTER) {
        choice.in_fp8 = step_is_in_fp8(problem->fp8_activations, rows, card) &&
                        takes_fp8_activations(problem->quant);

        /* FP8 tensor cores keep about 14 bits of a running sum, which only bf16's rounding hides.
         */
        choice.promotes = choice.in_fp8 && (problem->quant.group || problem->in_f16);
        bool saves_a_pass =
            problem->role == ROLE_GATE_UP && rows > STREAMED_ROWS && problem->bands == 0;

        /* The epilogue of q, k and v needs whole sums, and so few rows make too few tiles without
         * split-K. */
        uint32_t most_split_rows =
            MOST_SPLIT_K_ROWS * (problem->role == ROLE_QKV && problem->bands ? 2 : 1);
        if ((rows > most_split_rows || saves_a_pass) && can_fuse(problem)) {
            choice.kernel = GEMM_FUSED;
            bool ends_in_residual = problem->role == ROLE_RESIDUAL && !problem->sharded;
            choice = choose_tiles(problem, choice, ends_in_residual, card);
            choice.adds_residual = ends_in_residual && choice.splits == 1 && !problem->keeps_sums;
            return choice;
        }
        if (rows <= most_split_rows || quantized) {
            choice.kernel = GEMM_SPLIT_K;
            choice.shrink = fits_inside ? SHRINK_INSIDE : SHRINK_BEFORE;
            choice = choose_tiles(problem, choice, short_blocks, card);

            /* A pair needs stages of one slab. The splits stay those for single blocks. */
            choice.paired = card.pairs > 0 && choice.tile_rows > MOST_UNPAIRED_ROWS &&
                            !dequantizes(problem, choice);
            return choice;
        }
    }

    /* Beside a large GEMM, A x would only wait for room on the multiprocessors. */
    choice.kernel = GEMM_CUBLAS;
    choice.shrink = rows <= STREAMED_ROWS ? SHRINK_BESIDE : SHRINK_BEFORE;
    choice.in_fp8 =
        step_is_in_fp8(problem->fp8_activations, rows, card) && cublas_takes_fp8(problem);
    return choice;
}

/* With up to this many slots for an expert, the mixture's own kernels are faster. A low tile of the
 * fused GEMM spends most of its time on dequantizing. */
#define MOST_UNGROUPED_SLOTS(quantized) ((quantized) ? 32U : 12U)

/* For all experts of a mixture, each `width` channels wide. It gives GEMM_FUSED or GEMM_MMA. Tiles
 * have room for half as many slots again as the mean, and lower ones leave more stages for W. */
static inline struct gemm_choice choose_grouped(uint32_t slots, uint32_t experts, uint32_t width,
                                                bool quantized, struct card card)
{
    struct gemm_choice choice = {GEMM_MMA, SHRINK_BEFORE, false, false, false, 0, 1, false};
    if (!card.is_hopper || slots <= MOST_UNGROUPED_SLOTS(quantized) * experts ||
        width % MATRIX_ROW_GROUP != 0)
        return choice;
    choice.kernel = GEMM_FUSED;
    choice.tile_rows = smaller_of(round_up(3ULL * slots / 2 / experts, 64), MOST_FUSED_ROWS);
    choice.paired = card.pairs > 0 && choice.tile_rows > MOST_UNPAIRED_ROWS;
    return choice;
}
