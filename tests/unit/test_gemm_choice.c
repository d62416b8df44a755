/* The choice of a GPU's GEMM kernel, over many shapes, against what each kernel can take. */
#include "base/memory.h"
#include "base/size.h"
#include "kernels/cuda/gemm/choice.h"
#include "kernels/random.h"
#include "tests/unit/unit.h"

static const struct card h100 = {132, 66, true, true}, h100_pcie = {114, 57, true, true},
                         unpaired = {16, 0, true, true};
static const struct card a100 = {108, 0, false, false}, l40s = {142, 0, false, true};
static const struct quant_format plain = {0}, fp8 = {.kind = QUANT_FP8};

static struct gemm_problem problem_of(enum gemm_role role, uint32_t rows, uint32_t first_width,
                                      uint32_t other_width, uint32_t columns)
{
    uint32_t others = role == ROLE_QKV ? 2 : role == ROLE_GATE_UP;
    return (struct gemm_problem){.role = role,
                                 .rows = rows,
                                 .block_rows = rows > 512 ? 16 : 8,
                                 .outputs = first_width + others * other_width,
                                 .columns = columns,
                                 .first_width = first_width,
                                 .other_width = others ? other_width : 0};
}

static void check_tiles(const struct gemm_problem *problem, struct gemm_choice choice,
                        struct card card)
{
    bool fused = choice.kernel == GEMM_FUSED;
    assert_in_range(choice.tile_rows, 16, fused ? MOST_FUSED_ROWS : MOST_SPLIT_K_ROWS);
    assert_int_equal(choice.tile_rows % 16, 0);
    assert_true(!choice.paired || card.pairs > 0);
    assert_true(!choice.paired || fused ||
                (choice.tile_rows > 64 && !dequantizes(problem, choice)));

    /* Each split has a stage of the widest kind, and the partial sums fit their buffer. */
    assert_in_range(choice.splits, 1, MAX(problem->columns / 256, 1));
    uint64_t sums = choice.splits * round_up(problem->outputs, MATRIX_ROW_GROUP) * problem->rows;
    assert_true(choice.splits == 1 || sums <= (uint64_t)STREAMED_ROWS * SPLIT_OUTPUTS);
    assert_true(choice.splits == 1 || (fused ? problem->role == ROLE_RESIDUAL && !problem->sharded
                                             : problem->block_rows == 8));
    assert_true(!choice.adds_residual || (fused && choice.splits == 1 && !problem->sharded));
    if (fused && problem->role == ROLE_QKV)
        assert_int_equal((problem->first_width | problem->other_width) % TILE_COLUMNS, 0);
    if (fused && problem->role == ROLE_GATE_UP)
        assert_int_equal(problem->first_width % MATRIX_ROW_GROUP, 0);
}

static void check_choice(const struct gemm_problem *problem, struct card card)
{
    struct gemm_choice choice = choose_gemm(problem, card);
    bool by_wgmma = choice.kernel != GEMM_CUBLAS && choice.kernel != GEMM_MMA;
    assert_true(card.is_hopper || !by_wgmma);
    if (choice.shrink == SHRINK_INSIDE) {
        assert_true(problem->block_rows == 8 && choice.kernel != GEMM_FUSED &&
                    choice.kernel != GEMM_CUBLAS);
        assert_true(!by_wgmma ||
                    MAX_STACKED * problem->bands <= SHRINK_ITEMS_PER_BLOCK * card.multiprocessors);
    }
    if (choice.kernel == GEMM_STREAM_K)
        assert_true(problem->rows <= (problem->role == ROLE_HEAD ? STREAMED_ROWS : 32) &&
                    problem->quant.kind == QUANT_NONE);
    else if (by_wgmma)
        check_tiles(problem, choice, card);

    /* The norms and the CPU's twin rely on this rule. */
    bool asks = problem->fp8_activations && problem->quant.kind == QUANT_FP8 &&
                problem->quant.group % 128 == 0;
    bool by_cublas = card.multiplies_fp8 && problem->rows > 384 && !problem->quant.group &&
                     problem->columns % 16 == 0;
    assert_int_equal(choice.in_fp8, asks && (card.is_hopper ? problem->rows > 8 : by_cublas));
    assert_int_equal(choice.promotes,
                     by_wgmma && choice.in_fp8 && (problem->quant.group || problem->in_f16));
}

static void test_every_choice_is_one_that_its_kernel_can_take(void **state)
{
    (void)state;
    const struct card cards[] = {h100, h100_pcie, unpaired, a100, l40s};
    const struct quant_format formats[] = {
        plain, fp8, {QUANT_FP8, 128, false}, {QUANT_NF4, 64, false}};
    const uint32_t shapes[][3] = {{4096, 1024, 4096},  {14336, 14336, 4096}, {4096, 4096, 14336},
                                  {576, 192, 576},     {200, 200, 72},       {96, 32, 776},
                                  {29568, 29568, 8192}};
    const uint32_t bands[] = {0, 1, 50, 4000};
    for (uint64_t trial = 0; trial < 100000; trial++) {
        uint64_t bits = random_bits(1, trial);
        const uint32_t *shape = shapes[(bits >> 32) % COUNT_OF(shapes)];
        uint32_t rows = 1 + random_bits(2, trial) % (4U << (bits >> 48) % 13);
        struct gemm_problem problem =
            problem_of((enum gemm_role)((bits >> 16) % 3), rows, shape[0], shape[1], shape[2]);
        problem.quant = formats[bits & 3];
        problem.bands = bands[bits >> 2 & 3];
        problem.fp8_activations = bits >> 4 & 1;
        problem.in_f16 = bits >> 8 & 1;
        problem.sharded = bits >> 5 & 1;
        check_choice(&problem, cards[trial % COUNT_OF(cards)]);
    }
}

/* With tiles of 256 rows throughout, 1,100 rows would use 52% of the card's two waves. */
static void test_tiles_fill_the_card_at_any_number_of_rows(void **state)
{
    (void)state;
    for (uint32_t rows = 1024; rows <= 8192; rows++) {
        struct gemm_problem problem = problem_of(ROLE_RESIDUAL, rows, 4096, 0, 4096);
        struct gemm_choice choice = choose_gemm(&problem, h100);
        uint64_t across = 4096 / TILE_OUTPUTS,
                 tiles = across * divide_up(rows, choice.tile_rows) * choice.splits;
        uint64_t room = round_up(tiles, h100.multiprocessors) * choice.tile_rows / choice.splits;
        assert_true(across * rows >= room * 8 / 10);
    }
}

/* Tiles of 128 rows would fill the card as well, but dequantize W twice as often. */
static void test_quantized_weights_get_the_taller_of_two_tilings_that_fit(void **state)
{
    (void)state;
    struct gemm_problem problem = problem_of(ROLE_GATE_UP, 512, 14336, 14336, 4096);
    problem.quant = (struct quant_format){QUANT_NF4, 64, false};
    assert_int_equal(choose_gemm(&problem, h100).tile_rows, 256);
}

static void test_routers_experts_and_the_head_keep_their_own_kernels(void **state)
{
    (void)state;
    struct gemm_problem problem = problem_of(ROLE_EXPERTS, 300, 4096, 0, 4096);
    problem.fp8_activations = true;
    problem.quant = fp8;
    assert_int_equal(choose_gemm(&problem, h100).kernel, GEMM_MMA);
    assert_false(choose_gemm(&problem, h100).in_fp8);
    problem.quant = plain;
    problem.role = ROLE_HEAD;
    assert_int_equal(choose_gemm(&problem, h100).kernel, GEMM_CUBLAS);
    problem.role = ROLE_ROUTER;
    assert_int_equal(choose_gemm(&problem, h100).kernel, GEMM_CUBLAS);
}

static void test_experts_are_grouped_where_the_fused_gemm_can_take_them(void **state)
{
    (void)state;
    for (uint32_t slots = 1; slots <= 131072; slots += 1 + slots / 50) {
        for (uint32_t experts = 2; experts <= MAX_EXPERTS; experts *= 4) {
            struct gemm_choice choice = choose_grouped(slots, experts, 704, slots % 2, h100);
            assert_true(choice.kernel == GEMM_FUSED || slots <= 32 * experts);
            if (choice.kernel != GEMM_FUSED)
                continue;
            /* The list of tiles is sized for no lower ones, and every kind has these heights. */
            assert_in_range(choice.tile_rows, 64, MOST_FUSED_ROWS);
            assert_int_equal(choice.tile_rows % 64, 0);
            assert_false(choose_grouped(slots, experts, 704, false, unpaired).paired);
            assert_int_equal(choose_grouped(slots, experts, 704, false, a100).kernel, GEMM_MMA);
            assert_int_equal(choose_grouped(slots, experts, 720, false, h100).kernel, GEMM_MMA);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_choice_is_one_that_its_kernel_can_take),
        cmocka_unit_test(test_tiles_fill_the_card_at_any_number_of_rows),
        cmocka_unit_test(test_quantized_weights_get_the_taller_of_two_tilings_that_fit),
        cmocka_unit_test(test_routers_experts_and_the_head_keep_their_own_kernels),
        cmocka_unit_test(test_experts_are_grouped_where_the_fused_gemm_can_take_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
