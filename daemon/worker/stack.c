#include "worker/stack.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "base/size.h"

/* Quantizing is slow, so seeded projections repeat every other layer, and are quantized once. */
static uint32_t seed_of(const struct model_config *model, const struct module_info *info,
                        uint32_t module)
{
    const struct module_spec *spec = &model->specs[info->spec];
    for (uint32_t layer = info->layer % 2; spec->quantizable && layer < info->layer; layer += 2)
        if (model_find_module(model, spec, layer, info->expert, &module))
            break;
    return module;
}

/* This scale keeps a GEMM's outputs as large as its inputs. But mixers of that size would make all
 * tokens of a sequence alike within a few layers, and send them to the same experts. */
static float seeded_scale(const struct model_config *model, const struct module_info *info,
                          uint32_t columns)
{
    const struct module_spec *spec = &model->specs[info->spec];
    bool is_damped = model->shape.experts && !spec->outer && spec->site == SITE_O;
    return sqrtf(3.0F / (float)columns) / (is_damped ? 8 : 1);
}

struct stack stack_of(const struct model_config *model, const struct checkpoint *checkpoint,
                      struct shard shard, uint32_t module)
{
    struct module_info info = model_module(model, module);
    struct module_part part = shard_module(model, shard, module);
    bool is_table = info.kind == MODULE_TABLE;
    struct stack stack = {
        .checkpoint = checkpoint,
        .module = module,
        .columns = is_table ? part.outputs : part.inputs,
        .whole_columns = is_table ? info.outputs : info.inputs,
        .stored_dtype = model->stored_dtype,
        .quant = part.quant,
    };
    stack.seed = checkpoint ? module : seed_of(model, &info, module);
    stack.seeded_scale = seeded_scale(model, &info, stack.whole_columns);
    if (info.quantized)
        stack.whole_quant = model->quantization.quant;
    if (checkpoint && info.quantized)
        stack.column_order = checkpoint_order(checkpoint, module);
    if (checkpoint && part.outputs.count < info.outputs)
        stack.row_order = checkpoint_channel_order(checkpoint, module);

    for (uint32_t i = 0, whole_row = 0; i < COUNT_OF(stack.members) && (!i || info.stacked); i++) {
        struct range own = is_table ? part.inputs : shard_module(model, shard, module + i).outputs;
        stack.members[i] = (struct stack_member){{stack.rows, own.count}, own.first, whole_row};
        stack.member_count++;
        stack.rows += own.count;
        whole_row += info.outputs;
        if (module + i + 1 == module_count(&model->shape))
            break;
        info = model_module(model, module + i + 1);
    }
    return stack;
}

static bool has_all_columns(const struct stack *stack)
{
    return stack->columns.count == stack->whole_columns;
}

/* Where columns are cut from a sorted matrix, the input is already in their order. */
const uint32_t *stack_order(const struct stack *stack)
{
    return has_all_columns(stack) ? stack->column_order : NULL;
}

static struct seeded_rows seed_whole(const struct stack *stack)
{
    return (struct seeded_rows){
        .seed = stack->seed, .scale = stack->seeded_scale, .whole_columns = stack->whole_columns};
}

struct seeded_rows stack_seeding(const struct stack *stack, uint32_t member)
{
    const struct stack_member *own = &stack->members[member];
    struct seeded_rows seeded = seed_whole(stack);
    seeded.first_row = own->rows.first;
    seeded.rows = own->rows.count;
    seeded.whole_row = own->whole_row + own->first;
    seeded.whole_column = stack->columns.first;
    return seeded;
}

const struct tensor *stack_tensor(const struct stack *stack, uint32_t member)
{
    bool as_stored = stack->checkpoint && stack->whole_quant.kind == QUANT_NONE &&
                     has_all_columns(stack) && !stack->row_order;
    return as_stored ? checkpoint_weight(stack->checkpoint, stack->module + member) : NULL;
}

/* ---- Reading */

/* Rows that are neighbours in the shard's matrix and in a module's. */
struct run {
    uint32_t member;
    uint32_t first; /* of the module's rows */
    uint32_t count;
};

/* A few rows at most, so that turning a transposed format round stays in the cache. */
static struct run run_at(const struct stack *stack, struct range rows, uint32_t done)
{
    uint32_t row = rows.first + done, member = 0;
    while (member + 1 < stack->member_count && row >= stack->members[member + 1].rows.first)
        member++;
    const struct stack_member *own = &stack->members[member];
    uint32_t within = row - own->rows.first;
    if (stack->row_order)
        return (struct run){member, stack->row_order[own->first + within], 1};
    uint32_t count = MIN(rows.count - done, own->rows.count - within);
    return (struct run){member, own->first + within, MIN(count, MATRIX_ROW_GROUP)};
}

static void read_whole_quantized(const struct stack *stack, struct run run,
                                 struct quantized_rows out)
{
    if (stack->checkpoint) {
        checkpoint_read_quantized(stack->checkpoint, stack->module + run.member, run.first,
                                  run.count, out);
        return;
    }
    struct seeded_rows seeded = seed_whole(stack);
    seeded.whole_row = stack->members[run.member].whole_row + run.first;
    float *values = xcalloc(out.columns, sizeof *values);
    for (uint32_t row = 0; row < run.count; row++) {
        for (uint32_t column = 0; column < out.columns; column++)
            values[column] = seeded_value(seeded, row, column);
        quantize_row(quantized_rows_after(out, row), values);
    }
    free(values);
}

static void cut_row(struct quantized_rows whole, uint32_t first_column, struct quantized_rows out)
{
    memcpy(out.codes, whole.codes + first_column, out.columns);
    for (uint32_t group = 0; group < group_count(out.quant, out.columns); group++) {
        uint32_t column = first_column + group * group_columns(out.quant, out.columns);
        uint32_t from = column / group_columns(whole.quant, whole.columns);
        out.scales[group] = whole.scales[from];
        out.zeros[group] = whole.zeros[from];
    }
}

void stack_read_quantized(const struct stack *stack, struct range rows, struct quantized_rows out)
{
    struct quantized_rows whole =
        quantized_rows_new(stack->whole_quant, MATRIX_ROW_GROUP, stack->whole_columns);
    for (uint32_t done = 0; done < rows.count;) {
        struct run run = run_at(stack, rows, done);
        read_whole_quantized(stack, run,
                             has_all_columns(stack) ? quantized_rows_after(out, done) : whole);
        for (uint32_t i = 0; !has_all_columns(stack) && i < run.count; i++)
            cut_row(quantized_rows_after(whole, i), stack->columns.first,
                    quantized_rows_after(out, done + i));
        done += run.count;
    }
    free(whole.scales);
}

static void unpack_run(const struct stack *stack, struct run run, float *out)
{
    struct quantized_rows whole =
        quantized_rows_new(stack->whole_quant, run.count, stack->whole_columns);
    float *values = xcalloc(whole.columns, sizeof *values);
    read_whole_quantized(stack, run, whole);
    for (size_t i = 0; i < run.count; i++) {
        dequantize_row(quantized_rows_after(whole, i), stack->column_order, values);
        memcpy(out + i * stack->columns.count, values + stack->columns.first,
               stack->columns.count * sizeof *out);
    }
    free(values);
    free(whole.scales);
}

/* For a member that is stored quantized or interleaved, in a stack that runs as plain weights. */
static void unpack_alone(const struct stack *stack, struct run run, float *out)
{
    float *values = xcalloc(stack->whole_columns, sizeof *values);
    for (size_t i = 0; i < run.count; i++) {
        checkpoint_read_row(stack->checkpoint, stack->module + run.member, run.first + i, values);
        memcpy(out + i * stack->columns.count, values + stack->columns.first,
               stack->columns.count * sizeof *out);
    }
    free(values);
}

static void copy_run(const struct stack *stack, struct run run, float *out)
{
    const struct tensor *weight = checkpoint_weight(stack->checkpoint, stack->module + run.member);
    if (!weight) {
        unpack_alone(stack, run, out);
        return;
    }
    for (uint64_t i = 0; i < run.count; i++)
        tensor_read(weight, (run.first + i) * stack->whole_columns + stack->columns.first,
                    stack->columns.count, out + i * stack->columns.count);
}

static void seed_run(const struct stack *stack, struct run run, float *out)
{
    struct seeded_rows seeded = stack_seeding(stack, run.member);
    seeded.whole_row = stack->members[run.member].whole_row + run.first;
    for (uint32_t row = 0; row < run.count; row++)
        for (uint32_t column = 0; column < stack->columns.count; column++) {
            float value = seeded_value(seeded, row, column), stored = 0;
            dtype_convert(&stored, stack->stored_dtype, &value, DTYPE_F32, 1);
            dtype_convert(out++, DTYPE_F32, &stored, stack->stored_dtype, 1);
        }
}

void stack_read_values(const struct stack *stack, struct range rows, float *out)
{
    for (size_t done = 0; done < rows.count;) {
        struct run run = run_at(stack, rows, done);
        float *values = out + done * stack->columns.count;
        if (stack->whole_quant.kind != QUANT_NONE)
            unpack_run(stack, run, values);
        else if (stack->checkpoint)
            copy_run(stack, run, values);
        else
            seed_run(stack, run, values);
        done += run.count;
    }
}

void stack_read_vector(const struct stack *stack, bool is_bias, float *out)
{
    for (uint32_t done = 0; done < stack->rows;) {
        struct run run = run_at(stack, (struct range){0, stack->rows}, done);
        uint32_t module = stack->module + run.member;
        tensor_read(is_bias ? checkpoint_bias(stack->checkpoint, module)
                            : checkpoint_weight(stack->checkpoint, module),
                    run.first, run.count, out + done);
        done += run.count;
    }
}
