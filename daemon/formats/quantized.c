#include "formats/quantized.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/json/json.h"
#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "model/module_path.h"

#define WORD_CODES 8 /* in the 32-bit words of GPTQ and AWQ */
#define NESTED_CODES 256

/* ---- Tensors */

static uint32_t word_at(const struct tensor *tensor, uint64_t index)
{
    uint32_t word = 0;
    memcpy(&word, (const char *)tensor->data + index * sizeof word, sizeof word);
    return word;
}

static uint8_t nibble(uint32_t word, uint32_t index)
{
    return word >> 4 * index & 15;
}

static float float_at(const struct tensor *tensor, uint64_t index)
{
    float value = 0;
    tensor_read(tensor, index, 1, &value);
    return value;
}

/* A NULL type is any of floating point. With 0 columns, only the count of elements matters. */
static bool expect(const struct tensor *tensor, const char *type, uint64_t rows, uint64_t columns,
                   struct error *err)
{
    const char *found = tensor->foreign_dtype;
    if (type ? !found || strcmp(found, type) != 0 : found != NULL)
        return fail(err, ERR_INVALID, "tensor %s has type %s where %s is expected", tensor->name,
                    found ? found : dtype_name(tensor->dtype), type ? type : "floating point");
    struct tensor typeless = *tensor;
    typeless.foreign_dtype = NULL;
    if (!columns && tensor->count == rows)
        return true;
    return tensor_expect(&typeless, rows, columns, err);
}

static uint32_t groups_of(const struct quantized *matrix)
{
    return group_count(matrix->scheme->quant, matrix->columns);
}

/* ---- GPTQ and AWQ, which store the matrix transposed */

/* Sorts the columns by group, and keeps their order within each. */
static bool sort_columns(struct quantized *matrix, struct error *err)
{
    const struct tensor *groups = matrix->parts[QUANTIZED_GROUPS];
    struct quant_format quant = matrix->scheme->quant;
    uint32_t each = group_columns(quant, matrix->columns), count = groups_of(matrix);
    uint32_t *filled = xcalloc(count, sizeof *filled), column = 0;
    matrix->order = xcalloc(matrix->columns, sizeof *matrix->order);
    for (; column < matrix->columns; column++) {
        uint32_t group = groups ? word_at(groups, column) : column / each;
        if (group >= count || filled[group] == MIN(each, matrix->columns - group * each) ||
            (!quant.permuted && group != column / each))
            break;
        matrix->order[group * each + filled[group]++] = column;
    }
    free(filled);
    return !groups || column == matrix->columns ||
           fail(err, ERR_INVALID, "tensor %s does not fit group_size and desc_act, at input %u",
                groups->name, column);
}

static bool check_words(struct quantized *matrix, struct error *err)
{
    const struct tensor *const *parts = matrix->parts;
    uint32_t rows = matrix->rows, columns = matrix->columns;
    bool is_awq = matrix->scheme->packing == PACKING_AWQ;
    if (rows % WORD_CODES || columns % WORD_CODES)
        return fail(err, ERR_UNSUPPORTED, "tensor %s needs widths that are multiples of %d",
                    parts[QUANTIZED_CODES]->name, WORD_CODES);
    return expect(parts[QUANTIZED_CODES], "I32", is_awq ? columns : columns / WORD_CODES,
                  is_awq ? rows / WORD_CODES : rows, err) &&
           expect(parts[QUANTIZED_ZEROS], "I32", groups_of(matrix), rows / WORD_CODES, err) &&
           expect(parts[QUANTIZED_SCALES], NULL, groups_of(matrix), rows, err) &&
           (!parts[QUANTIZED_GROUPS] || expect(parts[QUANTIZED_GROUPS], "I32", columns, 0, err)) &&
           sort_columns(matrix, err);
}

/* From a tensor whose words run along the rows. AWQ puts the even rows of a word first. */
static uint8_t row_nibble(const struct quantized *matrix, enum quantized_part part, uint64_t line,
                          uint32_t row)
{
    uint32_t place = row % WORD_CODES;
    if (matrix->scheme->packing == PACKING_AWQ)
        place = place / 2 + place % 2 * (WORD_CODES / 2);
    uint32_t word = word_at(matrix->parts[part], (line * matrix->rows + row) / WORD_CODES);

    /* GPTQ's first format stores each zero less one. GPTQModel subtracts from the whole word, so a
     * zero of 0 borrows from its neighbour, and adding to the whole word gives that back. */
    if (part == QUANTIZED_ZEROS && matrix->scheme->packing == PACKING_GPTQ)
        word += 0x11111111;
    return nibble(word, place);
}

/* A column at a time: its rows lie together in the file. */
static void read_words(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                       struct quantized_rows out)
{
    const struct tensor *codes = matrix->parts[QUANTIZED_CODES];
    enum packing packing = matrix->scheme->packing;
    uint64_t columns = matrix->columns, groups = groups_of(matrix);
    for (uint64_t column = 0; column < columns; column++) {
        uint64_t input = matrix->order[column], line = input / WORD_CODES * matrix->rows;
        for (uint32_t i = 0; i < rows; i++)
            out.codes[i * columns + column] =
                packing == PACKING_AWQ
                    ? row_nibble(matrix, QUANTIZED_CODES, input, first_row + i)
                    : nibble(word_at(codes, line + first_row + i), input % WORD_CODES);
    }
    for (uint64_t group = 0; group < groups; group++) {
        for (uint32_t i = 0; i < rows; i++) {
            out.zeros[i * groups + group] =
                row_nibble(matrix, QUANTIZED_ZEROS, group, first_row + i);
            out.scales[i * groups + group] =
                float_at(matrix->parts[QUANTIZED_SCALES], group * matrix->rows + first_row + i);
        }
    }
}

/* ---- bitsandbytes' NF4, which cuts the flattened matrix into blocks */

static bool read_state(struct quantized *matrix, struct error *err)
{
    const struct tensor *tensor = matrix->parts[QUANTIZED_STATE];
    if (!expect(tensor, "U8", tensor->count, 0, err))
        return false;
    json_t *state = json_parse(tensor->data, tensor->count, tensor->name, err);
    if (!state)
        return false;
    json_t *shape = json_pack("[ii]", matrix->rows, matrix->columns);
    double offset = 0;
    bool ok =
        json_read_count(state, "blocksize", 1, INT32_MAX, &matrix->block, err) &&
        json_read_count(state, "nested_blocksize", 1, INT32_MAX, &matrix->nested_block, err) &&
        json_read_number(state, "nested_offset", -1e30, 1e30, &offset, err) &&
        (json_equal(shape, json_field(state, "shape")) ||
         fail(err, ERR_INVALID, "shape is not [%u, %u]", matrix->rows, matrix->columns));
    matrix->nested_offset = (float)offset;
    json_decref(shape);
    json_decref(state);
    return ok || fail_context(err, "tensor %s", tensor->name);
}

static bool check_nf4_table(const struct tensor *table, struct error *err)
{
    if (!expect(table, NULL, COUNT_OF(nf4_values), 0, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(nf4_values); i++)
        if (!(fabsf(float_at(table, i) - nf4_values[i]) < 1e-6F))
            return fail(err, ERR_UNSUPPORTED, "tensor %s is not the table of NF4", table->name);
    return true;
}

static bool check_nf4(struct quantized *matrix, struct error *err)
{
    const struct tensor *const *parts = matrix->parts, *codes = parts[QUANTIZED_CODES];
    if (!read_state(matrix, err) || !check_nf4_table(parts[QUANTIZED_TABLE], err))
        return false;
    if (!matrix->block || matrix->block % NF4_GROUP || matrix->columns % NF4_GROUP)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %s has blocks of %u in rows of %u, and lorad takes multiples of %d",
                    codes->name, matrix->block, matrix->columns, NF4_GROUP);

    /* For FSDP, the same bytes may be labelled as floating point. */
    uint64_t weights = (uint64_t)matrix->rows * matrix->columns;
    uint64_t blocks = divide_up(weights, matrix->block);
    if (codes->foreign_dtype
            ? !expect(codes, "U8", weights / 2, 0, err)
            : !expect(codes, NULL, weights / 2 / dtype_bytes(codes->dtype), 0, err))
        return false;
    if (!expect(parts[QUANTIZED_SCALES], matrix->nested_block ? "U8" : NULL, blocks, 0, err))
        return false;
    if (!matrix->nested_block)
        return true;
    if (!parts[QUANTIZED_NESTED_SCALES] || !parts[QUANTIZED_NESTED_TABLE])
        return fail(err, ERR_INVALID, "tensor %s lacks its nested_absmax or nested_quant_map",
                    codes->name);
    return expect(parts[QUANTIZED_NESTED_TABLE], NULL, NESTED_CODES, 0, err) &&
           expect(parts[QUANTIZED_NESTED_SCALES], NULL, divide_up(blocks, matrix->nested_block), 0,
                  err);
}

static float nf4_scale(const struct quantized *matrix, uint64_t block)
{
    const struct tensor *const *parts = matrix->parts;
    if (!matrix->nested_block)
        return float_at(parts[QUANTIZED_SCALES], block);
    uint8_t code = ((const uint8_t *)parts[QUANTIZED_SCALES]->data)[block];
    return float_at(parts[QUANTIZED_NESTED_TABLE], code) *
               float_at(parts[QUANTIZED_NESTED_SCALES], block / matrix->nested_block) +
           matrix->nested_offset;
}

static void read_nf4(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                     struct quantized_rows out)
{
    uint64_t first = (uint64_t)first_row * matrix->columns,
             count = (uint64_t)rows * matrix->columns;
    const uint8_t *pairs = (const uint8_t *)matrix->parts[QUANTIZED_CODES]->data + first / 2;
    for (uint64_t i = 0; i < count / 2; i++) {
        out.codes[2 * i] = nibble(pairs[i], 1);
        out.codes[2 * i + 1] = nibble(pairs[i], 0);
    }
    for (uint64_t group = 0; group < count / NF4_GROUP; group++)
        out.scales[group] = nf4_scale(matrix, (first + group * NF4_GROUP) / matrix->block);
}

/* ---- A byte for each weight, and a scale for each tile or for them all */

static bool check_bytes(struct quantized *matrix, struct error *err)
{
    const struct tensor *scales = matrix->parts[QUANTIZED_SCALES];
    const struct tensor *zeros = matrix->parts[QUANTIZED_ZEROS];
    uint32_t groups = groups_of(matrix);
    uint64_t bands = scales->count == 1 ? 1 : divide_up(matrix->rows, matrix->scheme->scale_rows);
    for (uint64_t i = 0; zeros && i < zeros->size_bytes; i++)
        if (((const char *)zeros->data)[i])
            return fail(err, ERR_UNSUPPORTED,
                        "tensor %s is not zero, and lorad takes 8-bit weights that are symmetric",
                        zeros->name);
    return expect(matrix->parts[QUANTIZED_CODES],
                  matrix->scheme->quant.kind == QUANT_FP8 ? "F8_E4M3" : "I8", matrix->rows,
                  matrix->columns, err) &&
           expect(scales, NULL, bands, groups > 1 ? groups : 0, err);
}

static void read_bytes(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                       struct quantized_rows out)
{
    const struct tensor *scales = matrix->parts[QUANTIZED_SCALES];
    const struct quantization *scheme = matrix->scheme;
    uint64_t columns = matrix->columns, groups = groups_of(matrix);
    float divisor = scheme->packing == PACKING_BNB_INT8 ? INT8_MAX : 1;
    memcpy(out.codes, (const char *)matrix->parts[QUANTIZED_CODES]->data + first_row * columns,
           rows * columns);
    for (uint32_t i = 0; i < rows; i++) {
        const uint8_t *codes = out.codes + i * columns;
        bool has_nan = scheme->quant.kind == QUANT_FP8 &&
                       (memchr(codes, 0x7f, columns) || memchr(codes, 0xff, columns));
        uint64_t band = scales->count == 1 ? 0 : (first_row + i) / scheme->scale_rows;
        for (uint64_t group = 0; group < groups; group++)
            out.scales[i * groups + group] =
                has_nan ? NAN : float_at(scales, band * groups + group) / divisor;
    }
}

/* ---- MXFP4, where one tensor of codes and one of exponents hold a source of all experts */

static bool expect_bytes(const struct tensor *tensor, const uint64_t *shape, uint32_t dimensions,
                         struct error *err)
{
    return expect(tensor, "U8", tensor->count, 0, err) &&
           tensor_expect_shape(tensor, shape, dimensions, err);
}

static bool check_blocks(struct quantized *matrix, const struct model_config *model,
                         const struct module_info *info, struct error *err)
{
    const struct module_spec *spec = &model->specs[info->spec];
    const struct tensor *codes = matrix->parts[QUANTIZED_CODES],
                        *scales = matrix->parts[QUANTIZED_SCALES];
    char source[MODULE_PATH_BYTES];
    model_spell_path(spec->interleaved ? spec->source : spec->path, info, source);
    if (!codes || !scales)
        return fail(err, ERR_INVALID, "tensor %s%s is missing, though config.json implies it",
                    source,
                    !spec->interleaved ? ".weight"
                    : codes            ? "_scales"
                                       : "_blocks");
    if (info->inputs % MXFP4_GROUP)
        return fail(err, ERR_INVALID, "tensor %s needs rows that are multiples of %d, not %u",
                    codes->name, MXFP4_GROUP, info->inputs);
    matrix->first_row = info->expert * spec->source_rows + spec_source_rows(spec).first;
    matrix->row_step = spec_source_rows(spec).step;
    const uint64_t shape[] = {model->shape.experts, spec->source_rows, groups_of(matrix),
                              MXFP4_GROUP / 2};
    return (expect_bytes(codes, shape, 4, err) && expect_bytes(scales, shape, 3, err)) ||
           fail_context(err, "the weights do not fit config.json");
}

static void read_blocks(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                        struct quantized_rows out)
{
    const uint8_t *pairs = matrix->parts[QUANTIZED_CODES]->data;
    const uint8_t *exponents = matrix->parts[QUANTIZED_SCALES]->data;
    uint64_t groups = groups_of(matrix), row_bytes = matrix->columns / 2;
    uint64_t row = matrix->first_row + (uint64_t)(first_row - matrix->first_row) * matrix->row_step;
    for (; rows; rows--, row += matrix->row_step) {
        for (uint64_t i = row * row_bytes; i < (row + 1) * row_bytes; i++) {
            *out.codes++ = nibble(pairs[i], 0);
            *out.codes++ = nibble(pairs[i], 1);
        }
        for (uint64_t i = row * groups; i < (row + 1) * groups; i++)
            *out.scales++ = scale_of_exponent(exponents[i]);
    }
}

/* ---- The formats */

static const struct format {
    bool (*check)(struct quantized *matrix, struct error *err);
    void (*read)(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                 struct quantized_rows out);
    enum quantized_part last_required;
    const char *names[QUANTIZED_PART_COUNT];
} formats[] = {
    // clang-format off
    [PACKING_GPTQ] = {check_words, read_words, QUANTIZED_ZEROS, {"qweight", "scales", "qzeros", "g_idx"}},
    [PACKING_GPTQ_V2] = {check_words, read_words, QUANTIZED_ZEROS, {"qweight", "scales", "qzeros", "g_idx"}},
    [PACKING_AWQ] = {check_words, read_words, QUANTIZED_ZEROS, {"qweight", "scales", "qzeros"}},
    [PACKING_BNB_NF4] = {check_nf4, read_nf4, QUANTIZED_TABLE,
                         {"weight", "weight.absmax", NULL, NULL, "weight.quant_state.bitsandbytes__nf4",
                          "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"}},
    [PACKING_BNB_INT8] = {check_bytes, read_bytes, QUANTIZED_SCALES, {"weight", "SCB", NULL, NULL, "weight_format"}},
    [PACKING_BYTES] = {check_bytes, read_bytes, QUANTIZED_SCALES, {"weight", "weight_scale", "weight_zero_point"}},
    [PACKING_MXFP4] = {.read = read_blocks},
    // clang-format on
};

const struct tensor **quantized_slot(struct quantized *matrix, enum packing packing,
                                     const char *name)
{
    /* Despite its name, it multiplies too. */
    if (strcmp(name, "weight_scale_inv") == 0)
        name = "weight_scale";
    for (size_t part = 0; part < QUANTIZED_PART_COUNT; part++)
        if (formats[packing].names[part] && strcmp(name, formats[packing].names[part]) == 0)
            return &matrix->parts[part];
    return NULL;
}

bool quantized_is_irrelevant(const char *name)
{
    static const char *const endings[] = {
        ".input_scale",  ".input_scale_ub",    ".input_zero_point", ".activation_scale",
        ".output_scale", ".k_scale",           ".v_scale",          ".kv_scale",
        ".q_scale",      ".prob_scale",        ".q_zero_point",     ".k_zero_point",
        ".v_zero_point", ".output_zero_point",
    };
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (text_ends_with(name, endings[i]))
            return true;
    return false;
}

bool quantized_check(struct quantized *matrix, const struct model_config *model,
                     const struct module_info *info, struct error *err)
{
    const struct quantization *scheme = &model->quantization;
    const struct module_spec *spec = &model->specs[info->spec];
    const struct format *format = &formats[scheme->packing];
    matrix->scheme = scheme;
    matrix->rows = module_whole_outputs(model, info);
    matrix->first_row = spec_is_part(spec) ? spec->first_row : 0;
    matrix->columns = info->inputs;
    if (scheme->packing == PACKING_MXFP4)
        return check_blocks(matrix, model, info, err);
    for (size_t part = 0; part <= format->last_required; part++)
        if (format->names[part] && !matrix->parts[part])
            return fail(err, ERR_INVALID,
                        "tensor %s.%s is missing, though quantization_config (%s) implies it",
                        info->path, format->names[part], scheme->method);
    const struct tensor *tiling = matrix->parts[QUANTIZED_STATE];
    if (scheme->packing == PACKING_BNB_INT8 && tiling && tiling->size_bytes &&
        *(const char *)tiling->data)
        return fail(err, ERR_UNSUPPORTED,
                    "tensor %s says that the weights are tiled for one GPU: save the model again "
                    "with a current bitsandbytes",
                    tiling->name);
    return format->check(matrix, err) ||
           fail_context(err, "the weights do not fit quantization_config (%s)", scheme->method);
}

void quantized_read(const struct quantized *matrix, uint32_t first_row, uint32_t rows,
                    struct quantized_rows out)
{
    formats[matrix->scheme->packing].read(matrix, matrix->first_row + first_row, rows, out);
}
